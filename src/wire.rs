//! What bytes and fields on the wire mean. Pure: no sockets, files or clock.

pub mod fields;
pub mod hello;
pub mod request;
pub mod tls;
