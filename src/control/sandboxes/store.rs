//! `sandboxes.json` in the state folder.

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
    boot: Option<String>,
    writing: Mutex<()>,
    is_stale: AtomicBool,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u64,
    /// The kernel's id for this run of the machine.
    boot: Option<String>,
    sandboxes: Vec<Record>,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    #[serde(flatten)]
    pub registration: Registration,
    /// Tells the namespace from a later one at the same path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cookie: Option<u64>,
}

impl Store {
    pub fn new(state: &StateDir) -> Self {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        let (writing, is_stale) = Default::default();
        let path = state.path().join("sandboxes.json");
        Self { path, boot: boot.map(|id| id.trim().into()), writing, is_stale }
    }

    /// The records, and whether they were written since the machine last started.
    pub fn load(&self) -> Result<(Vec<Record>, bool), String> {
        let failed = |why: &dyn std::fmt::Display| {
            format!(
                "cannot use {}: {why}: mend it, or move it aside to start with no sandboxes",
                self.path.display()
            )
        };
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok((Vec::new(), true)),
            read => read.map_err(|error| failed(&error))?,
        };
        let json: serde_json::Value = serde_json::from_slice(&bytes).map_err(|e| failed(&e))?;
        if json["version"].as_u64().is_some_and(|version| version > FORMAT_VERSION) {
            return Err(format!(
                "a later sandgate wrote {}: upgrade this one",
                self.path.display()
            ));
        }
        let contents = Contents::deserialize(json).map_err(|error| failed(&error))?;
        Ok((contents.sandboxes, self.boot.is_some() && contents.boot == self.boot))
    }

    /// `records` is called once it is this write's turn, so that the last write is the newest.
    pub async fn save(&self, records: impl FnOnce() -> Vec<Record>) -> Result<(), String> {
        let _writing = self.writing.lock().await;
        let contents =
            Contents { version: FORMAT_VERSION, boot: self.boot.clone(), sandboxes: records() };
        let path = self.path.clone();
        let saved =
            blocking(move || replace_file(&path, &serde_json::to_vec_pretty(&contents)?)).await;
        self.is_stale.store(saved.is_err(), Relaxed);
        saved.map_err(|error| format!("cannot write {}: {error}", self.path.display()))
    }

    /// Whether the last write failed.
    pub fn is_stale(&self) -> bool {
        self.is_stale.load(Relaxed)
    }
}
