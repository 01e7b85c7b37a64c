//! Fetches the commit that `--git-ref` points to, and checks that it descends from the last good
//! one, so that a force-push cannot silently bring back an older policy.

use std::time::Duration;

use super::ancestry::{Ancestry, ancestry};
use super::blobs::{BlobDownload, BlobError};
use super::last_good::{FollowedRefError, LastGoodRef};
use super::reference::{RefError, Reference, RemoteRefs, ResolvedRef};
use super::remote::Remote;
use super::repository::{GitError, ObjectFormat, Repositories, Repository};
use super::transport::{Deadline, Negotiation, Transport};
use crate::telemetry::{FetchResult, console};

/// The local ref that each fetch writes to.
const FETCHED_REF: &str = "refs/sandgate/fetched";
/// A push between `git ls-remote` and `git fetch` makes the two disagree, so both are run again.
const MAX_ATTEMPTS: usize = 3;

pub struct Fetcher {
    remote: Remote,
    reference: Reference,
    transport: Transport,
    repositories: Repositories,
    last_good_ref: LastGoodRef,
    /// The full name of the ref that the last fetch resolved `--git-ref` to.
    followed: Option<String>,
    has_warned_of_short_name: bool,
    /// The last commit whose policy files were all downloaded.
    complete_commit: Option<String>,
}

/// In each variant, `remote_ref` names the ref and the URL. No variant contains credentials.
#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("cannot fetch {remote_ref}: {cause}")]
    Failed { remote_ref: String, cause: String },
    #[error(
        "cannot fetch {remote_ref}: git did not finish within {timeout:?}. Check that the remote \
         is reachable, or raise --git-timeout"
    )]
    Timeout { remote_ref: String, timeout: Duration },
    #[error(
        "{remote_ref} has changed its object format, so it no longer contains the last good commit, \
         {last_good}. To accept the change, start once with --git-allow-rewrites"
    )]
    ObjectFormatChanged { remote_ref: String, last_good: String },
    #[error(
        "{remote_ref} was rewritten, and no longer contains the last good commit. To accept the \
         change, push a merge of that commit (`git merge -s ours {last_good}`), or start with \
         --git-allow-rewrites"
    )]
    Rewritten { remote_ref: String, last_good: String },
    #[error(
        "{remote_ref} is too shallow to show whether {commit} descends from the last good commit. \
         Deepen the remote (`git fetch --deepen`), push a merge of the last good commit \
         (`git merge -s ours {last_good}`), or start with --git-allow-rewrites"
    )]
    TooShallow { remote_ref: String, commit: String, last_good: String },
}

