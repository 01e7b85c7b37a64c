//! A lock for each sandbox id that is being changed. Changes to different ids run concurrently.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

#[derive(Default)]
pub struct IdLocks(Mutex<HashMap<Arc<str>, Arc<AsyncMutex<()>>>>);

pub struct IdGuard<'a> {
    locks: &'a IdLocks,
    id: Arc<str>,
    guard: Option<OwnedMutexGuard<()>>,
}

impl IdLocks {
    /// Waits until no other change to this id is in progress.
    pub async fn lock(&self, id: &Arc<str>) -> IdGuard<'_> {
        let lock = self.0.lock().entry(id.clone()).or_default().clone();
        IdGuard { locks: self, id: id.clone(), guard: Some(lock.lock_owned().await) }
    }
}

impl Drop for IdGuard<'_> {
    fn drop(&mut self) {
        let mut locks = self.locks.0.lock();
        self.guard = None;
        if locks.get(&self.id).is_some_and(|lock| Arc::strong_count(lock) == 1) {
            locks.remove(&self.id);
        }
    }
}
