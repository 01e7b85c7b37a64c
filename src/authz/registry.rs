//! The sandboxes that are known by an address or by a token.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Gate;
use super::sandbox::Sandbox;

/// Of the sandboxes that nobody has registered, and that have no connection open.
const MAX_GUESTS: usize = 16_384;
const FIRST_SWEEP_AT: usize = 256;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct SandboxRegistry(Mutex<Table>);

#[derive(Default)]
struct Table {
    registered: HashMap<IpAddr, Arc<Sandbox>>,
    /// With when each was last seen.
    guests: HashMap<Unregistered, (Arc<Sandbox>, Instant)>,
    sweep_at: usize,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Unregistered {
    Address(IpAddr),
    Bearer { id: Arc<str>, profile: Arc<str> },
}

impl Gate {
    /// Gives an address to a sandbox. Whoever had it before is ended, and leaves nothing behind.
    pub fn register(&self, address: IpAddr, sandbox: Arc<Sandbox>) {
        let mut table = self.registry.0.lock();
        let guest = table.guests.remove(&Unregistered::Address(address)).map(|(guest, _)| guest);
        table.registered.insert(address, sandbox).iter().chain(&guest).for_each(|old| old.end());
    }

    /// Makes a sandbox's address an ordinary client again, unless another has taken it.
    pub fn unregister(&self, address: IpAddr, sandbox: &Arc<Sandbox>) {
        let registered = &mut self.registry.0.lock().registered;
        if registered.get(&address).is_some_and(|holder| Arc::ptr_eq(holder, sandbox)) {
            registered.remove(&address);
        }
    }
}

impl SandboxRegistry {
    pub fn at(&self, address: IpAddr, now: Instant) -> Arc<Sandbox> {
        let mut table = self.0.lock();
        let registered = table.registered.get(&address).cloned();
        registered.unwrap_or_else(|| table.guest(Unregistered::Address(address), now))
    }

    pub fn bearing(&self, id: Arc<str>, profile: Arc<str>, now: Instant) -> Arc<Sandbox> {
        self.0.lock().guest(Unregistered::Bearer { id, profile }, now)
    }
}

impl Table {
    fn guest(&mut self, guest: Unregistered, now: Instant) -> Arc<Sandbox> {
        if let Some((sandbox, last_seen)) = self.guests.get_mut(&guest) {
            *last_seen = now;
            return sandbox.clone();
        }
        if self.guests.len() >= self.sweep_at.max(FIRST_SWEEP_AT) {
            self.sweep(now);
        }
        let sandbox = match guest.clone() {
            Unregistered::Address(address) => Sandbox::new(address.to_string().into(), None),
            Unregistered::Bearer { id, profile } => Sandbox::new(id, Some(profile)),
        };
        self.guests.insert(guest, (sandbox.clone(), now));
        sandbox
    }

    /// Forgets those that have left. If too many remain, those that owe nothing go first.
    fn sweep(&mut self, now: Instant) {
        let mut idle: Vec<_> = (self.guests.iter())
            .filter(|(_, (sandbox, _))| Arc::strong_count(sandbox) == 1)
            .map(|(guest, (sandbox, seen))| ((sandbox.usage.is_owing(now), *seen), guest.clone()))
            .collect();
        idle.sort_unstable_by_key(|(claim, _)| std::cmp::Reverse(*claim));
        for (rank, ((is_owing, seen), guest)) in idle.into_iter().enumerate() {
            if rank >= MAX_GUESTS / 2 || (!is_owing && now - seen > FORGOTTEN_AFTER) {
                self.guests.remove(&guest);
            }
        }
        self.sweep_at = self.guests.len() + self.guests.len().min(MAX_GUESTS / 2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Quota;

    #[test]
    fn a_flood_of_addresses_is_bounded_and_evicts_nobody_who_is_connected_or_owing() {
        let (registry, now) = (SandboxRegistry::default(), Instant::now());
        let at = |number: u32| registry.at(std::net::Ipv4Addr::from(number).into(), now);
        let connected = at(0);
        let quota = Quota { amount: 10, period: Duration::from_secs(60) };
        at(1).usage.upload.lock().book(quota, 10, now);
        for number in 2..4 * MAX_GUESTS as u32 {
            at(number);
            assert!(registry.0.lock().guests.len() <= MAX_GUESTS + 1);
        }
        assert!(Arc::ptr_eq(&connected, &at(0)));
        assert_eq!(at(1).usage.upload.lock().room(quota, now), 0);
    }
}
