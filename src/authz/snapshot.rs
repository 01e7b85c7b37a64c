//! The state that is in force, and the channel on which connections learn that it has changed.
//!
//! A snapshot is immutable. The gate publishes a new one for each change, and every open connection
//! holds a [`SnapshotWatcher`] so that it can be judged again.

use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::watch;

use super::sandbox::Sandbox;
use super::token::TokenKey;
use crate::policy::Policy;
use crate::telemetry::ProfileMetrics;

#[derive(Clone)]
pub(super) struct Snapshot {
    pub policy: Arc<Policy>,
    /// The metrics of each profile, in the policy's order.
    pub metrics: Vec<Arc<ProfileMetrics>>,
    /// The keys that verify tokens, or `None` if tokens are not in use.
    pub token_keys: Option<Arc<[TokenKey]>>,
    pub readiness: Readiness,
    pub drain_state: DrainState,
    frozen_time: Option<SystemTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// No policy has passed its self-test yet, so clients wait.
    Starting,
    Enforcing,
    /// A forbidden probe got through the policy in force, so clients are refused.
    Halted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DrainState {
    Running,
    /// The listeners are closed, and open connections may finish.
    Draining,
    /// Open connections are closed.
    Stopping,
}

/// Reports each new snapshot, and optionally the end of one sandbox.
pub struct SnapshotWatcher {
    receiver: watch::Receiver<Arc<Snapshot>>,
    sandbox: Option<Arc<Sandbox>>,
}

impl Snapshot {
    pub fn starting() -> Self {
        Self {
            policy: Arc::new(Policy::empty()),
            metrics: Vec::new(),
            token_keys: None,
            readiness: Readiness::Starting,
            drain_state: DrainState::Running,
            frozen_time: None,
        }
    }

    /// Returns a snapshot for one probe. It has no metrics, and its clock stands still at `now` so
    /// that no rule expires between the planning of the probe and its verdict.
    pub fn frozen(policy: Arc<Policy>, now: SystemTime) -> Self {
        Self {
            policy,
            metrics: Vec::new(),
            token_keys: None,
            readiness: Readiness::Enforcing,
            drain_state: DrainState::Running,
            frozen_time: Some(now),
        }
    }

    pub fn now(&self) -> SystemTime {
        self.frozen_time.unwrap_or_else(SystemTime::now)
    }
}

impl SnapshotWatcher {
    pub(super) fn new(
        sender: &watch::Sender<Arc<Snapshot>>,
        sandbox: Option<Arc<Sandbox>>,
    ) -> Self {
        Self { receiver: sender.subscribe(), sandbox }
    }

    pub async fn changed(&mut self) {
        let change = async {
            if self.receiver.changed().await.is_err() {
                std::future::pending().await
            }
        };
        match &self.sandbox {
            Some(sandbox) => drop(sandbox.ended.run_until_cancelled(change).await),
            None => change.await,
        }
    }

    /// Returns `Stopping` once the sandbox has ended, since its connections must then close too.
    pub fn drain_state(&self) -> DrainState {
        match &self.sandbox {
            Some(sandbox) if sandbox.has_ended() => DrainState::Stopping,
            _ => self.receiver.borrow().drain_state,
        }
    }

    pub async fn until_draining(&mut self) {
        while self.drain_state() == DrainState::Running {
            self.changed().await;
        }
    }

    /// Returns whether there is a snapshot that `latest` and `changed` have not reported.
    pub(super) fn has_changed(&self) -> bool {
        self.receiver.has_changed().unwrap_or(false)
    }

    pub(super) fn latest(&mut self) -> Arc<Snapshot> {
        self.receiver.borrow_and_update().clone()
    }

    pub(super) async fn until_started(&mut self) {
        let _ = self.receiver.wait_for(|snapshot| snapshot.readiness != Readiness::Starting).await;
    }
}
