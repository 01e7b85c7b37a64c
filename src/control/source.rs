//! Where policies come from.

mod files;
mod git;
mod lease;
mod location;
mod updates;
mod watch;
mod writers;

use std::path::Path;
use std::sync::Arc;

pub use files::Listing;
pub use git::{LastGoodRef, Remote};
pub use location::{Location, PolicySource};
pub use updates::{ReloadHandle, Update, Updates};
pub use watch::FileWatcher;

use crate::policy::{Findings, FlagOverrides, Policy, Source};

/// A policy as it was found, or why it cannot be used.
pub type Loaded = Result<Arc<Policy>, LoadError>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{0}")]
    Unreadable(String),
    #[error("{}", findings.summary().unwrap_or_default())]
    Invalid { revision: Arc<str>, findings: Findings },
    /// A commit that was not even compiled.
    #[error("{why}")]
    Refused { revision: Arc<str>, why: String },
}

impl LoadError {
    pub fn revision(&self) -> Option<Arc<str>> {
        match self {
            Self::Unreadable(_) => None,
            Self::Invalid { revision, .. } | Self::Refused { revision, .. } => {
                Some(revision.clone())
            }
        }
    }
}

/// The files of a policy, all read from one state of it.
pub struct Revision {
    pub id: String,
    pub sources: Vec<Source>,
}

/// Reads and compiles a file or a folder, once.
pub fn load(path: &Path) -> Loaded {
    compile(read(path))
}

pub fn read(path: &Path) -> Result<Revision, String> {
    Listing::of(path)?.read()
}

/// Applies flags to a policy, under a revision that tells them apart.
pub fn with_overrides(policy: Arc<Policy>, overrides: &FlagOverrides) -> Loaded {
    if overrides.is_empty() {
        return Ok(policy);
    }
    let flags = format!("{} {:?} {}", overrides.profile, overrides.allow, overrides.is_observing);
    let revision = format!("{}+{}", policy.revision(), files::short_hash([flags.as_bytes()]));
    let amended = Policy::with_overrides(policy, overrides, &revision);
    amended
        .map(Arc::new)
        .map_err(|findings| LoadError::Invalid { revision: revision.into(), findings })
}

fn compile(revision: Result<Revision, String>) -> Loaded {
    let Revision { id, sources } = revision.map_err(LoadError::Unreadable)?;
    let policy = Policy::compile(sources, &id);
    policy.map(Arc::new).map_err(|findings| LoadError::Invalid { revision: id.into(), findings })
}
