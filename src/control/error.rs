//! The error that stops `serve` or `run`. The command line prints it and chooses the exit code.

use std::fmt::Display;
use std::io;
use std::path::Path;

use super::source::LoadError;
use crate::inbound::BindError;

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

impl From<BindError> for Error {
    fn from(error: BindError) -> Self {
        Self::setup(error)
    }
}

impl Error {
    pub(super) fn setup(error: impl Display) -> Self {
        Self::Setup(error.to_string())
    }

    pub fn unwritable_log(path: &Path, error: &io::Error) -> Self {
        Self::Setup(format!(
            "cannot open the audit log {}: {error}. Give --audit-log a writable file",
            path.display()
        ))
    }
}
