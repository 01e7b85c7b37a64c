//! The ways in. Each turns its protocol into attempts, and decides nothing.

pub mod datagram;
pub mod dns;
pub mod http;
mod mailbox;
mod socks5;
pub mod transparent;

pub use mailbox::Mailbox;
