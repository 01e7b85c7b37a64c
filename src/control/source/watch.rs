//! Follows a file or a folder.
//!
//! It polls, because only a fresh look at the path sees every kind of change: renames, link
//! swaps at any depth, and mounts that raise no events.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::files::Listing;
use super::updates::{ReloadHandle, UpdateSender, Updates};
use super::writers::Writers;
use super::{Loaded, compile, with_overrides};
use crate::policy::FlagOverrides;
use crate::telemetry::console;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Files must stand still this long, in case they are written in parts or one after another.
const SETTLE_TIME: Duration = Duration::from_millis(250);

type AuditRecord = Result<Listing, String>;

pub struct FileWatcher {
    path: PathBuf,
    writers: Writers,
    /// What was last handed on.
    loaded: Option<AuditRecord>,
    /// A change that another overtook before it had settled.
    overtaken: Option<Listing>,
    has_warned_of_writer: bool,
}

impl FileWatcher {
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.into(),
            writers: Writers::new(),
            loaded: None,
            overtaken: None,
            has_warned_of_writer: false,
        }
    }

    /// The policy to start with. Waits for a writer to finish.
    pub fn first(&mut self) -> Loaded {
        if Listing::of(&self.path).is_ok_and(|listing| !listing.files[0].is_regular) {
            return compile(Err(format!(
                "{} is not a regular file, and so cannot be reloaded: save the policy to one",
                self.path.display()
            )));
        }
        loop {
            match self.look(true) {
                Some(loaded) => return loaded,
                None => thread::sleep(POLL_INTERVAL),
            }
        }
    }

    /// Hands on each later state of the policy, from a thread that ends with its `ReloadHandle`.
    pub fn spawn(mut self, overrides: FlagOverrides) -> io::Result<(Updates, ReloadHandle)> {
        UpdateSender::spawn(move |mut feed| {
            while let Some(is_nudged) = feed.pause(POLL_INTERVAL) {
                if is_nudged {
                    self.writers.forget()
                } else {
                    self.writers.catch_up()
                }
                if let Some(loaded) = self.look(feed.is_awaited()) {
                    feed.send(loaded.and_then(|policy| with_overrides(policy, &overrides)));
                }
            }
        })
    }

    /// The policy, if it has changed and is whole.
    fn look(&mut self, is_forced: bool) -> Option<Loaded> {
        let (seen, seen_at) = (Listing::of(&self.path), Instant::now());
        if (!is_forced && self.loaded.as_ref() == Some(&seen)) || self.is_being_written(&seen) {
            return None;
        }
        let read = || seen.clone().and_then(|listing| listing.read());
        let revision = read();
        let id = revision.as_ref().ok().map(|revision| revision.id.clone());
        let loaded = compile(revision);

        // A run of atomic changes would never settle, and need not.
        let overtaken = self.overtaken.take().zip(seen.as_ref().ok());
        if !is_forced && !overtaken.is_some_and(|(earlier, now)| now.only_replaces(&earlier)) {
            thread::sleep(SETTLE_TIME.saturating_sub(seen_at.elapsed()));
        }
        // The content is compared too, since two writes can share a time stamp.
        if self.is_being_written(&seen)
            || read().ok().map(|revision| revision.id) != id
            || Listing::of(&self.path) != seen
        {
            self.overtaken = seen.ok();
            return None;
        }
        self.loaded = Some(seen);
        Some(loaded)
    }

    fn is_being_written(&mut self, seen: &AuditRecord) -> bool {
        let Ok(listing) = seen else { return false };
        self.writers.follow(listing);
        let busy = self.writers.busy(listing);
        if let Some(file) = busy.filter(|_| !self.has_warned_of_writer) {
            console::note(format_args!(
                "waiting for {} to be closed by its writer",
                file.display()
            ));
        }
        self.has_warned_of_writer = busy.is_some();
        busy.is_some()
    }
}
