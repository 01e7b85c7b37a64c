//! Fetches the remote's commit, and decides whether it may succeed the last good one.

use std::io;
use std::time::Duration;

use super::history::{Ancestry, ancestry};
use super::last_good::LastGoodRef;
use super::reference::{Listing, Reference, Target};
use super::repository::{ObjectFormat, Repositories, Repository};
use super::transport::{Deadline, Transport};
use super::{Remote, redact};
use crate::telemetry::{FetchResult, console};

const FETCHED: &str = "refs/sandgate/fetched";
/// A push between the listing and the fetch makes the two disagree, so both are tried again.
const MAX_ATTEMPTS: usize = 3;

pub struct Fetcher {
    remote: Remote,
    reference: Reference,
    transport: Transport,
    repositories: Repositories,
    last_good_ref: LastGoodRef,
    /// The full name of the ref that the last fetch picked.
    followed: Option<String>,
    has_warned_of_short_name: bool,
}

pub struct FetchError {
    pub result: FetchResult,
    pub message: String,
}

impl Fetcher {
    pub fn new(
        remote: Remote,
        repositories: Repositories,
        last_good_ref: LastGoodRef,
    ) -> Result<Self, String> {
        Ok(Self {
            reference: Reference::new(&remote.reference),
            transport: Transport::new(&remote.url)?,
            followed: last_good_ref.followed()?,
            has_warned_of_short_name: false,
            remote,
            repositories,
            last_good_ref,
        })
    }

    /// Returns the commit that the remote's ref names now.
    pub fn fetch(&mut self, timeout: Duration) -> Result<String, FetchError> {
        let deadline = Deadline::after(timeout);
        let (target, commit) = self.download(deadline).map_err(|error| self.failure(&error))?;
        let good = self.last_good_ref.commit();
        let Some(good) = good.filter(|good| *good != commit && !self.remote.follows_rewrites)
        else {
            return Ok(commit);
        };
        let source = self.source();
        if ObjectFormat::of(&good) != ObjectFormat::of(&commit) {
            let message = format!(
                "{source} has changed its object format, and has lost the last good commit, \
                 {good}. To go on, start once with --git-allow-rewrites"
            );
            return Err(FetchError { result: FetchResult::Rewritten, message });
        }
        let remedy = format!(
            "push a merge of it (`git merge -s ours {good}`), or give --git-allow-rewrites"
        );
        let ancestry = self.ancestry(&good, &commit, &target, deadline);
        let (result, message) = match ancestry.map_err(|error| self.failure(&error))? {
            Ancestry::Descends => return Ok(commit),
            Ancestry::Diverged => (
                FetchResult::Rewritten,
                format!(
                    "{source} was rewritten, and has lost the last good commit. To go on, {remedy}"
                ),
            ),
            Ancestry::Unknown => (
                FetchResult::Failed,
                format!(
                    "{source} is too shallow to show whether {commit} descends from the last good \
                     commit. To go on, deepen the remote (`git fetch --deepen`), {remedy}"
                ),
            ),
        };
        Err(FetchError { result, message })
    }

    /// Succeeds only if the object that the remote lists for the ref is now here.
    fn download(&mut self, deadline: Deadline) -> io::Result<(Target, String)> {
        for _ in 0..MAX_ATTEMPTS {
            let (target, listing) = self.look_up(deadline)?;
            let is_new = self.followed.as_ref() != Some(&target.name);
            if is_new {
                self.forget_commit_of_other_ref(&target, &listing)?;
            }
            let repository = self.repositories.holding(&target.id)?;
            let has_arrived = || repository.read_ref(FETCHED).as_ref() == Some(&target.id);
            if !has_arrived() {
                self.transfer(repository, &target, "--update-shallow", deadline)?;
                if !has_arrived() {
                    continue;
                }
            }
            let commit = repository.peel(&target.id)?;
            if is_new {
                self.forget_unproven_commit(&target, &commit)?;
                self.last_good_ref.set_followed(&target.name)?;
                self.followed = Some(target.name.clone());
            }
            self.warn_of_short_name(&target);
            return Ok((target, commit));
        }
        Err(io::Error::other("git did not bring the commit that the remote lists for it"))
    }