/// Its message may contain the URL's credentials, so it leaves this file only through `redacted`.
#[derive(Debug, thiserror::Error)]
enum DownloadError {
    #[error(transparent)]
    Git(#[from] GitError),
    #[error(transparent)]
    Ref(#[from] RefError),
    #[error(transparent)]
    FollowedRef(#[from] FollowedRefError),
    #[error(transparent)]
    Blob(#[from] BlobError),
    #[error("`git fetch` succeeded but did not download the commit that the remote lists")]
    CommitMissing,
}

impl FetchError {
    /// Returns the label under which the error is counted.
    pub fn result(&self) -> FetchResult {
        match self {
            Self::Failed { .. } | Self::TooShallow { .. } => FetchResult::Failed,
            Self::Timeout { .. } => FetchResult::Timeout,
            Self::ObjectFormatChanged { .. } | Self::Rewritten { .. } => FetchResult::Rewritten,
        }
    }
}

impl Fetcher {
    pub fn new(
        remote: Remote,
        transport: Transport,
        repositories: Repositories,
        last_good_ref: LastGoodRef,
    ) -> Result<Self, FollowedRefError> {
        Ok(Self {
            reference: Reference::new(&remote.reference),
            followed: last_good_ref.followed()?,
            has_warned_of_short_name: false,
            complete_commit: None,
            remote,
            transport,
            repositories,
            last_good_ref,
        })
    }

    /// Returns the commit that the remote's ref points to now, with the policy's files downloaded.
    pub fn fetch(&mut self, timeout: Duration) -> Result<String, FetchError> {
        let deadline = Deadline::after(timeout);
        let (target, commit) = self.download(deadline).map_err(|error| self.redacted(error))?;
        self.check_history(&target, commit.clone(), deadline)?;
        if self.complete_commit.as_ref() != Some(&commit) {
            self.download_files(&target, &commit, deadline)
                .map_err(|error| self.redacted(error))?;
            self.complete_commit = Some(commit.clone());
        }
        Ok(commit)
    }

    fn download_files(
        &self,
        target: &ResolvedRef,
        commit: &str,
        deadline: Deadline,
    ) -> Result<(), DownloadError> {
        let repository = self.repositories.for_object(commit)?;
        let download =
            BlobDownload { transport: &self.transport, repository, target, commit, deadline };
        Ok(download.run(&self.remote.path)?)
    }

    /// Fails if the commit does not descend from the last good one, unless rewrites are allowed.
    fn check_history(
        &self,
        target: &ResolvedRef,
        commit: String,
        deadline: Deadline,
    ) -> Result<(), FetchError> {
        let Some(last_good) = self.last_good_ref.commit() else { return Ok(()) };
        if last_good == commit || self.remote.allows_rewrites {
            return Ok(());
        }
        let remote_ref = self.describe_ref();
        if ObjectFormat::of(&last_good) != ObjectFormat::of(&commit) {
            return Err(FetchError::ObjectFormatChanged { remote_ref, last_good });
        }
        match self.ancestry(&last_good, &commit, target, deadline) {
            Ok(Ancestry::Descends) => Ok(()),
            Ok(Ancestry::Diverged) => Err(FetchError::Rewritten { remote_ref, last_good }),
            Ok(Ancestry::Unknown) => Err(FetchError::TooShallow { remote_ref, commit, last_good }),
            Err(error) => Err(self.redacted(error.into())),
        }
    }

    /// Returns the ref and its commit. It succeeds only if the object that the remote lists for the
    /// ref has arrived, because `git fetch` may resolve the name to a different ref.
    fn download(&mut self, deadline: Deadline) -> Result<(ResolvedRef, String), DownloadError> {
        for _ in 0..MAX_ATTEMPTS {
            let (target, refs) = self.resolve(deadline)?;
            let is_new_ref = self.followed.as_ref() != Some(&target.name);
            if is_new_ref {
                self.discard_commit_of_other_ref(&target, &refs)?;
            }
            let repository = self.repositories.for_object(&target.id)?;
            let has_arrived = || repository.read_ref(FETCHED_REF).as_ref() == Some(&target.id);
            if !has_arrived() {
                self.git_fetch(repository, &target, "--update-shallow", deadline)?;
                if !has_arrived() {
                    continue;
                }
            }
            let commit = repository.peel(&target.id)?;
            if is_new_ref {
                self.discard_commit_outside_branch(&target, &commit)?;
                self.last_good_ref.set_followed(&target.name)?;
                self.followed = Some(target.name.clone());
            }
            self.warn_of_short_name(&target.name);
            return Ok((target, commit));
        }
        Err(DownloadError::CommitMissing)
    }

    /// Lists the remote's refs, and picks the one that `--git-ref` means.
    fn resolve(&self, deadline: Deadline) -> Result<(ResolvedRef, RemoteRefs), DownloadError> {
        if let Some(target) = self.reference.as_object_id() {
            return Ok((target, RemoteRefs::default()));
        }
        // With `--heads` the server can leave out other refs, such as those of pull requests.
        let command: &[&str] = match self.followed.as_deref() {
            Some(name) if name.starts_with("refs/heads/") => &["ls-remote", "--heads"],
            _ => &["ls-remote"],
        };
        let patterns = self.reference.patterns();
        let patterns = patterns.each_ref().map(String::as_str);
        let output = self.transport.run(self.repositories.main(), command, &patterns, deadline)?;
        let refs = RemoteRefs::parse(&output);
        let target = self.reference.resolve(&refs, self.followed.as_deref())?;
        Ok((target, refs))
    }

    fn git_fetch(
        &self,
        repository: &Repository,
        target: &ResolvedRef,
        depth_flag: &str,
        deadline: Deadline,
    ) -> Result<(), GitError> {
        repository.remove_stale_lock(FETCHED_REF);
        repository.remove_stale_lock("shallow");
        let refspec = format!("+{}:{FETCHED_REF}", target.name);
        let fetch = |negotiation| {
            self.transport.fetch(repository, &[depth_flag], &[&refspec], negotiation, deadline)
        };
        match fetch(Negotiation::Normal) {
            // A server that has stopped filtering sends deltas against blobs that it left out before.
            Err(GitError::Failed { stderr }) if stderr.contains("index-pack") => {
                fetch(Negotiation::Skip)
            }
            result => result,
        }
    }

    /// Finds out whether `commit` descends from `last_good`, and fetches more history if necessary.
    fn ancestry(
        &self,
        last_good: &str,
        commit: &str,
        target: &ResolvedRef,
        deadline: Deadline,
    ) -> Result<Ancestry, GitError> {
        let repository = self.repositories.for_object(commit)?;
        let found = ancestry(repository, last_good, commit)?;
        if found != Ancestry::Unknown {
            return Ok(found);
        }
        // The remote may have been deepened, and a plain fetch does not ask for older commits.
        self.git_fetch(repository, target, "--unshallow", deadline)?;
        ancestry(repository, last_good, commit)
    }

    /// Discards the last good commit if it came from a ref other than `target`. A tag's commit must
    /// not be the fallback for a branch, nor make the branch look rewritten.
    fn discard_commit_of_other_ref(
        &self,
        target: &ResolvedRef,
        refs: &RemoteRefs,
    ) -> Result<(), GitError> {
        if let Some(last_good) = self.last_good_ref.commit()
            && last_good != target.id
            && (self.followed.is_some()
                || self.reference.has_lookalike_at(refs, target, &last_good))
        {
            self.discard(&last_good, &format!("it came from a ref other than {}", target.name))?;
        }
        Ok(())
    }

    /// Discards the last good commit if it is not in the branch that a short name resolves to.
    ///
    /// Version 0.1.0 let a tag replace the branch of the same name, and did not record which ref a
    /// commit came from. The tag may have been deleted, so only the branch's history can show that.
    fn discard_commit_outside_branch(
        &self,
        target: &ResolvedRef,
        commit: &str,
    ) -> Result<(), GitError> {
        let name = &target.name;
        if self.reference.is_short()
            && name.starts_with("refs/heads/")
            && let Some(last_good) = self.last_good_ref.commit()
            && ObjectFormat::of(&last_good) == ObjectFormat::of(commit)
            && ancestry(self.repositories.for_object(commit)?, &last_good, commit)?
                == Ancestry::Diverged
        {
            let reason = format!("it is not in {name}, and may have come from a tag");
            self.discard(&last_good, &reason)?;
        }
        Ok(())
    }

    fn discard(&self, commit: &str, reason: &str) -> Result<(), GitError> {
        console::warn(format_args!("{commit} no longer counts as the last good commit: {reason}"));
        self.last_good_ref.clear()
    }

    /// Warns once if a short name, such as `main`, resolved to something other than a branch.
    fn warn_of_short_name(&mut self, resolved: &str) {
        if self.has_warned_of_short_name
            || !self.reference.is_short()
            || resolved.starts_with("refs/heads/")
        {
            return;
        }
        self.has_warned_of_short_name = true;
        let given = &self.remote.reference;
        console::warn(format_args!(
            "the remote has no branch named {given}, so the policy comes from {resolved}. Use \
             --git-ref {resolved} if that is intended, or --git-ref refs/heads/{given} to accept \
             only a branch"
        ));
    }

    fn describe_ref(&self) -> String {
        format!("{} of {}", self.remote.reference, self.remote.redacted_url())
    }

    fn redacted(&self, error: DownloadError) -> FetchError {
        let remote_ref = self.describe_ref();
        if let DownloadError::Git(GitError::Timeout(timeout))
        | DownloadError::Blob(BlobError::Git(GitError::Timeout(timeout))) = error
        {
            return FetchError::Timeout { remote_ref, timeout };
        }
        FetchError::Failed { remote_ref, cause: self.remote.redact(error.to_string()) }
    }
}
