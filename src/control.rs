//! Puts the proxy together.

mod admin;
mod firewall;
mod listener_set;
mod listening;
mod memory;
mod proxy;
mod sandboxes;
mod selftest;
mod serve;
pub mod source;
mod state_dir;
mod supervisor;
mod token_keys;

use std::io;
use std::path::Path;

pub use firewall::FirewallMode;
pub use listener_set::ListenerSet;
pub use proxy::{Proxy, Settings};
pub use selftest::SelfTester;
pub use serve::{Config, serve};
use source::LoadError;
pub use supervisor::Supervisor;
pub use token_keys::read_token_key;
use tokio::runtime::{Builder, Runtime};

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
pub fn runtime(most_threads: usize) -> io::Result<Runtime> {
    crate::inbound::descriptors::raise_limit();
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
