//! What is kept about one source of policy: its last good commit, and the ref that it follows.

use std::path::PathBuf;
use std::{fs, io};

use super::repository::{Repositories, Repository};
use super::{Remote, redact};
use crate::control::source::files::short_hash;
use crate::control::state_dir::replace_file;
use crate::telemetry::console;

/// Keeps the last commit that came into force, as a ref.
#[derive(Clone)]
pub struct LastGoodRef {
    repositories: Repositories,
    name: String,
    /// The file that holds the full name of the remote's ref. Version 0.1.0 wrote none.
    followed: PathBuf,
}

impl LastGoodRef {
    pub(super) fn new(remote: &Remote, repositories: Repositories) -> Self {
        // Another repository, branch or folder must never start from this one's commit.
        let source =
            format!("{} {} {}", redact::url(&remote.url), remote.reference, remote.path.display());
        let key = short_hash([source.as_bytes()]);
        let followed = repositories.main().path().join(format!("sandgate-followed-{key}"));
        Self { repositories, name: format!("refs/sandgate/v1/{key}"), followed }
    }

    /// Records the last good commit. It blocks.
    pub fn set(&self, commit: &str) {
        let saved = self.repositories.holding(commit).and_then(|repository| {
            repository.set_ref(&self.name, commit)?;
            let mut others = self.repositories.existing().filter(|r| r.path() != repository.path());
            others.try_for_each(|other| other.delete_ref(&self.name))
        });
        if let Err(error) = saved {
            console::warn(format_args!("cannot keep {commit} as the last good commit: {error}"));
        }
    }

    pub(super) fn commit(&self) -> Option<String> {
        let read = |repository: &Repository| repository.read_ref(&self.name);
        self.repositories.existing().find_map(read)
    }

    pub(super) fn clear(&self) -> io::Result<()> {
        self.repositories.existing().try_for_each(|repository| repository.delete_ref(&self.name))
    }

    pub(super) fn followed(&self) -> Result<Option<String>, String> {
        match fs::read_to_string(&self.followed) {
            Ok(name) => Ok(Some(name.trim().into())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(format!("cannot read {}: {error}", self.followed.display())),
        }
    }

    pub(super) fn set_followed(&self, name: &str) -> io::Result<()> {
        replace_file(&self.followed, format!("{name}\n").as_bytes())
    }
}
