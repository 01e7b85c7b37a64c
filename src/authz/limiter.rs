//! The proxy's own connection limits, which stop one sandbox from taking every file descriptor.
//!
//! Every socket counts against a sandbox from the moment that it is accepted, even if it never sends a
//! byte. The last part of the capacity is reserved for sandboxes that hold few connections. The limits
//! that a profile sets on tunnels and requests are in `quota`.

pub(super) mod owner;
mod socket;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::quota::{ConnectionCounts, LimitExceeded};
use super::sandbox::Sandbox;
use super::socket_budget::{Entry, Slot, SocketOwner};
use crate::model::Limit;
use crate::policy::{Limits, Profile};

/// With `connections: N`, a sandbox may keep twice N sockets and this many more, because clients
/// connect ahead of their requests and keep idle connections alive.
const SPARE_SOCKETS: usize = 16;

/// Maximum client connections. The same limits apply separately to origin connections.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub total: usize,
    pub per_client: usize,
}

pub(super) struct Limiter {
    /// `None` means that no limit applies, not even a profile's.
    capacity: Option<Capacity>,
    total: Arc<ConnectionCounts>,
}

#[derive(Clone, Copy)]
pub(super) enum Side {
    Client,
    Origin,
}

/// Counts one open connection until it is dropped. `socket` adds the methods that charge its memory.
pub struct ConnectionGuard(Arc<Mutex<Connection>>);

/// Refers to a connection without keeping it counted.
#[derive(Default)]
pub(super) struct WeakGuard(Weak<Mutex<Connection>>);

struct Connection {
    total: Arc<ConnectionCounts>,
    sandbox: Arc<Sandbox>,
    side: Side,
    /// The socket's place in the sandbox's `SocketBudget`.
    slot: Option<Slot>,
}

impl Limiter {
    pub fn new(capacity: Capacity) -> Self {
        Self { capacity: Some(capacity), total: Arc::default() }
    }

    pub fn unlimited() -> Self {
        Self { capacity: None, total: Arc::default() }
    }

    pub fn profile_limits(&self, profile: &Profile) -> Limits {
        if self.capacity.is_some() { profile.limits } else { Limits::default() }
    }

    /// `profile_limit` returns the profile's `connections`. It is called only if that could matter.
    pub fn acquire(
        &self,
        sandbox: &Arc<Sandbox>,
        side: Side,
        profile_limit: impl FnOnce() -> Option<u64>,
    ) -> Result<ConnectionGuard, LimitExceeded> {
        // The connection is counted before the check, so that two cannot both take the last place.
        let own = side.count(&sandbox.usage.connections).fetch_add(1, Relaxed);
        let total = side.count(&self.total).fetch_add(1, Relaxed);
        let connection =
            Connection { total: self.total.clone(), sandbox: sandbox.clone(), side, slot: None };
        self.check(own, total, profile_limit).map(|()| ConnectionGuard(Arc::new(connection.into())))
    }

    /// Counts an open connection against another sandbox, if that sandbox has room for it.
    pub fn transfer(
        &self,
        guard: &ConnectionGuard,
        sandbox: &Arc<Sandbox>,
        profile_limit: impl FnOnce() -> Option<u64>,
    ) -> Result<(), LimitExceeded> {
        let mut connection = guard.0.lock();
        if Arc::ptr_eq(&connection.sandbox, sandbox) {
            return Ok(());
        }
        let side = connection.side;
        let count = side.count(&sandbox.usage.connections);
        let others = side.count(&self.total).load(Relaxed).saturating_sub(1);
        let result = self.check(count.fetch_add(1, Relaxed), others, profile_limit);
        let released = match result {
            Ok(()) => connection.move_to(sandbox.clone()),
            Err(_) => sandbox.clone(),
        };
        side.count(&released.usage.connections).fetch_sub(1, Relaxed);
        result
    }

    /// Returns whether the sandbox and the proxy have so few connections to origins that keeping idle
    /// ones is unlikely to cause a refusal.
    pub fn has_room_for_spares(&self, sandbox: &Sandbox) -> bool {
        let open = |counts| Side::Origin.count(counts).load(Relaxed);
        self.capacity.is_none_or(|capacity| {
            open(&sandbox.usage.connections) <= capacity.per_client / 4
                && open(&self.total) <= capacity.total / 2
        })
    }

