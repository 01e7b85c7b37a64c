//! Follows the files of the keys that sign tokens, so that one can be rotated with no restart.

use std::io::ErrorKind;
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
    key: Option<TokenKey>,
    is_broken: bool,
}

pub fn read_token_key(path: &Path) -> Result<TokenKey, String> {
    read(path).map_err(|(_, why)| why)
}

impl KeyFiles {
    pub fn read(paths: &[PathBuf]) -> Result<Self, String> {
        let file = |path: &PathBuf| {
            Ok(KeyFile { key: Some(read_token_key(path)?), path: path.clone(), is_broken: false })
        };
        paths.iter().map(file).collect::<Result<_, _>>().map(Self)
    }

    /// Gives the gate the keys now, and returns the work of following them.
    pub fn hand_to(mut self, gate: Arc<Gate>) -> impl Future<Output = ()> {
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
                    console::note(format_args!(
                        "the token keys have changed: {} in use",
                        keys.len()
                    ));
                }
            }
        }
    }

    fn keys(&self) -> Arc<[TokenKey]> {
        self.0.iter().filter_map(|file| file.key.clone()).collect()
    }
}

impl KeyFile {
    /// Deleting a file retires its key. Any other fault may be a write that is under way.
    fn refresh(&mut self) {
        let read = read(&self.path);
        let was_broken = std::mem::replace(&mut self.is_broken, read.is_err());
        match read {
            Ok(key) => self.key = Some(key),
            Err((ErrorKind::NotFound, _)) => self.key = None,
            Err(_) if was_broken => {}
            Err((_, why)) => console::warn(format_args!("the last good key stays: {why}")),
        }
    }
}

fn read(path: &Path) -> Result<TokenKey, (ErrorKind, String)> {
    let key = read_secret(path).and_then(|key| TokenKey::new(&key).map_err(std::io::Error::other));
    key.map_err(|error| {
        (error.kind(), format!("cannot use the key in {}: {error}", path.display()))
    })
}
