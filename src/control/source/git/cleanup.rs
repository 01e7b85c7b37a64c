//! Removes the files that an interrupted `git fetch` leaves in a repository.
//!
//! git keeps them for two weeks, so a fetch that times out at each poll would fill the disk.

use std::fs;
use std::path::{Path, PathBuf};

/// Call this only while no command is writing objects to the repository.
pub fn remove_partial_downloads(repository: &Path) {
    let objects = repository.join("objects");
    let in_subfolders = entries(&objects).flat_map(|folder| entries(&folder));
    for path in entries(repository).chain(in_subfolders).filter(|path| is_partial(path)) {
        let _ = fs::remove_file(path);
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn is_partial(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    // `.temp` is from a dumb HTTP server, and `.keep` locks a new pack until the refs are updated.
    ["tmp_", ".tmp-", "shallow_"].iter().any(|prefix| name.starts_with(prefix))
        || [".temp", ".keep"].iter().any(|suffix| name.ends_with(suffix))
        || (name.starts_with("pack-")
            && ["pack", "idx"].iter().any(|part| is_missing(&path.with_extension(part))))
}

fn is_missing(path: &Path) -> bool {
    matches!(path.try_exists(), Ok(false))
}
