//! Floods of DNS queries and UDP datagrams.
