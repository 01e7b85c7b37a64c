//! Reads the `--token-key-file` keys, with which the gate verifies sandboxes' tokens.
//!
//! The files are polled, so that a key can be rotated without a restart.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::blocking;
use crate::authz::{Gate, TokenKey};
use crate::secrets::read_secret;
use crate::telemetry::console;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct KeyFiles(Vec<KeyFile>);

struct KeyFile {
    path: PathBuf,
    /// The last valid key in the file, or `None` if the file has been deleted.
    key: Option<TokenKey>,
    /// Whether the last read failed. It keeps a warning from being repeated at each poll.
    last_read_failed: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use the token key in {path}: {source}")]
pub struct KeyFileError {
    path: PathBuf,
    source: io::Error,
}

pub fn read_token_key(path: &Path) -> Result<TokenKey, KeyFileError> {
    read_secret(path)
        .and_then(|bytes| TokenKey::new(&bytes).map_err(io::Error::other))
        .map_err(|source| KeyFileError { path: path.into(), source })
}

impl KeyFiles {
    pub fn read(paths: &[PathBuf]) -> Result<Self, KeyFileError> {
        let mut files = Vec::new();
        for path in paths {
            let key = Some(read_token_key(path)?);
            files.push(KeyFile { path: path.clone(), key, last_read_failed: false });
        }
        Ok(Self(files))
    }

    /// Gives the gate the keys at once, and returns the task that keeps them up to date.
    pub fn install_and_watch(mut self, gate: Arc<Gate>) -> impl Future<Output = ()> {
        let mut keys = self.keys();
        gate.set_token_keys(keys.clone());
        async move {
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                self = blocking(move || {
                    self.0.iter_mut().for_each(KeyFile::refresh);
                    self
                })
                .await;
                if self.keys() != keys {
                    keys = self.keys();
                    gate.set_token_keys(keys.clone());
                    let count = keys.len();
                    console::note(format_args!("the token keys have changed: {count} in use"));
                }
            }
        }
    }

    fn keys(&self) -> Arc<[TokenKey]> {
        self.0.iter().filter_map(|file| file.key.clone()).collect()
    }
}

impl KeyFile {
    /// Reads the file again. Deleting it revokes its key. After any other error the key stays in
    /// use, because the file may only be half written.
    fn refresh(&mut self) {
        let result = read_token_key(&self.path);
        let has_failed_before = std::mem::replace(&mut self.last_read_failed, result.is_err());
        match result {
            Ok(key) => self.key = Some(key),
            Err(error) if error.source.kind() == ErrorKind::NotFound => self.key = None,
            Err(_) if has_failed_before => {}
            Err(error) => console::warn(format_args!("{error}. The last valid key stays in use")),
        }
    }
}
