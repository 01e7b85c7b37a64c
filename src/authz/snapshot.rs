//! What is in force, and how connections learn that it has changed.

use std::sync::Arc;

use tokio::sync::watch;

use super::Gate;
use super::sandbox::Sandbox;
use super::token::TokenKey;
use crate::policy::Policy;
use crate::telemetry::ProfileMeters;

#[derive(Clone)]
pub(super) struct Standing {
    pub policy: Arc<Policy>,
    /// In the order of the policy's profiles.
    pub meters: Vec<Arc<ProfileMeters>>,
    /// None if signed credentials are off.
    pub token_keys: Option<Arc<[TokenKey]>>,
    pub phase: Phase,
    pub life: Life,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// No policy has passed its self-test yet, so clients wait.
    Starting,
    Enforcing,
    /// A forbidden probe got through the policy in force, so clients are refused.
    Halted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Life {
    Running,
    /// Open connections may finish.
    Draining,
    /// Open connections are cut.
    Stopping,
}

/// Tells of each change to what is in force, and of the end of one sandbox.
pub struct Bulletin {
    pub(super) standing: watch::Receiver<Arc<Standing>>,
    sandbox: Option<Arc<Sandbox>>,
}

impl Standing {
    pub fn starting() -> Self {
        Self { phase: Phase::Starting, ..Self::on_trial(Arc::new(Policy::empty())) }
    }

    /// A policy that only probes are judged by.
    pub fn on_trial(policy: Arc<Policy>) -> Self {
        let (meters, token_keys) = Default::default();
        Self { policy, meters, token_keys, phase: Phase::Enforcing, life: Life::Running }
    }
}

impl Gate {
    /// Puts a policy in force. Every open connection is judged again by it.
    pub fn install(&self, policy: Arc<Policy>) {
        let meters = self.metrics.adopt(&self.policy(), &policy);
        self.change(|standing| {
            (standing.policy, standing.meters) = (policy, meters);
            if standing.phase == Phase::Starting {
                standing.phase = Phase::Enforcing;
            }
        });
    }

    /// Connections whose token was signed by a key that has gone are cut.
    pub fn set_token_keys(&self, keys: Arc<[TokenKey]>) {
        self.change(|standing| standing.token_keys = Some(keys));
    }

    pub(super) fn token_keys(&self) -> Option<Arc<[TokenKey]>> {
        self.standing.borrow().token_keys.clone()
    }

    pub fn set_halted(&self, is_halted: bool) {
        let phase = if is_halted { Phase::Halted } else { Phase::Enforcing };
        if ![phase, Phase::Starting].contains(&self.phase()) {
            self.change(|standing| standing.phase = phase);
        }
    }

    pub fn set_life(&self, life: Life) {
        self.change(|standing| standing.life = life);
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.standing.borrow().policy.clone()
    }

    pub fn phase(&self) -> Phase {
        self.standing.borrow().phase
    }

    pub fn bulletin(&self) -> Bulletin {
        self.bulletin_for(None)
    }

    pub fn bulletin_for(&self, sandbox: Option<&Arc<Sandbox>>) -> Bulletin {
        Bulletin { standing: self.standing.subscribe(), sandbox: sandbox.cloned() }
    }

    fn change(&self, edit: impl FnOnce(&mut Standing)) {
        self.standing.send_modify(|standing| edit(Arc::make_mut(standing)));
    }
}

impl Bulletin {
    pub async fn changed(&mut self) {
        let change = async {
            if self.standing.changed().await.is_err() {
                std::future::pending().await
            }
        };
        match &self.sandbox {
            Some(sandbox) => drop(sandbox.ended.run_until_cancelled(change).await),
            None => change.await,
        }
    }

    /// For a sandbox that has ended, the proxy is as good as stopping.
    pub fn life(&self) -> Life {
        match &self.sandbox {
            Some(sandbox) if sandbox.has_ended() => Life::Stopping,
            _ => self.standing.borrow().life,
        }
    }

    pub async fn until_draining(&mut self) {
        while self.life() == Life::Running {
            self.changed().await;
        }
    }

    /// What is in force now. `changed` then waits for whatever follows it.
    pub(super) fn latest(&mut self) -> Arc<Standing> {
        self.standing.borrow_and_update().clone()
    }

    pub(super) async fn until_started(&mut self) {
        let _ = self.standing.wait_for(|standing| standing.phase != Phase::Starting).await;
    }
}
