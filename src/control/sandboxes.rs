//! The sandboxes that are registered through the admin API, each by its network namespace or by its
//! client address.
//!
//! This file registers, renews and removes them. `attachment` opens listeners inside a namespace,
//! `store` saves the registrations, and `maintenance` restores, probes and expires them.

mod attachment;
mod entry;
mod maintenance;
mod registration;
mod store;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use attachment::{AttachError, Attacher};
use entry::{Entry, SandboxStatus, State};
use parking_lot::Mutex;
use registration::Locator;
pub use registration::Registration;
use store::{Store, StoreError};
use tokio::sync::{Mutex as AsyncMutex, Notify, OwnedMutexGuard};

use super::blocking;
use super::listener_set::SharedState;
use super::selftest::SelfTester;
use super::state_dir::StateDir;
use crate::authz::Gate;
use crate::policy::UnknownProfile;
use crate::telemetry::{Event, SandboxResult, console};

pub struct SandboxManager {
    gate: Arc<Gate>,
    attacher: Attacher,
    /// This is `None` without `--state-dir`.
    store: Option<Store>,
    entries: Mutex<BTreeMap<Arc<str>, Entry>>,
    /// A lock for each id that is being changed. Changes to different ids run concurrently.
    id_locks: Mutex<HashMap<Arc<str>, Weak<AsyncMutex<()>>>>,
    /// This wakes the expiry task, which sleeps while there are no entries.
    entries_changed: Notify,
}

