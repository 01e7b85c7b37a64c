//! Follows a branch or a tag with the machine's own `git`.

mod fetch;
mod history;
mod last_good;
mod redact;
mod reference;
mod repository;
mod signature;
mod transport;
mod tree;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use fetch::Fetcher;
pub use last_good::LastGoodRef;
use repository::Repositories;
pub use repository::Workspace;

use super::updates::{ReloadHandle, UpdateSender, Updates};
use super::{LoadError, Loaded, Revision, compile};
use crate::policy::Policy;
use crate::telemetry::{FetchResult, GitMetrics, console};

/// How long a start waits for the remote when there is a commit to fall back on.
const START_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Remote {
    /// It may hold a password.
    pub url: String,
    pub reference: String,
    pub path: PathBuf,
    pub interval: Duration,
    pub timeout: Duration,
    pub signers: Option<PathBuf>,
    pub follows_rewrites: bool,
}

pub struct Tracker {
    remote: Remote,
    repositories: Repositories,
    last_good_ref: LastGoodRef,
    fetcher: Box<Fetcher>,
    pub metrics: GitMetrics,
    /// The last commit that was handed on.
    seen: Option<String>,
    complaint: Option<String>,
    /// It has started from a saved commit, and so looks again at once.
    is_behind: bool,
}

impl Tracker {
    pub fn new(remote: Remote, workspace: &Workspace) -> Result<Self, String> {
        remote.signers.as_deref().map(signature::read_signers).transpose()?;
        let repositories = workspace.open()?;
        let last_good_ref = LastGoodRef::new(&remote, repositories.clone());
        Ok(Self {
            fetcher: Box::new(Fetcher::new(
                remote.clone(),
                repositories.clone(),
                last_good_ref.clone(),
            )?),
            metrics: GitMetrics::new().map_err(|error| error.to_string())?,
            remote,
            repositories,
            last_good_ref,
            seen: None,
            complaint: None,
            is_behind: false,
        })
    }

    pub fn last_good_ref(&self) -> LastGoodRef {
        self.last_good_ref.clone()
    }

    /// The policy to start with, and one to fall back on.
    pub fn first(&mut self) -> Result<(Arc<Policy>, Option<Arc<Policy>>), LoadError> {
        let saved = self.last_good_ref.commit().and_then(|commit| self.load(&commit).ok());
        let timeout = if saved.is_some() { START_TIMEOUT } else { Duration::MAX };
        let head = self.fetch(timeout.min(self.remote.timeout)).map_err(LoadError::Unreadable);
        // The fetch may have found that the saved commit came from another ref.
        let saved = saved.filter(|_| self.last_good_ref.commit().is_some());
        match (head.and_then(|commit| self.load(&commit)), saved) {
            (Ok(head), saved) => {
                self.seen = Some(head.revision().to_string());
                Ok((head, saved))
            }
            (Err(error), Some(saved)) => {
                console::warn(format_args!("starting from the last good commit: {error}"));
                self.seen = Some(saved.revision().to_string());
                self.is_behind = true;
                Ok((saved, None))
            }
            (Err(error), None) => Err(error),
        }
    }

    pub fn spawn(mut self) -> io::Result<(Updates, ReloadHandle)> {
        UpdateSender::spawn(move |mut feed| {
            if self.is_behind {
                self.look(&mut feed);
            }
            while feed.pause(self.remote.interval).is_some() {
                self.look(&mut feed);
            }
        })
    }

    fn look(&mut self, feed: &mut UpdateSender) {
        match self.fetch(self.remote.timeout) {
            Ok(commit) => {
                if self.complaint.take().is_some() {
                    console::note("fetching the policy works again");
                }
                if feed.is_awaited() || self.seen.as_ref() != Some(&commit) {
                    feed.send(self.load(&commit));
                    self.seen = Some(commit);
                }
            }
            Err(why) if feed.is_awaited() => {
                // That counts as a rejection, which only the next commit to be applied clears.
                self.seen = None;
                feed.send(Err(LoadError::Unreadable(why)));
            }
            Err(why) if self.complaint.as_ref().is_some_and(|last| is_same_error(last, &why)) => {}
            Err(why) => console::warn(format_args!(
                "the policy in force stays: {}",
                self.complaint.insert(why)
            )),
        }
    }

    /// The commit that the remote's ref names now.
    fn fetch(&mut self, timeout: Duration) -> Result<String, String> {
        let outcome = self.fetcher.fetch(timeout);
        self.metrics.count(outcome.as_ref().map_or_else(|error| error.result, |_| FetchResult::Ok));
        outcome.map_err(|error| error.message)
    }

    fn load(&self, commit: &str) -> Loaded {
        let repository = self.repositories.holding(commit);
        let repository = repository.map_err(|error| LoadError::Unreadable(error.to_string()))?;
        let verify = |signers: &Path| signature::verify(repository, commit, signers);
        let sources = self.remote.signers.as_deref().map(verify).transpose();
        match sources.and_then(|_| tree::read(repository, commit, &self.remote.path)) {
            Ok(sources) => compile(Ok(Revision { id: commit.into(), sources })),
            Err(why) => Err(LoadError::Refused { revision: commit.into(), why }),
        }
    }
}

/// Digits are ignored, because git's messages hold timings that differ with each attempt.
fn is_same_error(one: &str, other: &str) -> bool {
    one.replace(char::is_numeric, "") == other.replace(char::is_numeric, "")
}
