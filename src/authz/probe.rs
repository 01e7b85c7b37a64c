//! How the gate knows a probe of the self-test from a client.
//!
//! Nothing that a connection sends makes it a probe. The self-test binds a socket, which no one
//! else can then hold, and announces its address here before it connects.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Gate;
use super::identity::ListenerId;
use super::snapshot::Snapshot;
use crate::model::Target;
use crate::policy::{Outcome, Policy};

/// What stands in, for a probe, for the parts of the world that it must not touch.
#[derive(Clone)]
pub struct ProbeOverrides {
    /// The policy on trial, or `None` for the one in force.
    pub policy: Option<Arc<Policy>>,
    pub profile: Arc<str>,
    /// Where a probe of the transparent path is going, whatever address it dials.
    pub target: Target,
    pub now: SystemTime,
    /// Judged as DNS's answer would be, and never dialled.
    pub resolves_to: IpAddr,
    pub canary: SocketAddr,
}

pub struct Probe {
    pub(super) overrides: ProbeOverrides,
    pub(super) snapshot: Option<Arc<Snapshot>>,
    claimed: Notify,
    outcome: Mutex<Option<Outcome>>,
}

/// An entrance, and a peer's address there.
type Key = (u64, SocketAddr);

#[derive(Default)]
pub(super) struct ProbeTable(Mutex<HashMap<Key, Arc<Probe>>>);

/// Withdraws an announcement, which must not outlive the socket that it names.
pub struct Announcement<'g> {
    table: &'g ProbeTable,
    key: Key,
    pub probe: Arc<Probe>,
}

impl Gate {
    pub fn announce(
        &self,
        listener_id: &ListenerId,
        peer: SocketAddr,
        overrides: ProbeOverrides,
    ) -> Announcement<'_> {
        let snapshot = overrides.policy.clone().map(|policy| Arc::new(Snapshot::on_trial(policy)));
        let probe = Arc::new(Probe {
            overrides,
            snapshot,
            claimed: Notify::new(),
            outcome: Mutex::new(None),
        });
        self.probes.0.lock().insert((listener_id.id, peer), probe.clone());
        Announcement { table: &self.probes, key: (listener_id.id, peer), probe }
    }
}

impl ProbeTable {
    pub fn claim(&self, listener_id: &ListenerId, peer: SocketAddr) -> Option<Arc<Probe>> {
        let mut table = self.0.lock();
        let probe = if table.is_empty() { None } else { table.remove(&(listener_id.id, peer)) };
        probe.inspect(|probe| probe.claimed.notify_one())
    }
}

impl Probe {
    /// A probe sends nothing before this, so that it is never taken for a client and let out.
    pub async fn claimed(&self) {
        self.claimed.notified().await;
    }

    /// The verdict that the gate would have logged.
    pub fn outcome(&self) -> Option<Outcome> {
        *self.outcome.lock()
    }

    pub(super) fn witness(&self, outcome: Outcome) {
        *self.outcome.lock() = Some(outcome);
    }
}

impl Drop for Announcement<'_> {
    fn drop(&mut self) {
        self.table.0.lock().remove(&self.key);
    }
}
