//! Drives the built binary over real sockets. One test crate, so that it links once.
#![allow(clippy::unwrap_used, clippy::panic, clippy::print_stderr, reason = "these are tests")]
#![allow(clippy::disallowed_methods, reason = "the tests are the proxy's clients")]

mod admin;
mod bulk;
mod commands;
mod compatibility;
mod denials;
mod dns;
mod dns_listener;
mod fairness;
mod faults;
mod firewall;
mod framing;
mod git;
mod http;
mod inspection;
mod lifecycle;
mod limits;
mod matching;
mod pool;
mod protocols;
mod real_clients;
mod reload;
mod review;
mod run;
mod selftest;
mod socks;
mod support;
mod telemetry;
mod tokens;
mod tunnels;
mod upstream_proxy;
mod verify;
