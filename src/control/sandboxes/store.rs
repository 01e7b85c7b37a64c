//! Reads and writes `sandboxes.json` in the state folder, so that registrations survive a restart.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::registration::Registration;
use crate::control::blocking;
use crate::control::state_dir::{StateDir, replace_file};

const FORMAT_VERSION: u64 = 1;

pub struct Store {
    path: PathBuf,
    boot_id: Option<String>,
    write_lock: Mutex<()>,
    last_save_failed: AtomicBool,
}

#[derive(Serialize, Deserialize)]
struct FileContents {
    version: u64,
    /// The kernel's boot id, which changes each time the machine starts.
    boot: Option<String>,
    sandboxes: Vec<Record>,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    #[serde(flatten)]
    pub registration: Registration,
    /// The namespace's cookie, which distinguishes it from a later namespace at the same path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cookie: Option<u64>,
}

pub struct Saved {
    pub records: Vec<Record>,
    /// Whether the records were written since the machine last started.
    pub is_from_this_boot: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(
        "cannot read {path}: {source}: fix the file, or move it aside to start with no sandboxes"
    )]
    Read { path: PathBuf, source: io::Error },
    #[error("{0} was written by a newer version of sandgate: upgrade this one")]
    NewerFormat(PathBuf),
    #[error("cannot write {path}: {source}")]
    Write { path: PathBuf, source: io::Error },
}

impl Store {
    pub fn new(state_dir: &StateDir) -> Self {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        Self {
            path: state_dir.path().join("sandboxes.json"),
            boot_id: boot_id.map(|id| id.trim().into()),
            write_lock: Mutex::new(()),
            last_save_failed: AtomicBool::new(false),
        }
    }

    pub fn load(&self) -> Result<Saved, StoreError> {
        let unreadable = |source| StoreError::Read { path: self.path.clone(), source };
        let malformed = |error: serde_json::Error| unreadable(error.into());
        let bytes = match fs::read(&self.path) {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(Saved { records: Vec::new(), is_from_this_boot: true });
            }
            Err(error) => return Err(unreadable(error)),
        };
        // The version is checked first, because a newer format may not parse as this one.
        let json: serde_json::Value = serde_json::from_slice(&bytes).map_err(malformed)?;
        if json["version"].as_u64().is_some_and(|version| version > FORMAT_VERSION) {
            return Err(StoreError::NewerFormat(self.path.clone()));
        }
        let contents = FileContents::deserialize(json).map_err(malformed)?;
        let is_from_this_boot = self.boot_id.is_some() && contents.boot == self.boot_id;
        Ok(Saved { records: contents.sandboxes, is_from_this_boot })
    }

    /// Replaces the file. `records` is called with the write lock held, so that concurrent saves
    /// cannot overwrite newer records with older ones.
    pub async fn save(&self, records: impl FnOnce() -> Vec<Record>) -> Result<(), StoreError> {
        let _lock = self.write_lock.lock().await;
        let boot = self.boot_id.clone();
        let contents = FileContents { version: FORMAT_VERSION, boot, sandboxes: records() };
        let path = self.path.clone();
        let result =
            blocking(move || replace_file(&path, &serde_json::to_vec_pretty(&contents)?)).await;
        self.last_save_failed.store(result.is_err(), Relaxed);
        result.map_err(|source| StoreError::Write { path: self.path.clone(), source })
    }

    pub fn last_save_failed(&self) -> bool {
        self.last_save_failed.load(Relaxed)
    }
}
