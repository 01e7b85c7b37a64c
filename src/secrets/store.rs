//! Reads the secrets that a policy injects into requests.
//!
//! The policy names a file or an environment variable for each secret. The operator can restrict
//! which ones it may name, so that an author of the policy cannot have the proxy send out any file
//! that it can read.

use std::collections::HashMap;
use std::os::unix::ffi::OsStringExt;
use std::path::{self, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, io};

use http::HeaderValue;
use parking_lot::Mutex;

use super::file::read_secret;
use crate::policy::{Policy, SecretSource};

/// The time for which a secret is cached, and so the longest that a rotation goes unnoticed.
const CACHE_TTL: Duration = Duration::from_millis(200);

/// The default store allows every source.
#[derive(Default)]
pub struct SecretStore {
    /// A map from each source that a policy may name to the source that is read for it. `None`
    /// allows every source.
    allowed: Option<HashMap<SecretSource, SecretSource>>,
    cache: Mutex<HashMap<SecretSource, CachedSecret>>,
}

/// This type implements neither `Debug` nor `Display`, so that it cannot end up in a message.
#[derive(Clone)]
pub struct Secret {
    pub value: Arc<[u8]>,
    /// The value before the last rotation. An origin may still echo it, so it is masked too.
    pub previous: Option<Arc<[u8]>>,
}

#[derive(Clone)]
struct CachedSecret {
    secret: Secret,
    read_at: Instant,
}

#[derive(Debug, thiserror::Error)]
#[error("secret `{name}`: {cause}")]
pub struct UnusableSecret {
    name: String,
    cause: SecretError,
}

#[derive(Debug, thiserror::Error)]
enum SecretError {
    #[error("{0} is not among the secrets that the proxy was started with. See --allow-secret")]
    NotAllowed(SecretSource),
    #[error("the environment variable {0} is unset or empty")]
    UnsetVariable(String),
    #[error("{0} is not a regular file")]
    NotRegularFile(SecretSource),
    #[error("cannot read {0}: {1}")]
    Unreadable(SecretSource, io::Error),
    #[error("the value of {0} cannot be sent in a header. It must be one line of text")]
    InvalidHeaderValue(SecretSource),
}

impl SecretStore {
    /// Creates a store that allows only these sources.
    pub fn only(sources: impl IntoIterator<Item = SecretSource>) -> Self {
        Self::restricted(sources, Ok)
    }

    /// Creates a store that allows only these sources, and resolves their symbolic links now, so
    /// that a sandbox cannot point a link at another file later.
    pub fn pinned(sources: impl IntoIterator<Item = SecretSource>) -> Self {
        Self::restricted(sources, |path| path.canonicalize())
    }

    fn restricted(
        sources: impl IntoIterator<Item = SecretSource>,
        resolve: fn(PathBuf) -> io::Result<PathBuf>,
    ) -> Self {
        let mut allowed = HashMap::new();
        for source in sources {
            let key = absolute(&source);
            let resolved = match &key {
                SecretSource::File(path) => {
                    resolve(path.clone()).map_or(source, SecretSource::File)
                }
                SecretSource::Variable(_) => source,
            };
            allowed.insert(key, resolved);
        }
        Self { allowed: Some(allowed), cache: Mutex::default() }
    }

    /// Checks that each of the policy's secrets is allowed and readable, and drops all others from
    /// the cache.
    pub fn check_requirements(&self, policy: &Policy) -> Result<(), UnusableSecret> {
        let secrets = policy.secrets();
        self.cache.lock().retain(|cached, _| secrets.values().any(|source| source == cached));
        for (name, source) in secrets {
            self.read(source).map_err(|cause| UnusableSecret { name: name.clone(), cause })?;
        }
        Ok(())
    }

    /// Returns the current value of a secret, or `None` if it is not allowed or cannot be read.
    pub fn get(&self, source: &SecretSource) -> Option<Secret> {
        let cached = self.cache.lock().get(source).cloned();
        let old = match cached {
            Some(cached) if cached.read_at.elapsed() < CACHE_TTL => return Some(cached.secret),
            Some(cached) => Some(cached.secret),
            None => None,
        };
        let value: Arc<[u8]> = self.read(source).ok()?.into();
        let previous = match old {
            Some(old) if old.value == value => old.previous,
            Some(old) => Some(old.value),
            None => None,
        };
        let secret = Secret { value, previous };
        let cached = CachedSecret { secret: secret.clone(), read_at: Instant::now() };
        self.cache.lock().insert(source.clone(), cached);
        Some(secret)
    }

    fn read(&self, source: &SecretSource) -> Result<Vec<u8>, SecretError> {
        let resolved = match &self.allowed {
            Some(allowed) => allowed
                .get(&absolute(source))
                .ok_or_else(|| SecretError::NotAllowed(source.clone()))?,
            None => source,
        };
        let value = match resolved {
            // Opening a pipe or a device could block.
            SecretSource::File(path) if path.exists() && !path.is_file() => {
                return Err(SecretError::NotRegularFile(source.clone()));
            }
            SecretSource::File(path) => {
                read_secret(path).map_err(|error| SecretError::Unreadable(source.clone(), error))?
            }
            SecretSource::Variable(name) => {
                match env::var_os(name).unwrap_or_default().into_vec().trim_ascii() {
                    [] => return Err(SecretError::UnsetVariable(name.clone())),
                    value => value.into(),
                }
            }
        };
        if HeaderValue::from_bytes(&value).is_err() {
            return Err(SecretError::InvalidHeaderValue(source.clone()));
        }
        Ok(value)
    }
}

/// Makes a file's path absolute, so that a relative and an absolute spelling of it compare equal.
fn absolute(source: &SecretSource) -> SecretSource {
    match source {
        SecretSource::File(file) => {
            SecretSource::File(path::absolute(file).unwrap_or(file.clone()))
        }
        SecretSource::Variable(_) => source.clone(),
    }
}
