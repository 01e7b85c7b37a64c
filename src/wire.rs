//! What bytes and fields on the wire mean. Pure: no sockets, files or clock.

pub mod client_hello;
pub mod dns;
pub mod headers;
pub mod mask;
pub mod netlink;
pub mod packet_log;
pub mod request;
pub mod socks5;
pub mod tls;
pub mod trust_store;
