//! The error that stops `serve` or `run`. The command line prints it and chooses the exit code.

use std::fmt::Display;
use std::io;
use std::path::Path;

use super::source::LoadError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Policy(#[from] LoadError),
    /// A flag, file or address that the operator gave cannot be used.
    #[error("{0}")]
    Setup(String),
    #[error("the self-test failed, so the proxy will not start: {0}")]
    Selftest(String),
    #[error("{0}")]
    System(#[from] io::Error),
}

impl Error {
    pub(super) fn setup(error: impl Display) -> Self {
        Self::Setup(error.to_string())
    }

    pub fn unwritable_log(path: &Path, error: &io::Error) -> Self {
        Self::Setup(format!(
            "cannot open the audit log {}: {error}: give --audit-log a writable file",
            path.display()
        ))
    }
}
