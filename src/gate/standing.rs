//! What is in force, and how connections learn that it has changed.

use std::sync::Arc;

use tokio::sync::watch;

use super::Gate;
use crate::observe::ProfileMeters;
use crate::policy::Policy;

#[derive(Clone)]
pub(super) struct Standing {
    pub policy: Arc<Policy>,
    /// In the order of the policy's profiles.
    pub meters: Vec<Arc<ProfileMeters>>,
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

/// Tells of each change to what is in force.
pub struct Bulletin(pub(super) watch::Receiver<Arc<Standing>>);

impl Standing {
    pub fn starting() -> Self {
        Self { phase: Phase::Starting, ..Self::on_trial(Arc::new(Policy::empty())) }
    }

    /// A policy that only probes are judged by.
    pub fn on_trial(policy: Arc<Policy>) -> Self {
        Self { policy, meters: Vec::new(), phase: Phase::Enforcing, life: Life::Running }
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

    pub fn life(&self) -> Life {
        self.standing.borrow().life
    }

    pub fn bulletin(&self) -> Bulletin {
        Bulletin(self.standing.subscribe())
    }

    fn change(&self, edit: impl FnOnce(&mut Standing)) {
        self.standing.send_modify(|standing| edit(Arc::make_mut(standing)));
    }
}

impl Bulletin {
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }

    pub fn life(&self) -> Life {
        self.0.borrow().life
    }

    pub async fn until_draining(&mut self) {
        while self.life() == Life::Running {
            self.changed().await;
        }
    }

    /// What is in force now. `changed` then waits for whatever follows it.
    pub(super) fn latest(&mut self) -> Arc<Standing> {
        self.0.borrow_and_update().clone()
    }

    pub(super) async fn until_started(&mut self) {
        while self.0.borrow_and_update().phase == Phase::Starting {
            self.changed().await;
        }
    }
}
