//! Reports what an isolated command has left that could trick whoever uses its output next.
//!
//! It runs once every process of the sandbox is gone, so nothing changes during the search. It
//! enters no linked folder, opens no file and changes nothing.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::Mode;
use rustix::time::{ClockId, Timespec, clock_gettime};
use walkdir::{DirEntry, WalkDir};

use super::git_files;
use super::layout::{Access, Layout};
use super::symlinks::{self, MAX_LINKS, reversed_components};
use crate::netns::IoContext;
use crate::telemetry::{console, printable};

/// The command chooses how many files there are, so both the output and the time are bounded.
const MAX_LINES: usize = 20;
const MAX_SEARCH_TIME: Duration = Duration::from_secs(10);

/// What `report` compares with. It is taken before the command starts.
pub struct Baseline {
    /// The time by the clock that stamps files, which lags behind the precise one.
    started: Timespec,
    /// The read-only paths in writable folders. They are not compared with `started`, because a file
    /// that was written just before it can have a later timestamp.
    protected: Vec<(PathBuf, Option<FileVersion>)>,
}

/// A regular file's inode number, and the seconds and nanoseconds of its last change.
type FileVersion = (u64, i64, i64);

impl Baseline {
    pub fn new(layout: &Layout) -> Self {
        let paths = layout.paths_with(&[Access::Read]).into_iter();
        Self::of(paths.filter(|path| layout.is_in_writable_folder(path)))
    }

    fn of(protected: impl IntoIterator<Item = PathBuf>) -> Self {
        let protected = protected.into_iter().map(|path| {
            let version = file_version(&path);
            (path, version)
        });
        Self { started: clock_gettime(ClockId::RealtimeCoarse), protected: protected.collect() }
    }

    fn changed_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.protected
            .iter()
            .filter_map(|(path, before)| (Some(file_version(path)?) != *before).then_some(path))
    }
}

fn file_version(path: &Path) -> Option<FileVersion> {
    let file = path.symlink_metadata().ok().filter(Metadata::is_file)?;
    Some((file.ino(), file.ctime(), file.ctime_nsec()))
}

pub fn report(layout: &Layout, baseline: &Baseline) {
    report_replaced(baseline);
    let started = baseline.started;
    let mut folders = layout.paths_with(&[Access::Write]);
    folders.retain(|folder| folder.is_dir() || folder.is_file());
    for folder in folders {
        let deadline = Instant::now() + MAX_SEARCH_TIME;
        // A project has links of its own, so in the working folder only new entries count.
        let is_output = layout.outputs.contains(&folder);
        // Another path of the layout was not writable, or has its own search.
        let is_searched = |it: &DirEntry| it.depth() == 0 || !layout.paths.contains_key(it.path());
        let mut count = 0;
        for entry in WalkDir::new(&folder).into_iter().filter_entry(is_searched) {
            if Instant::now() > deadline {
                warn(&format!("{} is too large, so only a part was checked", folder.display()));
                break;
            }
            let finding = match entry.map_err(with_cause).and_then(with_metadata) {
                Ok((file, entry)) => {
                    let is_new =
                        (file.ctime(), file.ctime_nsec()) >= (started.tv_sec, started.tv_nsec);
                    let hazard =
                        (is_new || is_output).then(|| hazard(&folder, entry.path(), &file, is_new));
                    hazard.flatten().map(|hazard| format!("{} is {hazard}", entry.path().display()))
                }
                Err(error) => Some(format!("a part of the output could not be checked: {error}")),
            };
            if let Some(finding) = finding {
                count += 1;
                if count <= MAX_LINES {
                    warn(&finding);
                }
            }
        }
        if count > MAX_LINES {
            warn(&format!("{} has {} more such files", folder.display(), count - MAX_LINES));
        }
    }
}

/// A read-only mount ends when a process outside replaces its file by a rename, as Git and editors do.
/// Init then mounts it again, but the command may have been faster.
fn report_replaced(baseline: &Baseline) {
    for path in baseline.changed_files() {
        warn(&format!(
            "{} was changed from outside, and for a moment the command could have written to \
             it. Review it",
            path.display()
        ));
    }
}

