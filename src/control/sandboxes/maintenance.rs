//! The sandbox manager's background work: it restores the saved sandboxes at start-up, probes their
//! namespaces again, and removes those that have expired or whose namespace is gone.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout, timeout_at};

use super::SandboxManager;
use super::entry::{Entry, State};
use super::store::{Record, Store, StoreError};
use crate::control::blocking;
use crate::control::runtime::release_memory;
use crate::telemetry::{SandboxResult, Time};

/// The namespaces' paths are polled, because the kernel does not report when one disappears.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const CONCURRENT_CHECKS: usize = 4;

impl SandboxManager {
    /// Restores the saved registrations. An address takes effect at once, and a namespace is
    /// attached by the next `check_all`.
    pub fn restore(&self) -> Result<(), StoreError> {
        let Some(store) = &self.store else { return Ok(()) };
        let saved = store.load()?;
        for Record { registration, cookie } in saved.records {
            if registration.has_expired(SystemTime::now()) {
                self.audit(&registration, SandboxResult::Expired, None);
                continue;
            }
            let entry = match Entry::open(registration.clone()) {
                Ok(entry) => entry,
                Err(error) => {
                    self.audit(&registration, SandboxResult::Gone, Some(&error.to_string()));
                    continue;
                }
            };
            // The path may now lead to another namespace, and after a reboot the address may
            // belong to another sandbox.
            let is_same_namespace = match &entry.namespace {
                Some(namespace) => cookie.is_some() && namespace.cookie == cookie,
                None => true,
            };
            if !saved.is_from_this_boot || !is_same_namespace || self.reserve(&entry).is_err() {
                self.audit(&registration, SandboxResult::Gone, None);
            }
        }
        Ok(())
    }

    /// Probes each attached namespace, and tries to attach each of the others.
    pub async fn check_all(&self) {
        let ids: Vec<_> = self.entries.lock().keys().cloned().collect();
        stream::iter(ids).for_each_concurrent(CONCURRENT_CHECKS, |id| self.check(id)).await;
    }

    /// Runs the background work until the drain. The first policy must be in force already.
    pub async fn maintain(self: Arc<Self>, check_interval: Duration) {
        let mut watcher = self.gate.watch();
        tokio::select! {
            biased;
            () = watcher.until_draining() => {}
            () = self.expire_entries() => {}
            () = self.check_repeatedly(check_interval) => {}
        }
    }

    /// Checks every sandbox after each policy change, and at least once in each `interval`.
    async fn check_repeatedly(&self, interval: Duration) {
        let mut watcher = self.gate.watch();
        let mut checked_policy = self.gate.policy();
        loop {
            let deadline = Instant::now() + interval;
            while Arc::ptr_eq(&checked_policy, &self.gate.policy()) {
                if timeout_at(deadline, watcher.changed()).await.is_err() {
                    break;
                }
            }
            checked_policy = self.gate.policy();
            self.check_all().await;
        }
    }

    async fn check(&self, id: Arc<str>) {
        let _lock = self.lock_id(&id).await;
        let Some(mut entry) = self.entry(&id) else { return };
        let result = match entry.state.clone() {
            State::Active(None) => return,
            State::Active(Some(attachment)) => {
                let Err(error) = self.attacher.probe_or_detach(&attachment).await else { return };
                Err(error)
            }
            State::Attaching => self.activate(&mut entry).await,
            State::CutOff(_) => {
                entry.sandbox = entry.sandbox.restarted();
                self.activate(&mut entry).await
            }
        };
        match result {
            Ok(()) => self.audit(&entry.registration, SandboxResult::Registered, None),
            Err(error) => {
                let error = error.to_string();
                if !entry.is_cut_off() {
                    self.audit(&entry.registration, SandboxResult::CutOff, Some(&error));
                }
                self.update(&Entry { state: State::CutOff(error), ..entry });
            }
        }
    }

    /// Removes sandboxes as they expire or their namespaces disappear, and retries failed saves.
    async fn expire_entries(self: &Arc<Self>) {
        // This drops the records that `restore` skipped from the file.
        let _ = self.save().await;
        let mut peak_count = 0;
        loop {
            let mut entries: Vec<_> = self.entries.lock().values().cloned().collect();
            if entries.len() * 2 < peak_count {
                peak_count = 0;
                release_memory().await;
            }
            peak_count = peak_count.max(entries.len());
            let needs_save = self.store.as_ref().is_some_and(Store::last_save_failed);
            if entries.is_empty() && !needs_save {
                self.entries_changed.notified().await;
                continue;
            }
            let pause = time_until_next_poll(&entries);
            let ended = blocking(move || {
                entries.retain(|entry| entry.removal_reason().is_some());
                entries
            });
            for entry in ended.await {
                // Each removal has its own task, because it may have to wait for the id's lock.
                tokio::spawn(self.clone().remove_if_ended(entry.registration.id));
            }
            if needs_save {
                let _ = self.save().await;
            }
            tokio::time::sleep(pause).await;
        }
    }

    async fn remove_if_ended(self: Arc<Self>, id: Arc<str>) {
        // The next poll starts another task, so the timeout keeps them from piling up.
        let Ok(_lock) = timeout(POLL_INTERVAL, self.lock_id(&id)).await else { return };
        if let Some(entry) = self.entry(&id)
            && let Some(reason) = entry.removal_reason()
        {
            // `expire_entries` retries a failed save.
            let _ = self.unregister(&entry, reason).await;
        }
    }
}

/// Returns the poll interval, or the time until the next expiry if that is shorter.
fn time_until_next_poll(entries: &[Entry]) -> Duration {
    let now = SystemTime::now();
    entries
        .iter()
        .filter_map(|entry| entry.registration.expires)
        .filter_map(|Time(expiry)| expiry.duration_since(now).ok())
        .fold(POLL_INTERVAL, Duration::min)
}
