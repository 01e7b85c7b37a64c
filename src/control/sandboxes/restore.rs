//! Restores the saved registrations when the proxy starts.

use std::time::SystemTime;

use super::SandboxManager;
use super::entry::{Entry, State};
use super::registration::Locator;
use super::state_file::{Record, Saved};
use crate::telemetry::SandboxResult;

impl SandboxManager {
    /// An address takes effect at once. A namespace is attached once a policy is in force.
    pub(super) fn restore(&self, saved: Saved) {
        for Record { registration, cookie } in saved.records {
            if registration.has_expired(SystemTime::now()) {
                self.audit(&registration, SandboxResult::Expired, None);
                continue;
            }
            let mut entry = match Entry::open(registration.clone()) {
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
            let mut table = self.table.lock();
            if !saved.is_from_this_boot || !is_same_namespace || table.claim(&entry).is_err() {
                self.audit(&registration, SandboxResult::Gone, None);
                continue;
            }
            if let Locator::Client(address) = registration.locator {
                self.gate.register(address, entry.sandbox.clone());
                self.audit(&registration, SandboxResult::Registered, None);
            } else {
                entry.state = State::Attaching;
                self.is_restoring.send_replace(true);
            }
            self.store.keep(entry.to_record());
            table.insert(entry);
        }
    }
}