/// walkdir's own message leaves out the cause.
fn with_cause(error: walkdir::Error) -> io::Error {
    match (error.path(), error.io_error()) {
        (Some(path), Some(cause)) => {
            io::Error::other(format!("cannot read {}: {cause}", path.display()))
        }
        _ => error.into_io_error().unwrap_or(io::ErrorKind::Other.into()),
    }
}

fn with_metadata(entry: DirEntry) -> io::Result<(Metadata, DirEntry)> {
    Ok((
        entry.path().symlink_metadata().context(format_args!("read {}", entry.path().display()))?,
        entry,
    ))
}

fn warn(text: &str) {
    console::warn(printable(text));
}

fn hazard(folder: &Path, path: &Path, file: &Metadata, is_new: bool) -> Option<String> {
    let kind = file.file_type();
    let mode = Mode::from_raw_mode(file.mode());
    let hazard = if kind.is_symlink() && leads_out(folder, path) {
        return Some(match symlinks::resolve_missing(path) {
            Ok(end) if end.path.starts_with(folder) => {
                format!("a link that leads out of the folder, and back to {}", end.path.display())
            }
            Ok(end) => format!("a link that leads out of the folder, to {}", end.path.display()),
            Err(error) => {
                format!("a link that leads out of the folder, and cannot be followed: {error}")
            }
        });
    } else if kind.is_char_device() || kind.is_block_device() {
        "a device file"
    } else if kind.is_fifo() {
        "a named pipe, which blocks whoever reads it"
    } else if kind.is_file() && mode.contains(Mode::SUID) {
        "a set-user-id (setuid) file"
    } else if kind.is_file() && mode.contains(Mode::SGID) {
        "a set-group-id (setgid) file"
    } else if kind.is_file() && has_capabilities(path) {
        "a file with capabilities"
    } else if is_new && !kind.is_dir() && git_files::is_control_file(path) {
        "a new file from which Git takes commands to run"
    } else {
        return None;
    };
    Some(hazard.into())
}

fn has_capabilities(path: &Path) -> bool {
    rustix::fs::lgetxattr(path, "security.capability", &mut [0; 32][..]).is_ok()
}

/// Returns whether following `link` passes through anything outside `folder`. A target that does
/// not exist counts too, because writing to the link would create it.
fn leads_out(folder: &Path, link: &Path) -> bool {
    let mut position = link.to_owned();
    let mut remaining = Vec::new();
    let mut links_left = MAX_LINKS;
    loop {
        if let Ok(mut target) = position.read_link() {
            // The kernel refuses to follow such a link, so it leads nowhere.
            let Some(fewer) = links_left.checked_sub(1) else { return false };
            links_left = fewer;
            position.pop();
            if target.is_absolute() {
                let Ok(inside) = target.strip_prefix(folder) else { return true };
                (position, target) = (folder.into(), inside.into());
            }
            remaining.extend(reversed_components(&target));
        }
        match remaining.pop() {
            None => return false,
            Some(name) if name == ".." && position == folder => return true,
            Some(name) if name == ".." => drop(position.pop()),
            Some(name) if name == "." => {}
            Some(name) => position.push(name),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_protected_file_counts_as_changed_only_after_the_baseline() {
        let folder = tempfile::tempdir().unwrap();
        let [kept, replaced, created] =
            ["kept", "replaced", "created"].map(|name| folder.path().join(name));
        fs::write(&replaced, "old").unwrap();
        // Since Linux 6.13, a write that follows a `stat` is stamped by the precise clock.
        fs::write(&kept, "old").unwrap();
        kept.metadata().unwrap();
        fs::write(&kept, "new").unwrap();
        let baseline = Baseline::of([kept, replaced.clone(), created.clone()]);
        assert_eq!(baseline.changed_files().count(), 0);

        fs::write(&created, "new").unwrap();
        fs::rename(&created, &replaced).unwrap();
        fs::write(&created, "new").unwrap();
        assert_eq!(Vec::from_iter(baseline.changed_files()), [&replaced, &created]);
    }
}
