//! Drives the built binary over real sockets. One test crate, so that it links once.
#![allow(clippy::unwrap_used, clippy::panic, clippy::print_stderr, reason = "these are tests")]
#![allow(clippy::disallowed_methods, reason = "the tests are the proxy's clients")]

mod commands;
mod dns;
mod http;
mod lifecycle;
mod matching;
mod real_clients;
mod record;
mod reload;
mod run;
mod selftest;
mod support;
mod tunnels;
mod verify;
