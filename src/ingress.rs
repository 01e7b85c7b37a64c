//! The ways in. Each turns its protocol into attempts, and decides nothing.

pub mod datagram;
pub mod dns;
pub mod http;
mod mailbox;
pub mod stand_ins;
pub mod transparent;

pub use mailbox::Mailbox;
