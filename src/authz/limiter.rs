//! The proxy's own connection limits, which stop one client from taking every file descriptor.
//!
//! The limits that a profile sets for each sandbox are in `quota`.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::quota::{ConnectionCounts, LimitExceeded};
use super::sandbox::Sandbox;
use crate::model::Limit;
use crate::policy::{Limits, Profile};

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

/// Counts one open connection until it is dropped.
pub struct ConnectionGuard {
    total: Arc<ConnectionCounts>,
    sandbox: Arc<Sandbox>,
    side: Side,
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

    pub fn acquire(
        &self,
        sandbox: &Arc<Sandbox>,
        side: Side,
    ) -> Result<ConnectionGuard, LimitExceeded> {
        // The connection is counted before the check, so that two cannot both take the last place.
        let own = side.count(&sandbox.usage.connections).fetch_add(1, Relaxed);
        let total = side.count(&self.total).fetch_add(1, Relaxed);
        let guard = ConnectionGuard { total: self.total.clone(), sandbox: sandbox.clone(), side };
        let limit = match self.capacity {
            Some(capacity) if own >= capacity.per_client => Limit::Client,
            Some(capacity) if total >= capacity.total => Limit::Proxy,
            _ => return Ok(guard),
        };
        Err(LimitExceeded { limit, retry_after: None })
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

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        self.side.count(&self.sandbox.usage.connections).fetch_sub(1, Relaxed);
        self.side.count(&self.total).fetch_sub(1, Relaxed);
    }
}
