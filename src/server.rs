//! Puts the proxy together.

mod admin;
mod confined;
mod descriptors;
mod firewall;
mod keys;
mod listener;
mod listening;
mod memory;
mod outpost;
mod pool;
mod proxy;
mod selftest;
mod service;
mod supervisor;

use std::io;
use std::path::Path;

use tokio::runtime::{Builder, Runtime};

pub use confined::Confined;
pub use descriptors::Budget;
pub use firewall::FirewallMode;
pub use keys::read_token_key;
pub use proxy::Settings;
pub use service::{Config, serve};

use crate::source::{LoadError, StateDir};
use listener::Listener;
use outpost::Outpost;
use proxy::Proxy;
use selftest::Tester;
use supervisor::Supervisor;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Policy(#[from] LoadError),
    /// Something that the operator gave cannot be used.
    #[error("{0}")]
    Setup(String),
    #[error("the self-test failed, so the proxy will not start: {0}")]
    Selftest(String),
    #[error("{0}")]
    System(#[from] io::Error),
}

impl Error {
    pub fn unwritable_log(path: &Path, error: &io::Error) -> Self {
        Self::Setup(format!(
            "cannot open {}: {error}: give --audit-log a writable file",
            path.display()
        ))
    }
}

/// With one core, as in a sidecar, handing work between threads would only cost.
fn runtime(most_threads: usize) -> io::Result<Runtime> {
    descriptors::raise_limit();
    match std::thread::available_parallelism().map_or(1, usize::from).min(most_threads) {
        1 => Builder::new_current_thread().enable_all().build(),
        threads => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    }
}

/// Does work that would hold up traffic on a thread of its own.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(done) => done,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        Err(_shutting_down) => std::future::pending().await,
    }
}
