//! The folder in which a proxy keeps what must outlive it.

use std::fs::{
    DirBuilder, File, TryLockError, {self},
};
use std::io::{
    Write, {self},
};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

pub struct StateDir {
    path: PathBuf,
    _lock: File,
}

impl StateDir {
    /// Creates the folder if need be, and keeps other proxies out of it.
    pub fn open(path: &Path) -> Result<Self, String> {
        let failed = |error: io::Error| {
            format!("cannot use {}: {error}: give --state-dir a writable folder", path.display())
        };
        DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed)?;
        let lock = File::create(path.join("lock")).map_err(failed)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: std::path::absolute(path).map_err(failed)?, _lock: lock }),
            Err(TryLockError::Error(error)) => Err(failed(error)),
            Err(TryLockError::WouldBlock) => Err(format!(
                "another sandgate is using {}: give each its own --state-dir",
                path.display()
            )),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// Whenever the process or the machine stops, the file is the old one or the new one.
pub fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(bytes)?;
    file.sync_data()?;
    fs::rename(draft, path)
}
