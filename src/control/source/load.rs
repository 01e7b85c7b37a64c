//! Compiles a policy's files, and defines the result that every kind of source hands to its caller.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use super::files::{Listing, ReadError, Revision, short_hash};
use crate::policy::{Findings, FlagOverrides, Policy};

/// A compiled policy, or the reason why it cannot be used.
pub type LoadResult = Result<Arc<Policy>, LoadError>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum LoadError {
    /// The files could not be read or fetched, so there is no revision.
    #[error("{0}")]
    Unreadable(String),
    /// The policy has errors.
    #[error("{}", findings.summary().unwrap_or_default())]
    Invalid { revision: Arc<str>, findings: Findings },
    /// The revision was refused for another reason, such as a bad signature or a missing secret.
    #[error("{why}")]
    Refused { revision: Arc<str>, why: String },
}

impl LoadError {
    pub(super) fn unreadable(error: impl Display) -> Self {
        Self::Unreadable(error.to_string())
    }

    pub fn refused(revision: &str, error: impl Display) -> Self {
        Self::Refused { revision: revision.into(), why: error.to_string() }
    }

    pub fn revision(&self) -> Option<Arc<str>> {
        match self {
            Self::Unreadable(_) => None,
            Self::Invalid { revision, .. } | Self::Refused { revision, .. } => {
                Some(revision.clone())
            }
        }
    }
}

/// Reads and compiles the policy in a file or a folder.
pub fn load(path: &Path) -> LoadResult {
    compile(read(path).map_err(LoadError::unreadable)?)
}

/// Reads the policy in a file or a folder without compiling it.
pub fn read(path: &Path) -> Result<Revision, ReadError> {
    Listing::scan(path)?.read()
}

/// Applies `--allow` and `--observe` to a policy. A hash of the flags is appended to the revision,
/// so that the audit log distinguishes the result from the policy as it was written.
pub fn with_overrides(policy: Arc<Policy>, overrides: &FlagOverrides) -> LoadResult {
    if overrides.is_empty() {
        return Ok(policy);
    }
    let flags = format!("{} {:?} {}", overrides.profile, overrides.allow, overrides.is_observing);
    let revision = format!("{}+{}", policy.revision(), short_hash([flags.as_bytes()]));
    match Policy::with_overrides(policy, overrides, &revision) {
        Ok(policy) => Ok(Arc::new(policy)),
        Err(findings) => Err(LoadError::Invalid { revision: revision.into(), findings }),
    }
}

pub(super) fn compile(Revision { id, sources }: Revision) -> LoadResult {
    match Policy::compile(sources, &id) {
        Ok(policy) => Ok(Arc::new(policy)),
        Err(findings) => Err(LoadError::Invalid { revision: id.into(), findings }),
    }
}
