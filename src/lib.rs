//! The library exists for the binary, its tests and its benchmarks. It is no public interface.
//!
//! Each module imports only from those before it in this order: `bell`, `model`, `policy`, `wire`,
//! `observe`, `source`, `gate`, `upstream`, `session`, `ingress`, `sandbox`, `server`, `cli`.

mod bell;
mod cli;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod gate;
mod ingress;
mod model;
mod observe;
mod policy;
#[cfg(test)]
mod sabotage;
mod sandbox;
mod server;
mod session;
mod source;
mod upstream;
mod wire;

#[doc(hidden)]
pub use cli::main;
