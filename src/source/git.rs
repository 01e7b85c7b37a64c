//! Follows a branch or a tag with the machine's own `git`.

mod redact;
mod repository;
mod signature;
mod tree;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use repository::Workspace;

use super::feed::{Feed, Nudge, Updates};
use super::files::short_hash;
use super::{LoadError, Loaded, Revision, compile};
use crate::observe::{FetchMeters, FetchResult, console};
use crate::policy::Policy;
use repository::Repository;

const FETCHED: &str = "refs/sandgate/fetched";
/// How long a start waits for the remote when there is a commit to fall back on.
const START_PATIENCE: Duration = Duration::from_secs(5);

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
    bookmark: Bookmark,
    pub meters: FetchMeters,
    /// The last commit that was handed on.
    seen: Option<String>,
    complaint: Option<String>,
    /// It has started from a saved commit, and so looks again at once.
    is_behind: bool,
}

/// Keeps the last commit that came into force, as a ref.
#[derive(Clone)]
pub struct Bookmark {
    repository: Repository,
    name: String,
}

impl Tracker {
    pub fn new(remote: Remote, workspace: &Workspace) -> Result<Self, String> {
        remote.signers.as_deref().map(signature::read_signers).transpose()?;
        // Another repository, branch or folder must never start from this one's commit.
        let source =
            format!("{} {} {}", redact::url(&remote.url), remote.reference, remote.path.display());
        let name = format!("refs/sandgate/v1/{}", short_hash([source.as_bytes()]));
        let bookmark = Bookmark { repository: workspace.repository()?, name };
        let meters = FetchMeters::new().map_err(|error| error.to_string())?;
        Ok(Self { remote, bookmark, meters, seen: None, complaint: None, is_behind: false })
    }

    pub fn bookmark(&self) -> Bookmark {
        self.bookmark.clone()
    }

    /// The policy to start with, and one to fall back on.
    pub fn first(&mut self) -> Result<(Arc<Policy>, Option<Arc<Policy>>), LoadError> {
        let saved = self.bookmark.commit().and_then(|commit| self.load(&commit).ok());
        let patience = if saved.is_some() { START_PATIENCE } else { Duration::MAX };
        let head = self.fetch(patience.min(self.remote.timeout)).map_err(LoadError::Unreadable);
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

    pub fn spawn(mut self) -> io::Result<(Updates, Nudge)> {
        Feed::spawn(move |mut feed| {
            if self.is_behind {
                self.look(&mut feed);
            }
            while feed.pause(self.remote.interval).is_some() {
                self.look(&mut feed);
            }
        })
    }

    fn look(&mut self, feed: &mut Feed) {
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
            Err(why) if self.complaint.is_some() => self.complaint = Some(why),
            Err(why) => console::warn(format_args!(
                "the policy in force stays: {}",
                self.complaint.insert(why)
            )),
        }
    }

    /// The commit that the remote's ref names now.
    fn fetch(&self, patience: Duration) -> Result<String, String> {
        let (Remote { url, reference, .. }, repository) = (&self.remote, &self.bookmark.repository);
        let what = format!("{reference} of {}", redact::url(url));
        let (result, outcome) = match repository.fetch(url, reference, FETCHED, patience) {
            Ok(commit) => match self.bookmark.commit().filter(|_| !self.remote.follows_rewrites) {
                Some(good) if !repository.is_ancestor(&good, &commit) => (
                    FetchResult::Rewritten,
                    Err(format!(
                        "{what} was rewritten, and has lost the last good commit. To go on, push a \
                     merge of it (`git merge -s ours {good}`), or give --git-allow-rewrites"
                    )),
                ),
                _ => (FetchResult::Ok, Ok(commit)),
            },
            Err(error) => {
                let is_late = error.kind() == io::ErrorKind::TimedOut;
                let why = format!("cannot fetch {what}: {}", redact::text(&error.to_string(), url));
                (if is_late { FetchResult::Timeout } else { FetchResult::Failed }, Err(why))
            }
        };
        self.meters.count(result);
        outcome
    }

    fn load(&self, commit: &str) -> Loaded {
        let repository = &self.bookmark.repository;
        let verify = |signers: &Path| signature::verify(repository, commit, signers);
        let sources = self.remote.signers.as_deref().map(verify).transpose();
        match sources.and_then(|_| tree::read(repository, commit, &self.remote.path)) {
            Ok(sources) => compile(Ok(Revision { id: commit.into(), sources })),
            Err(why) => Err(LoadError::Refused { revision: commit.into(), why }),
        }
    }
}

impl Bookmark {
    /// It blocks.
    pub fn set(&self, commit: &str) {
        if let Err(error) = self.repository.set_ref(&self.name, commit) {
            console::warn(format_args!("cannot keep {commit} as the last good commit: {error}"));
        }
    }

    fn commit(&self) -> Option<String> {
        self.repository.commit_at(&self.name).ok()
    }
}
