//! Detects policy files that are still being written.
//!
//! Half of a policy can be valid and allow more than the whole, for example if its `deny` list is
//! missing. So `file_watcher` loads nothing while a writer has one of the files open.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::file_lease::is_open_for_writing;
use super::files::Listing;

/// A file lease gives the answer where one is available. Elsewhere, as for a file of another user,
/// a file counts as open if inotify has reported a write to it and no close since.
pub struct WriteDetector {
    inotify: Option<OwnedFd>,
    /// The path of each inotify watch descriptor.
    watched: HashMap<i32, PathBuf>,
    /// The files that have been modified and not closed since.
    unclosed: HashSet<PathBuf>,
}

impl WriteDetector {
    pub fn new() -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self { inotify, watched: HashMap::new(), unclosed: HashSet::new() }
    }

    /// Returns the name of the first file that is open for writing.
    pub fn file_being_written<'l>(&mut self, listing: &'l Listing) -> Option<&'l Path> {
        self.read_events();
        let mut files = listing.files.iter().filter(|file| file.is_regular);
        let open_file = files.find(|file| {
            is_open_for_writing(&file.path).unwrap_or_else(|| self.unclosed.contains(&file.path))
        });
        Some(&open_file?.name)
    }

    /// Replaces the inotify watches. Folders are watched to see new files. Files are watched too,
    /// because a file that is mounted on its own raises no event in its folder.
    pub fn watch(&mut self, listing: &Listing) {
        self.read_events();
        let Some(inotify) = &self.inotify else { return };
        let events =
            WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::MOVE | WatchFlags::DELETE;
        let paths = listing.folders.iter().chain(listing.files.iter().map(|file| &file.path));
        let watches = paths.filter_map(|path| {
            Some((inotify::add_watch(inotify, path, events).ok()?, path.clone()))
        });
        let old = std::mem::replace(&mut self.watched, watches.collect());
        for stale in old.into_keys().filter(|watch| !self.watched.contains_key(watch)) {
            let _ = inotify::remove_watch(inotify, stale);
        }
    }

    /// Forgets all unclosed files. truncate(2) reports a write with no close, which would otherwise
    /// block reloads for ever.
    pub fn reset(&mut self) {
        self.read_events();
        self.unclosed.clear();
    }

    /// Updates `unclosed` from the queued inotify events.
    pub fn read_events(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        // A rename is a MOVED_FROM and then a MOVED_TO, and the file stays open under its new name.
        let mut is_moving_unclosed = false;
        while let Ok(event) = events.next() {
            let kind = event.events();
            if kind.contains(ReadFlags::QUEUE_OVERFLOW) {
                self.unclosed.clear();
            }
            let Some(mut path) = self.watched.get(&event.wd()).cloned() else { continue };
            path.extend(event.file_name().map(|name| OsStr::from_bytes(name.to_bytes())));
            if kind.contains(ReadFlags::MODIFY)
                || (kind.contains(ReadFlags::MOVED_TO) && is_moving_unclosed)
            {
                self.unclosed.insert(path);
                is_moving_unclosed = false;
            } else if !kind.contains(ReadFlags::IGNORED) {
                is_moving_unclosed =
                    self.unclosed.remove(&path) && kind.contains(ReadFlags::MOVED_FROM);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::Write;

    use super::*;

    #[test]
    fn inotify_detects_a_writer_without_a_file_lease() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().canonicalize().unwrap().join(name);
        fs::write(path("p.yaml"), "").unwrap();
        let mut detector = WriteDetector::new();
        detector.watch(&Listing::scan(folder.path()).unwrap());
        let mut is_unclosed = || {
            detector.read_events();
            detector.unclosed.contains(&path("p.yaml"))
        };
        for name in ["p.yaml", "renamed-while-open"] {
            let mut file = File::create(path(name)).unwrap();
            file.write_all(b"allow: []").unwrap();
            fs::rename(path(name), path("p.yaml")).unwrap();
            assert!(is_unclosed(), "{name}");
            drop(file);
            assert!(!is_unclosed(), "{name}");
        }
    }
}
