//! The ways in. Each turns its protocol into attempts, and decides nothing.

mod connect;
pub mod descriptors;
pub mod dns;
pub mod http;
mod listener;
pub mod local_api;
pub mod packet_log;
mod socks5;
pub mod transparent;
mod udp;

pub use listener::{Listener, addresses_of};
pub use udp::DatagramReceiver;