    /// Decides whether a sandbox that holds `own` of the `total` open connections may have one more.
    fn check(
        &self,
        own: usize,
        total: usize,
        profile_limit: impl FnOnce() -> Option<u64>,
    ) -> Result<(), LimitExceeded> {
        let Some(capacity) = self.capacity else { return Ok(()) };
        let exceeds_profile =
            |connections: u64| (own - SPARE_SOCKETS) as u64 >= connections.saturating_mul(2);
        let limit = if own >= SPARE_SOCKETS && profile_limit().is_some_and(exceeds_profile) {
            Limit::Connections
        } else if own >= capacity.per_client {
            Limit::Client
        } else if !capacity.has_room(own, total) {
            Limit::Proxy
        } else {
            return Ok(());
        };
        Err(LimitExceeded { limit, retry_after: None })
    }
}

impl Capacity {
    fn has_room(self, own: usize, total: usize) -> bool {
        // One client can always reach `per_client` by itself, so the reserve is what that leaves.
        let reserve = (self.total / 4).min(self.total.saturating_sub(self.per_client));
        let free = self.total.saturating_sub(total);
        // Each sandbox gets a small share of what is left, so many floods are needed to use it up.
        free > reserve || (free > 0 && own < 4 + free / 16)
    }
}

impl Side {
    fn count(self, counts: &ConnectionCounts) -> &AtomicUsize {
        match self {
            Self::Client => &counts.from_clients,
            Self::Origin => &counts.to_origins,
        }
    }
}

impl ConnectionGuard {
    pub(super) fn downgrade(&self) -> WeakGuard {
        WeakGuard(Arc::downgrade(&self.0))
    }

    pub(super) fn set_owner(&self, owner: Arc<dyn SocketOwner>) {
        self.update(|entry| entry.owner = owner);
    }

    fn track(&self, entry: Entry) {
        let mut connection = self.0.lock();
        connection.untrack();
        connection.track(entry);
    }

    /// Returns `None` if the socket is not being charged.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        let connection = self.0.lock();
        connection.sandbox.usage.socket_budget.update(connection.slot?, change)
    }

    fn untrack(&self) -> Option<Entry> {
        self.0.lock().untrack()
    }
}

impl WeakGuard {
    pub fn upgrade(&self) -> Option<ConnectionGuard> {
        self.0.upgrade().map(ConnectionGuard)
    }
}

impl Connection {
    fn track(&mut self, entry: Entry) {
        self.slot = Some(self.sandbox.usage.socket_budget.insert(entry));
    }

    fn untrack(&mut self) -> Option<Entry> {
        self.sandbox.usage.socket_budget.remove(self.slot.take()?)
    }

    /// Charges the socket to another sandbox, and returns the previous one.
    fn move_to(&mut self, sandbox: Arc<Sandbox>) -> Arc<Sandbox> {
        let entry = self.untrack();
        let previous = std::mem::replace(&mut self.sandbox, sandbox);
        if let Some(entry) = entry {
            self.track(entry);
        }
        previous
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.untrack();
        self.side.count(&self.sandbox.usage.connections).fetch_sub(1, Relaxed);
        self.side.count(&self.total).fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flood(limiter: &Limiter, connections: Option<u64>) -> Vec<ConnectionGuard> {
        let sandbox = Sandbox::new("job".into(), None);
        std::iter::from_fn(|| limiter.acquire(&sandbox, Side::Client, || connections).ok())
            .collect()
    }

    #[test]
    fn a_newcomer_finds_room_after_fifty_floods() {
        let limiter = Limiter::new(Capacity { total: 8800, per_client: 4400 });
        let floods: Vec<_> = (0..50).map(|_| flood(&limiter, None)).collect();
        assert_eq!([floods[0].len(), floods[1].len()], [4400, 2200]);
        assert!(flood(&limiter, None).len() >= 4);
    }

    #[test]
    fn one_client_reaches_the_limit_that_it_was_given() {
        for per_client in [1, 50, 90, 100] {
            assert_eq!(
                flood(&Limiter::new(Capacity { total: 100, per_client }), None).len(),
                per_client
            );
        }
    }

    #[test]
    fn a_profile_limit_bounds_the_sockets() {
        let limiter = Limiter::new(Capacity { total: 1000, per_client: 500 });
        assert_eq!(flood(&limiter, Some(5)).len(), 2 * 5 + SPARE_SOCKETS);
    }
}
