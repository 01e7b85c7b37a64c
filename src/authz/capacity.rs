//! The proxy's own limits on connections, so that no client can take every descriptor.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::Gate;
use super::identity::Caller;
use super::quota::LimitExceeded;
use super::sandbox::Sandbox;
use crate::model::Limit;

/// Each holds for connections from clients, and again for those to origins.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub in_all: usize,
    pub per_client: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Side {
    Client,
    Origin,
}

/// The open connections on each side.
#[derive(Default)]
pub(super) struct Tally([AtomicUsize; 2]);

/// Room for one descriptor, for as long as this is held.
pub struct ConnectionGuard {
    gate: Arc<Gate>,
    sandbox: Arc<Sandbox>,
    side: Side,
}

impl Gate {
    /// A probe always finds room, or a full proxy would fail its self-test.
    pub(super) fn berth(
        self: &Arc<Self>,
        caller: &Caller,
        side: Side,
    ) -> Result<ConnectionGuard, LimitExceeded> {
        let counts = [&caller.sandbox.usage.open, &self.open]
            .map(|tally| tally.0[side as usize].fetch_add(1, Relaxed));
        let berth = ConnectionGuard { gate: self.clone(), sandbox: caller.sandbox.clone(), side };
        let limit = match counts {
            _ if caller.is_probe() => return Ok(berth),
            [own, _] if own >= self.options.capacity.per_client => Limit::Client,
            [_, all] if all >= self.options.capacity.in_all => Limit::Proxy,
            _ => return Ok(berth),
        };
        Err(LimitExceeded { limit, retry_after: None })
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        for tally in [&self.sandbox.usage.open, &self.gate.open] {
            tally.0[self.side as usize].fetch_sub(1, Relaxed);
        }
    }
}
