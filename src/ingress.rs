//! The ways in. Each turns its protocol into attempts, and decides nothing.

pub mod datagram;
pub mod dns;
pub mod http;
mod socks5;
pub mod transparent;
mod udp;

pub use udp::DatagramReceiver;
