//! Runs one command in namespaces whose only way out is a proxy.
//!
//! ```text
//! keeper ─┬─ proxy            outside the namespaces, in a session of its own
//!         └─ init ── command  inside them all; init is process 1 there
//! ```
//!
//! The keeper is the process that the user started. It stays in the shell's job, passes signals
//! on, hands the proxy sockets from inside, and ends as the command did.

mod channel;
mod environment;
pub mod host_sockets;
mod init;
mod link;
mod monitor;
mod mounts;
mod notices;
mod privileges;
mod protection;
mod proxy;
mod secrets;
mod signals;
mod sys;
mod trust;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

pub use monitor::launch;
pub use protection::watchable;
pub use proxy::RunProxy;
use serde::{Deserialize, Serialize};

use crate::policy::SecretSource;

/// The exit status when the sandbox could not be set up.
pub const SETUP_FAILED: u8 = 125;

pub struct Job {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    pub timeout: Option<Duration>,
    /// Files and folders that the command must not alter.
    pub protected: Vec<PathBuf>,
    /// What the command must not read.
    pub secrets: Vec<SecretSource>,
    /// Whether the proxy may end TLS, so that the command must trust it.
    pub is_inspected: bool,
}

/// What the command needs to know of its proxy.
#[derive(Clone, Serialize, Deserialize)]
pub struct Access {
    pub proxy_port: u16,
    pub is_redirected: bool,
    /// The certificate of the proxy's CA, if it has one.
    pub ca: Option<Vec<u8>>,
}

/// How the command ended.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Ending {
    Status(u8),
    Signal(i32),
}
