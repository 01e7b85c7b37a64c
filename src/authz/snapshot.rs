//! What is in force, and how connections learn that it has changed.

use std::sync::Arc;

use tokio::sync::watch;

use super::Gate;
use super::sandbox::Sandbox;
use super::token::TokenKey;
use crate::policy::Policy;
use crate::telemetry::ProfileMetrics;

#[derive(Clone)]
pub(super) struct Snapshot {
    pub policy: Arc<Policy>,
    /// In the order of the policy's profiles.
    pub metrics: Vec<Arc<ProfileMetrics>>,
    /// None if signed credentials are off.
    pub token_keys: Option<Arc<[TokenKey]>>,
    pub readiness: Readiness,
    pub drain_state: DrainState,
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
    /// Open connections may finish.
    Draining,
    /// Open connections are cut.
    Stopping,
}

/// Tells of each change to what is in force, and of the end of one sandbox.
pub struct SnapshotWatcher {
    pub(super) snapshot: watch::Receiver<Arc<Snapshot>>,
    sandbox: Option<Arc<Sandbox>>,
}

impl Snapshot {
    pub fn starting() -> Self {
        Self { readiness: Readiness::Starting, ..Self::on_trial(Arc::new(Policy::empty())) }
    }

    /// A policy that only probes are judged by.
    pub fn on_trial(policy: Arc<Policy>) -> Self {
        let (metrics, token_keys) = Default::default();
        Self {
            policy,
            metrics,
            token_keys,
            readiness: Readiness::Enforcing,
            drain_state: DrainState::Running,
        }
    }
}

impl Gate {
    /// Puts a policy in force. Every open connection is judged again by it.
    pub fn install(&self, policy: Arc<Policy>) {
        let metrics = self.metrics.adopt(&self.policy(), &policy);
        self.change(|snapshot| {
            (snapshot.policy, snapshot.metrics) = (policy, metrics);
            if snapshot.readiness == Readiness::Starting {
                snapshot.readiness = Readiness::Enforcing;
            }
        });
    }

    /// Connections whose token was signed by a key that has gone are cut.
    pub fn set_token_keys(&self, keys: Arc<[TokenKey]>) {
        self.change(|snapshot| snapshot.token_keys = Some(keys));
    }

    pub(super) fn token_keys(&self) -> Option<Arc<[TokenKey]>> {
        self.snapshot.borrow().token_keys.clone()
    }

    pub fn set_halted(&self, is_halted: bool) {
        let readiness = if is_halted { Readiness::Halted } else { Readiness::Enforcing };
        if ![readiness, Readiness::Starting].contains(&self.readiness()) {
            self.change(|snapshot| snapshot.readiness = readiness);
        }
    }

    pub fn set_drain_state(&self, drain_state: DrainState) {
        self.change(|snapshot| snapshot.drain_state = drain_state);
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.snapshot.borrow().policy.clone()
    }

    pub fn readiness(&self) -> Readiness {
        self.snapshot.borrow().readiness
    }

    pub fn watch(&self) -> SnapshotWatcher {
        self.watch_sandbox(None)
    }

    pub fn watch_sandbox(&self, sandbox: Option<&Arc<Sandbox>>) -> SnapshotWatcher {
        SnapshotWatcher { snapshot: self.snapshot.subscribe(), sandbox: sandbox.cloned() }
    }

    fn change(&self, edit: impl FnOnce(&mut Snapshot)) {
        self.snapshot.send_modify(|snapshot| edit(Arc::make_mut(snapshot)));
    }
}

impl SnapshotWatcher {
    pub async fn changed(&mut self) {
        let change = async {
            if self.snapshot.changed().await.is_err() {
                std::future::pending().await
            }
        };
        match &self.sandbox {
            Some(sandbox) => drop(sandbox.ended.run_until_cancelled(change).await),
            None => change.await,
        }
    }

    /// For a sandbox that has ended, the proxy is as good as stopping.
    pub fn drain_state(&self) -> DrainState {
        match &self.sandbox {
            Some(sandbox) if sandbox.has_ended() => DrainState::Stopping,
            _ => self.snapshot.borrow().drain_state,
        }
    }

    pub async fn until_draining(&mut self) {
        while self.drain_state() == DrainState::Running {
            self.changed().await;
        }
    }

    /// What is in force now. `changed` then waits for whatever follows it.
    pub(super) fn latest(&mut self) -> Arc<Snapshot> {
        self.snapshot.borrow_and_update().clone()
    }

    pub(super) async fn until_started(&mut self) {
        let _ = self.snapshot.wait_for(|snapshot| snapshot.readiness != Readiness::Starting).await;
    }
}
