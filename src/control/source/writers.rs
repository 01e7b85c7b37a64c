//! Finds policy files that are still being written, since half a policy can be valid and wider.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{
    CreateFlags, ReadFlags, WatchFlags, {self},
};

use super::files::Listing;
use super::lease::is_open_for_writing;

/// The kernel's word counts where it gives one. Elsewhere, as for a file of another user, a
/// writer is known by a write that inotify has not yet seen a close for.
pub struct Writers {
    inotify: Option<OwnedFd>,
    watched: HashMap<i32, PathBuf>,
    unclosed: HashSet<PathBuf>,
}

impl Writers {
    pub fn new() -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self { inotify, watched: HashMap::new(), unclosed: HashSet::new() }
    }

    /// The first file that somebody has open for writing.
    pub fn busy<'l>(&mut self, listing: &'l Listing) -> Option<&'l Path> {
        self.catch_up();
        let mut files = listing.files.iter().filter(|file| file.is_regular);
        let busy = files.find(|file| {
            is_open_for_writing(&file.path).unwrap_or_else(|| self.unclosed.contains(&file.path))
        });
        Some(&busy?.name)
    }

    /// Watches the folders, for new files, and the files, which may be mounted on their own.
    pub fn follow(&mut self, listing: &Listing) {
        self.catch_up();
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

    /// Drops what inotify suggested, which a `truncate` with no close would leave for good.
    pub fn forget(&mut self) {
        self.catch_up();
        self.unclosed.clear();
    }

    pub fn catch_up(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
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
    use std::fs::{
        File, {self},
    };
    use std::io::Write;

    use super::*;

    #[test]
    fn inotify_knows_of_a_writer_without_the_kernels_word() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().canonicalize().unwrap().join(name);
        fs::write(path("p.yaml"), "").unwrap();
        let mut writers = Writers::new();
        writers.follow(&Listing::of(folder.path()).unwrap());
        let mut is_unclosed = || {
            writers.catch_up();
            writers.unclosed.contains(&path("p.yaml"))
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
