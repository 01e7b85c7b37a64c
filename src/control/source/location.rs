//! Whichever source `serve` was given.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::LoadError;
use super::git::{LastGoodRef, Remote, Tracker, Workspace};
use super::updates::{ReloadHandle, Updates};
use super::watch::FileWatcher;
use crate::control::state_dir::StateDir;
use crate::policy::{FlagOverrides, Policy};
use crate::telemetry::Metrics;

pub enum Location {
    Nowhere,
    Path(PathBuf),
    Git(Remote),
}

pub struct PolicySource {
    first: Arc<Policy>,
    fallback: Option<Arc<Policy>>,
    follower: Option<Follower>,
    /// Held for as long as the proxy runs.
    _workspace: Option<Workspace>,
}

enum Follower {
    Files(FileWatcher),
    Git(Tracker),
}

impl PolicySource {
    /// Loads the first policy.
    pub fn open(location: &Location, state: Option<&StateDir>) -> Result<Self, LoadError> {
        let (first, fallback, follower, workspace) = match location {
            Location::Nowhere => (Arc::new(Policy::empty()), None, None, None),
            Location::Path(path) => {
                let mut watcher = FileWatcher::new(path);
                (watcher.first()?, None, Some(Follower::Files(watcher)), None)
            }
            Location::Git(remote) => {
                let workspace = Workspace::new(state).map_err(LoadError::Unreadable)?;
                let mut tracker =
                    Tracker::new(remote.clone(), &workspace).map_err(LoadError::Unreadable)?;
                let (first, fallback) = tracker.first()?;
                (first, fallback, Some(Follower::Git(tracker)), Some(workspace))
            }
        };
        Ok(Self { first, fallback, follower, _workspace: workspace })
    }

    /// The first policy, and one for when that fails its self-test.
    pub fn take_first(&mut self) -> (Arc<Policy>, Option<Arc<Policy>>) {
        (std::mem::replace(&mut self.first, Arc::new(Policy::empty())), self.fallback.take())
    }

    /// What must be told of each revision that comes into force.
    pub fn last_good_ref(&self) -> Option<LastGoodRef> {
        if let Some(Follower::Git(tracker)) = &self.follower {
            Some(tracker.last_good_ref())
        } else {
            None
        }
    }

    pub fn follow(&mut self, metrics: &Metrics) -> io::Result<Option<(Updates, ReloadHandle)>> {
        let following = self.follower.take().map(|follower| match follower {
            Follower::Files(watcher) => watcher.spawn(FlagOverrides::default()),
            Follower::Git(tracker) => {
                tracker.metrics.show_in(metrics).map_err(io::Error::other)?;
                tracker.spawn()
            }
        });
        following.transpose()
    }
}
