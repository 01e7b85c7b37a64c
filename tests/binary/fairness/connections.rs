//! Floods of connections, unread data and interim responses.
