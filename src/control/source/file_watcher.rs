//! Watches a policy file or folder, and sends each complete new revision to the supervisor.
//!
//! The watcher polls, because only a new scan of the path sees every kind of change: renames, link
//! swaps at any depth, and changes on mounts that raise no inotify events.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

use prometheus::Gauge;

use super::files::{Listing, ReadError};
use super::load::{LoadError, LoadResult, compile, with_overrides};
use super::updates::{ReloadHandle, UpdateSender, Updates, Wakeup, set_to_now};
use super::write_detector::WriteDetector;
use crate::policy::FlagOverrides;
use crate::telemetry::console;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Files must stay unchanged for this long, in case they are written in parts or one after another.
const SETTLE_TIME: Duration = Duration::from_millis(250);
/// The interval at which files that could not be read are tried again, even if they look unchanged.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

type Scan = Result<Listing, ReadError>;

pub struct FileWatcher {
    path: PathBuf,
    write_detector: WriteDetector,
    /// The scan from which the last policy, or the last error, came.
    last_loaded: Option<Scan>,
    /// A listing that was not loaded, because the files changed again before they had settled.
    superseded: Option<Listing>,
    has_reported_writer: bool,
    /// The time of the last attempt to read the files of `last_loaded`, if it failed.
    read_failed_at: Option<Instant>,
    /// This is set whenever the files are readable and hold no change that is still to be loaded.
    pub(super) last_check: Option<Gauge>,
}

#[derive(Clone, Copy, PartialEq)]
enum Reload {
    IfChanged,
    /// The policy is loaded even if it is unchanged, and without waiting for it to settle.
    Forced,
}

impl FileWatcher {
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.into(),
            write_detector: WriteDetector::new(),
            last_loaded: None,
            superseded: None,
            has_reported_writer: false,
            read_failed_at: None,
            last_check: None,
        }
    }

    /// Loads the initial policy. If a file is being written, this waits until it is closed.
    pub fn load_initial(&mut self) -> LoadResult {
        loop {
            match self.poll(Reload::Forced) {
                Some(loaded) => return loaded,
                None => thread::sleep(POLL_INTERVAL),
            }
        }
    }

    /// Starts the thread that sends each later revision, with the overrides applied to it.
    pub fn spawn(mut self, overrides: FlagOverrides) -> io::Result<(Updates, ReloadHandle)> {
        self.record_check();
        UpdateSender::spawn(move |mut sender| {
            loop {
                match sender.wait(POLL_INTERVAL) {
                    Wakeup::IntervalElapsed => self.write_detector.read_events(),
                    Wakeup::ReloadRequested => self.write_detector.reset(),
                    Wakeup::Shutdown => return,
                }
                let reload =
                    if sender.has_pending_request() { Reload::Forced } else { Reload::IfChanged };
                if let Some(loaded) = self.poll(reload) {
                    sender.send(loaded.and_then(|policy| with_overrides(policy, &overrides)));
                }
            }
        })
    }

    /// Loads the policy. Returns `None` if it is unchanged, or if it is still changing.
    fn poll(&mut self, reload: Reload) -> Option<LoadResult> {
        let scan = self.scan();
        let scanned_at = Instant::now();
        let is_unchanged = self.last_loaded.as_ref() == Some(&scan);
        let read = || scan.clone().and_then(|listing| listing.read());
        if reload == Reload::IfChanged && is_unchanged {
            // A read can fail for a reason that leaves no trace in the listing, such as an I/O error.
            let Some(failed_at) = self.read_failed_at else {
                self.record_check();
                return None;
            };
            if failed_at.elapsed() < RETRY_INTERVAL {
                return None;
            }
            if read().is_err_and(|error| error.is_io()) {
                self.read_failed_at = Some(Instant::now());
                return None;
            }
        }
        if self.is_being_written(&scan) {
            return None;
        }
        let revision = read();
        let id = revision.as_ref().ok().map(|revision| revision.id.clone());
        let has_read_failed = revision.as_ref().is_err_and(ReadError::is_io);
        let loaded = revision.map_err(LoadError::unreadable).and_then(compile);

        // A fast series of atomic updates would never settle. It need not, since each is complete.
        let is_atomic_series = match (self.superseded.take(), &scan) {
            (Some(earlier), Ok(listing)) => listing.is_atomic_update_of(&earlier),
            _ => false,
        };
        if reload == Reload::IfChanged && !is_atomic_series {
            thread::sleep(SETTLE_TIME.saturating_sub(scanned_at.elapsed()));
        }
        // The content is compared as well as the metadata, since two writes can share a timestamp.
        if self.is_being_written(&scan)
            || read().ok().map(|revision| revision.id) != id
            || self.scan() != scan
        {
            self.superseded = scan.ok();
            return None;
        }
        self.last_loaded = Some(scan);
        self.read_failed_at = has_read_failed.then(Instant::now);
        self.record_check();
        Some(loaded)
    }

    /// Lists the files. A pipe is refused, because opening it could block this thread for ever.
    fn scan(&self) -> Scan {
        let listing = Listing::scan(&self.path)?;
        if listing.files.iter().all(|file| file.is_regular) {
            Ok(listing)
        } else {
            Err(ReadError::NotRegularFile(self.path.clone()))
        }
    }

    fn record_check(&self) {
        if let (Some(gauge), Some(Ok(_)), None) =
            (&self.last_check, &self.last_loaded, self.read_failed_at)
        {
            set_to_now(gauge);
        }
    }

    /// Returns whether a file is open for writing, and reports that once for each wait.
    fn is_being_written(&mut self, scan: &Scan) -> bool {
        let Ok(listing) = scan else { return false };
        self.write_detector.watch(listing);
        let open_file = self.write_detector.file_being_written(listing);
        if let Some(file) = open_file
            && !self.has_reported_writer
        {
            console::note(format_args!(
                "waiting for {} to be closed by the program that is writing it",
                file.display()
            ));
        }
        self.has_reported_writer = open_file.is_some();
        open_file.is_some()
    }
}