    fn look_up(&self, deadline: Deadline) -> io::Result<(Target, Listing)> {
        if let Some(target) = self.reference.fixed() {
            return Ok((target, Listing::default()));
        }
        // With one of these flags the server can leave out other refs, such as pull requests'.
        let command: &[&str] = match self.followed.as_deref() {
            Some(name) if name.starts_with("refs/heads/") => &["ls-remote", "--heads"],
            _ => &["ls-remote"],
        };
        let patterns = self.reference.patterns();
        let patterns = patterns.each_ref().map(String::as_str);
        let output = self.transport.run(self.repositories.main(), command, &patterns, deadline)?;
        let listing = Listing::parse(&output);
        let target = self.reference.resolve(&listing, self.followed.as_deref());
        Ok((target.map_err(io::Error::other)?, listing))
    }

    fn transfer(
        &self,
        repository: &Repository,
        target: &Target,
        depth_flag: &str,
        deadline: Deadline,
    ) -> io::Result<()> {
        repository.break_lock(FETCHED);
        repository.break_lock("shallow");
        let command = ["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", depth_flag];
        let refspec = format!("+{}:{FETCHED}", target.name);
        self.transport.run(repository, &command, &[&refspec], deadline).map(drop)
    }

    fn ancestry(
        &self,
        good: &str,
        commit: &str,
        target: &Target,
        deadline: Deadline,
    ) -> io::Result<Ancestry> {
        let repository = self.repositories.holding(commit)?;
        match ancestry(repository, good, commit)? {
            Ancestry::Unknown => {
                // The remote may have been deepened, and a plain fetch does not ask for that.
                self.transfer(repository, target, "--unshallow", deadline)?;
                ancestry(repository, good, commit)
            }
            known => Ok(known),
        }
    }

    /// A commit that came from a tag must not be a fallback for the branch, nor lock it out.
    fn forget_commit_of_other_ref(&self, target: &Target, listing: &Listing) -> io::Result<()> {
        let Some(good) = self.last_good_ref.commit().filter(|good| *good != target.id) else {
            return Ok(());
        };
        if self.followed.is_some() || self.reference.has_lookalike_at(listing, target, &good) {
            self.forget(&good, &format!("it came from a ref other than {}", target.name))?;
        }
        Ok(())
    }

    /// Version 0.1.0 let a tag replace the branch of the same name, and did not record where a
    /// commit came from. The tag may be gone by now, so only the branch's history can vouch for it.
    fn forget_unproven_commit(&self, target: &Target, commit: &str) -> io::Result<()> {
        let is_in_doubt = self.reference.is_short() && target.name.starts_with("refs/heads/");
        let Some(good) = self.last_good_ref.commit().filter(|_| is_in_doubt) else { return Ok(()) };
        if ObjectFormat::of(&good) == ObjectFormat::of(commit)
            && ancestry(self.repositories.holding(commit)?, &good, commit)? == Ancestry::Diverged
        {
            let name = &target.name;
            self.forget(&good, &format!("it is not in {name}, and may have come from a tag"))?;
        }
        Ok(())
    }

    fn forget(&self, good: &str, why: &str) -> io::Result<()> {
        console::warn(format_args!("{good} no longer counts as the last good commit: {why}"));
        self.last_good_ref.clear()
    }

    fn warn_of_short_name(&mut self, Target { name, .. }: &Target) {
        if self.reference.is_short()
            && !name.starts_with("refs/heads/")
            && !std::mem::replace(&mut self.has_warned_of_short_name, true)
        {
            let given = &self.remote.reference;
            console::warn(format_args!(
                "the remote has no branch {given}, so the policy comes from {name}. Give \
                 --git-ref {name} if that is meant, or refs/heads/{given} to accept only a branch"
            ));
        }
    }

    fn source(&self) -> String {
        format!("{} of {}", self.remote.reference, redact::url(&self.remote.url))
    }

    fn failure(&self, error: &io::Error) -> FetchError {
        let is_timeout = error.kind() == io::ErrorKind::TimedOut;
        let why = redact::text(&error.to_string(), &self.remote.url);
        FetchError {
            result: if is_timeout { FetchResult::Timeout } else { FetchResult::Failed },
            message: format!("cannot fetch {}: {why}", self.source()),
        }
    }
}
