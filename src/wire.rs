//! What bytes and fields on the wire mean. Pure: no sockets, files or clock.

pub mod dns;
pub mod fields;
pub mod hello;
pub mod mask;
pub mod netlink;
pub mod packet_log;
pub mod request;
pub mod socks;
pub mod tls;
pub mod trust;
