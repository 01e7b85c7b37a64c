//! Downloads the contents of the policy's files, which a filtered fetch leaves out.

use std::path::Path;

use super::reference::ResolvedRef;
use super::repository::{GitError, Repository};
use super::transport::{Deadline, Negotiation, Transport};
use super::tree;

/// This many ids fit in a command's arguments.
const MAX_IDS_PER_FETCH: usize = 1000;

/// The download of one commit's files.
pub struct BlobDownload<'a> {
    pub transport: &'a Transport,
    pub repository: &'a Repository,
    pub target: &'a ResolvedRef,
    pub commit: &'a str,
    pub deadline: Deadline,
}

#[derive(Debug, thiserror::Error)]
pub enum BlobError {
    #[error(transparent)]
    Git(#[from] GitError),
    #[error("`git fetch` succeeded but did not download the policy's files")]
    NotDelivered,
}

impl BlobDownload<'_> {
    /// Downloads the blobs that reading the policy at `path` needs.
    pub fn run(&self, path: &Path) -> Result<(), BlobError> {
        match self.repeat_until_complete(path, |ids| self.fetch_by_id(ids)) {
            // A server may support filters and still refuse to send an object by its id, or it may
            // have stopped supporting them since the commit was fetched.
            Err(BlobError::Git(GitError::Failed { .. }) | BlobError::NotDelivered) => {
                self.copy_from_whole_commit(path)
            }
            result => result,
        }
    }

    /// Each round can reveal more blobs, because the target of a symbolic link is in a blob too.
    fn repeat_until_complete(
        &self,
        path: &Path,
        download: impl Fn(&[String]) -> Result<(), GitError>,
    ) -> Result<(), BlobError> {
        let mut requested = Vec::new();
        loop {
            let missing = tree::missing_blobs(self.repository, self.commit, path)?;
            if missing.is_empty() {
                return Ok(());
            }
            if missing == requested {
                return Err(BlobError::NotDelivered);
            }
            download(&missing)?;
            requested = missing;
        }
    }

    fn fetch_by_id(&self, ids: &[String]) -> Result<(), GitError> {
        ids.chunks(MAX_IDS_PER_FETCH).try_for_each(|ids| {
            let ids: Vec<_> = ids.iter().map(String::as_str).collect();
            self.transport.fetch(self.repository, &[], &ids, Negotiation::Skip, self.deadline)
        })
    }

    /// Fetches the commit with all its files into a temporary repository, and keeps the policy's.
    fn copy_from_whole_commit(&self, path: &Path) -> Result<(), BlobError> {
        let (whole, _folder) = self.repository.temporary_repository(self.commit)?;
        let fetch = |flag| {
            let command = ["fetch", "--quiet", "--no-tags", "--no-auto-gc", flag];
            self.transport.run(&whole, &command, &[&self.target.name], self.deadline)
        };
        match fetch("--depth=1") {
            // A dumb HTTP server cannot leave out the history.
            Err(GitError::Failed { .. }) => fetch("--update-shallow")?,
            result => result?,
        };
        self.repeat_until_complete(path, |ids| {
            let mut pack = whole.git();
            pack.args(["pack-objects", "--quiet", "--stdout"]);
            let pack = whole.execute_local(&mut pack, (ids.join("\n") + "\n").as_bytes())?;
            let mut unpack = self.repository.git();
            self.repository.execute_local(unpack.args(["unpack-objects", "-q"]), &pack).map(drop)
        })
    }
}
