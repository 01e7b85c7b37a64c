//! The ways in. Each turns its protocol into attempts, and decides nothing.

pub mod http;
