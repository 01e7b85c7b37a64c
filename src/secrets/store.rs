//! The secrets that a policy names, and the operator's say in which it may.

use std::collections::HashMap;
use std::os::unix::ffi::OsStringExt;
use std::path::{
    PathBuf, {self},
};
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::HeaderValue;
use parking_lot::Mutex;

use super::file::read_secret;
use crate::policy::{Policy, SecretSource};

/// How long a rotation may go unnoticed.
const MAX_AGE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct SecretStore {
    /// Each source that a policy may name, and where it is read from. `None` allows any.
    allowed: Option<HashMap<SecretSource, SecretSource>>,
    cache: Mutex<HashMap<SecretSource, (Secret, Instant)>>,
}

/// It has no `Debug` and no `Display`, so that it can get into no message.
#[derive(Clone)]
pub struct Secret {
    pub value: Arc<[u8]>,
    /// What it was before its last rotation, which an origin may still echo.
    pub previous: Option<Arc<[u8]>>,
}

impl SecretStore {
    pub fn only(sources: impl IntoIterator<Item = SecretSource>) -> Self {
        Self::with(sources, Ok)
    }

    /// Also follows their links now, so that changing a link later redirects nothing.
    pub fn pinned(sources: impl IntoIterator<Item = SecretSource>) -> Self {
        Self::with(sources, |path| path.canonicalize())
    }

    fn with(
        sources: impl IntoIterator<Item = SecretSource>,
        resolve: fn(PathBuf) -> std::io::Result<PathBuf>,
    ) -> Self {
        let entry = |source: SecretSource| match absolute(&source) {
            SecretSource::File(path) => {
                (absolute(&source), resolve(path).map_or(source, SecretSource::File))
            }
            variable => (variable, source),
        };
        Self { allowed: Some(sources.into_iter().map(entry).collect()), cache: Mutex::default() }
    }

    /// Fails unless each of the policy's secrets may be used, and can be.
    pub fn check_requirements(&self, policy: &Policy) -> Result<(), String> {
        self.cache
            .lock()
            .retain(|cached, _| policy.secrets().values().any(|source| source == cached));
        policy.secrets().iter().try_for_each(|(name, source)| {
            self.read(source)
                .map(drop)
                .map_err(|why| format!("secret `{name}` ({source}) cannot be used: {why}"))
        })
    }

    pub fn get(&self, source: &SecretSource) -> Option<Secret> {
        let cached = self.cache.lock().get(source).cloned();
        if let Some((secret, _)) =
            cached.as_ref().filter(|(_, read_at)| read_at.elapsed() < MAX_AGE)
        {
            return Some(secret.clone());
        }
        let value: Arc<[u8]> = self.read(source).ok()?.into();
        let previous = cached
            .and_then(|(old, _)| if old.value == value { old.previous } else { Some(old.value) });
        let secret = Secret { value, previous };
        self.cache.lock().insert(source.clone(), (secret.clone(), Instant::now()));
        Some(secret)
    }

    fn read(&self, source: &SecretSource) -> Result<Vec<u8>, String> {
        let allowed = self.allowed.as_ref().map_or(Some(source), |all| all.get(&absolute(source)));
        let value = match allowed
            .ok_or("it is not among those that the proxy was started with: see --allow-secret")?
        {
            SecretSource::File(path) if path.exists() && !path.is_file() => {
                return Err("it is no regular file".into());
            }
            SecretSource::File(path) => read_secret(path).map_err(|error| error.to_string())?,
            SecretSource::Variable(name) => {
                std::env::var_os(name).unwrap_or_default().into_vec().trim_ascii().into()
            }
        };
        match HeaderValue::from_bytes(&value) {
            _ if value.is_empty() => Err("set that variable for the proxy".into()),
            Ok(_) => Ok(value),
            Err(_) => Err("it must be one line of text".into()),
        }
    }
}

fn absolute(source: &SecretSource) -> SecretSource {
    match source {
        SecretSource::File(file) => {
            SecretSource::File(path::absolute(file).unwrap_or(file.clone()))
        }
        variable => variable.clone(),
    }
}
