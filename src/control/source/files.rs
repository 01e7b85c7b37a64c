//! Finds and reads the files of a policy.

use std::fs::{
    File, Metadata, {self},
};
use std::io::{
    Read, {self},
};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest;
use walkdir::WalkDir;

use super::Revision;
use crate::policy::Source;

pub(super) const MAX_POLICY_MIB: u64 = 32;

/// A policy's files at one moment. Any change to them makes a listing that differs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub files: Vec<Entry>,
    pub folders: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The path as the user knows it.
    pub name: PathBuf,
    /// The path with its links followed, which a link swap does not move.
    pub path: PathBuf,
    pub is_regular: bool,
    inode: (u64, u64),
    stamp: (u64, [i64; 4]),
}

impl Listing {
    pub fn of(path: &Path) -> Result<Self, String> {
        let metadata = fs::metadata(path).map_err(|error| unreadable(path, &error))?;
        if metadata.is_dir() {
            return Self::of_folder(path);
        }
        let file = Entry::new(path.into(), path, &metadata);
        Ok(Self {
            folders: file.path.parent().into_iter().map(Into::into).collect(),
            files: vec![file],
        })
    }

    fn of_folder(folder: &Path) -> Result<Self, String> {
        // Kubernetes swaps `..data` at once, but the links beside it one by one.
        let root = folder.join("..data").canonicalize().or_else(|_| folder.canonicalize());
        let root = root.map_err(|error| unreadable(folder, &error))?;
        let shown = |path: &Path| folder.join(path.strip_prefix(&root).unwrap_or(path));

        let mut listing = Self { files: Vec::new(), folders: Vec::new() };
        let walk = WalkDir::new(&root).follow_links(true).sort_by_file_name().into_iter();
        for found in walk.filter_entry(|found| found.depth() == 0 || !is_hidden(found.path())) {
            let path = match found {
                Ok(found) => found.into_path(),
                // An editor's lock, such as `.#rules.yaml`, is a link to nowhere.
                Err(error) if error.depth() > 0 && error.path().is_some_and(is_hidden) => continue,
                Err(error) => {
                    let path = shown(error.path().unwrap_or(&root));
                    let cause = error.into_io_error().unwrap_or(io::Error::other("a link loops"));
                    return Err(unreadable(&path, &cause));
                }
            };
            let metadata =
                fs::metadata(&path).map_err(|error| unreadable(&shown(&path), &error))?;
            if metadata.is_dir() {
                listing.folders.push(path);
            } else if metadata.is_file() && is_yaml(&path) {
                listing.files.push(Entry::new(shown(&path), &path, &metadata));
            }
        }
        if listing.files.is_empty() {
            return Err(format!(
                "{} holds no .yaml or .yml file: to deny everything, add one that says `allow: []`",
                folder.display()
            ));
        }
        Ok(listing)
    }

    pub fn read(&self) -> Result<Revision, String> {
        let mut room = MAX_POLICY_MIB << 20;
        let (mut sources, mut contents) = (Vec::new(), Vec::new());
        for Entry { name, path, .. } in &self.files {
            let mut bytes = Vec::new();
            let read =
                File::open(path).and_then(|file| file.take(room + 1).read_to_end(&mut bytes));
            let length = read.map_err(|error| unreadable(name, &error))? as u64;
            room = room.checked_sub(length).ok_or_else(|| {
                format!(
                    "{}: the policy is over {MAX_POLICY_MIB} MiB: is this the right path?",
                    name.display()
                )
            })?;
            sources.push(Source::decode(&name.to_string_lossy(), &bytes)?);
            contents.push(bytes);
        }
        Ok(Revision { id: short_hash(contents.iter().map(Vec::as_slice)), sources })
    }

    /// Whether every file that changed was put in place whole, as by a rename or a link swap.
    pub fn only_replaces(&self, earlier: &Self) -> bool {
        self.files.len() == earlier.files.len()
            && self.files.iter().zip(&earlier.files).all(|(new, old)| {
                new.name == old.name && (new.inode != old.inode || new.stamp == old.stamp)
            })
    }
}

impl Entry {
    fn new(name: PathBuf, path: &Path, file: &Metadata) -> Self {
        Self {
            name,
            // A pipe, as from `<(git show …)`, has no real path.
            path: path.canonicalize().unwrap_or_else(|_| path.into()),
            is_regular: file.is_file(),
            inode: (file.dev(), file.ino()),
            stamp: (file.len(), [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()]),
        }
    }
}

pub fn short_hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hash = digest::Context::new(&digest::SHA256);
    for (place, part) in parts.into_iter().enumerate() {
        // Only between parts, so that `sha256sum` gives the revision of a single file.
        hash.update(if place == 0 { b"" } else { b"\0" });
        hash.update(part);
    }
    hash.finish().as_ref().iter().take(6).map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

pub(super) fn is_yaml(path: &Path) -> bool {
    let is = |wanted| path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case(wanted));
    is("yaml") || is("yml")
}

fn unreadable(path: &Path, error: &io::Error) -> String {
    let fix = match error.kind() {
        io::ErrorKind::PermissionDenied => "let sandgate's user read it",
        _ => "check the path, and the links on it",
    };
    format!("cannot read {}: {error}: {fix}", path.display())
}