/// The result of a successful `put`.
pub struct Registered {
    pub sandbox: SandboxStatus,
    /// This is false if a sandbox with the same id was renewed or replaced.
    pub is_new: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    #[error("no sandbox has that id")]
    NotFound,
    /// The message comes from the policy, and suggests a profile that it does have.
    #[error("{0}")]
    UnknownProfile(UnknownProfile),
    #[error("{locator} belongs to sandbox {owner}: remove that sandbox first")]
    InUse { locator: Locator, owner: Arc<str> },
    #[error(transparent)]
    Attach(#[from] AttachError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl SandboxManager {
    pub fn new(shared: SharedState, tester: SelfTester, state_dir: Option<&StateDir>) -> Arc<Self> {
        Arc::new(Self {
            gate: shared.context.gate.clone(),
            attacher: Attacher::new(shared, tester),
            store: state_dir.map(Store::new),
            entries: Mutex::default(),
            id_locks: Mutex::default(),
            entries_changed: Notify::new(),
        })
    }

    pub fn list(&self) -> Vec<SandboxStatus> {
        let policy = self.gate.policy();
        self.entries.lock().values().map(|entry| entry.status(&policy)).collect()
    }

    pub fn get(&self, id: &str) -> Result<SandboxStatus, SandboxError> {
        let entry = self.entry(id).ok_or(SandboxError::NotFound)?;
        Ok(entry.status(&self.gate.policy()))
    }

    /// Registers a sandbox, or renews or replaces the one with the same id.
    pub async fn put(&self, registration: Registration) -> Result<Registered, SandboxError> {
        let _lock = self.lock_id(&registration.id).await;
        let is_new = self.entry(&registration.id).is_none();
        let entry = self.register(registration.clone()).await.inspect_err(|error| {
            self.audit(&registration, SandboxResult::Refused, Some(&error.to_string()));
        })?;
        Ok(Registered { sandbox: entry.status(&self.gate.policy()), is_new })
    }

    /// Removes a sandbox and closes its connections. That happens even if saving the change fails.
    pub async fn remove(&self, id: &Arc<str>) -> Result<(), SandboxError> {
        let _lock = self.lock_id(id).await;
        let entry = self.entry(id).ok_or(SandboxError::NotFound)?;
        Ok(self.unregister(&entry, SandboxResult::Removed).await?)
    }

    /// Updates the metrics after a policy change, and returns a warning for each profile that a
    /// sandbox uses and the policy no longer has.
    pub fn policy_changed(&self) -> Vec<String> {
        let entries = self.entries.lock();
        self.publish(&entries);
        let policy = self.gate.policy();
        let mut ids_by_profile = BTreeMap::<_, Vec<_>>::new();
        for entry in entries.values().filter(|entry| entry.lacks_profile(&policy)) {
            let Registration { id, profile, .. } = &entry.registration;
            ids_by_profile.entry(profile).or_default().push(id.clone());
        }
        ids_by_profile.iter().map(|(profile, ids)| missing_profile_warning(profile, ids)).collect()
    }

    async fn register(&self, registration: Registration) -> Result<Entry, SandboxError> {
        let profile = &registration.profile;
        self.gate.policy().require_profile(profile).map_err(SandboxError::UnknownProfile)?;
        let open = move || -> Result<Entry, AttachError> {
            let entry = Entry::open(registration)?;
            if let Some(namespace) = &entry.namespace {
                namespace.require_isolated()?;
            }
            Ok(entry)
        };
        let mut entry = blocking(open).await?;

        if let Some(old) = self.entry(&entry.registration.id)
            && old.is_renewed_by(&entry)
        {
            let renewed = Entry { sandbox: old.sandbox, state: old.state, ..entry };
            self.update(&renewed);
            self.save().await?;
            return Ok(renewed);
        }

        // The new entry takes the address before the old one gives it up. Otherwise the address
        // would count as an unregistered client in between.
        if let Some(old) = self.reserve(&entry)? {
            self.deactivate(&old).await;
            self.audit(&old.registration, SandboxResult::Removed, None);
        }
        if let Err(error) = self.activate_and_save(&mut entry).await {
            self.deactivate(&entry).await;
            // If this write fails too, the expiry task retries it.
            let _ = self.delete_and_save(&entry).await;
            return Err(error);
        }
        self.audit(&entry.registration, SandboxResult::Registered, None);
        Ok(entry)
    }

    /// Inserts the entry, unless another sandbox has its namespace or address. Returns the entry
    /// that had the same id.
    fn reserve(&self, entry: &Entry) -> Result<Option<Entry>, SandboxError> {
        let Registration { id, locator, .. } = &entry.registration;
        let mut entries = self.entries.lock();
        for (owner, other) in entries.iter() {
            if owner != id && other.has_same_locator(entry) {
                return Err(SandboxError::InUse { locator: locator.clone(), owner: owner.clone() });
            }
        }
        if let Locator::Client(address) = locator {
            self.gate.register(*address, entry.sandbox.clone());
        }
        Ok(entries.insert(id.clone(), entry.clone()))
    }

    async fn activate_and_save(&self, entry: &mut Entry) -> Result<(), SandboxError> {
        self.activate(entry).await?;
        Ok(self.save().await?)
    }

    /// Attaches the sandbox's namespace, if it has one, and marks the entry as active.
    async fn activate(&self, entry: &mut Entry) -> Result<(), AttachError> {
        let attachment = match &entry.namespace {
            Some(namespace) => {
                let profile = &entry.registration.profile;
                Some(self.attacher.attach(&entry.sandbox, profile, namespace).await?)
            }
            None => None,
        };
        entry.state = State::Active(attachment);
        self.update(entry);
        Ok(())
    }

    async fn unregister(&self, entry: &Entry, result: SandboxResult) -> Result<(), StoreError> {
        self.deactivate(entry).await;
        self.audit(&entry.registration, result, None);
        self.delete_and_save(entry).await
    }

    /// Closes the sandbox's connections, and releases its address or detaches its namespace.
    async fn deactivate(&self, entry: &Entry) {
        entry.sandbox.end();
        if let Locator::Client(address) = entry.registration.locator {
            self.gate.unregister(address, &entry.sandbox);
        }
        if let State::Active(Some(attachment)) = &entry.state {
            attachment.detach().await;
        }
    }

    fn entry(&self, id: &str) -> Option<Entry> {
        self.entries.lock().get(id).cloned()
    }

    fn update(&self, entry: &Entry) {
        let mut entries = self.entries.lock();
        entries.insert(entry.registration.id.clone(), entry.clone());
        self.publish(&entries);
    }

    async fn delete_and_save(&self, entry: &Entry) -> Result<(), StoreError> {
        {
            let mut entries = self.entries.lock();
            entries.remove(&entry.registration.id);
            self.publish(&entries);
        }
        self.save().await
    }

    /// Updates the metrics and wakes the expiry task, after a change to the entries or the policy.
    fn publish(&self, entries: &BTreeMap<Arc<str>, Entry>) {
        let policy = self.gate.policy();
        let cut_off = entries.values().filter(|entry| entry.is_cut_off()).count();
        let unknown_profile = entries.values().filter(|entry| entry.lacks_profile(&policy)).count();
        let active = entries.len() - cut_off - unknown_profile;
        self.gate.metrics.set_sandboxes(active, cut_off, unknown_profile);
        self.entries_changed.notify_one();
    }

    async fn save(&self) -> Result<(), StoreError> {
        let Some(store) = &self.store else { return Ok(()) };
        store.save(|| self.entries.lock().values().map(Entry::to_record).collect()).await
    }

    /// Waits until no other change to this id is in progress.
    async fn lock_id(&self, id: &Arc<str>) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.id_locks.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(id.clone(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    fn audit(&self, registration: &Registration, result: SandboxResult, error: Option<&str>) {
        if let (SandboxResult::CutOff, Some(error)) = (result, error) {
            console::warn(format_args!("sandbox {} is cut off: {error}", registration.id));
        }
        self.gate.audit.record(Event::Sandbox(registration.audit_event(result, error)));
    }
}

pub fn missing_profile_warning(profile: &str, sandboxes: &[Arc<str>]) -> String {
    const MAX_NAMED: usize = 5;
    let named = sandboxes[..sandboxes.len().min(MAX_NAMED)].join(", ");
    let rest = match sandboxes.len().saturating_sub(MAX_NAMED) {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    format!(
        "profile {profile} is not in the policy, so every request from {named}{rest} is denied. \
         Restore the profile, or give those sandboxes a different one"
    )
}
