//! Puts the proxy together.

mod admin;
mod confined;
mod keys;
mod listener;
mod memory;
mod outpost;
mod pool;
mod proxy;
mod selftest;
mod service;
mod supervisor;

use std::io;
use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use confined::Confined;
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

/// A tunnel takes two descriptors, and the usual soft limit is 1,024.
fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Does work that would hold up traffic on a thread of its own.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(done) => done,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        Err(_shutting_down) => std::future::pending().await,
    }
}
