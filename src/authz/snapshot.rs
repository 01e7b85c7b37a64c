//! The state that is in force, and the channel on which connections learn that it has changed.
//!
//! A snapshot is immutable. The gate publishes a new one for each change, and every open connection
//! holds a [`SnapshotWatcher`] so that it can be judged again.

use std::collections::HashSet;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::server::danger::ClientCertVerifier;
use tokio::sync::watch;
use tokio_util::sync::ReusableBoxFuture;

use super::access::Access;
use super::sandbox::{Sandbox, SandboxKind};
use super::token::TokenKey;
use crate::policy::Policy;
use crate::telemetry::ProfileMetrics;
use crate::wake_filter::WakeFilter;

#[derive(Clone)]
pub(super) struct Snapshot {
    pub policy: Arc<Policy>,
    /// The metrics of each profile, in the policy's order.
    pub metrics: Vec<Arc<ProfileMetrics>>,
    /// The keys that verify tokens, or `None` if tokens are not in use.
    pub token_keys: Option<Arc<[TokenKey]>>,
    /// This verifies client certificates, if they are in use.
    pub client_verifier: Option<Arc<dyn ClientCertVerifier>>,
    pub admission: Admission,
    /// This is set under `--kubernetes`.
    pub pods: Option<PodLookup>,
    /// The ids that are blocked through the admin API. The policy has its own list.
    pub blocked: Arc<HashSet<Arc<str>>>,
    pub readiness: Readiness,
    pub drain_state: DrainState,
    frozen_time: Option<SystemTime>,
}

/// The settings of `serve` that apply to every client.
#[derive(Clone, Copy, Default)]
pub struct Admission {
    /// Whether to deny a client that is known only by its address.
    pub requires_registration: bool,
    /// Whether a sandbox may ask for a grant. Under `run` there is no admin API to approve one.
    pub takes_requests: bool,
}

#[derive(Clone, Copy)]
pub(super) struct PodLookup {
    /// How long a client at an unknown address waits for its pod to be reported.
    pub wait: Duration,
    /// Whether the watch of every namespace works.
    pub is_synced: bool,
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
    /// Another process has the listeners. Open connections stay until their clients are done.
    HandedOver,
    /// The listeners are closed, and open connections may finish.
    Draining,
    /// Open connections are closed.
    Stopping,
}

/// Reports each new snapshot, and optionally each change to one sandbox and its end.
pub struct SnapshotWatcher {
    receiver: watch::Receiver<Arc<Snapshot>>,
    sandbox: Option<(Arc<Sandbox>, watch::Receiver<Arc<Access>>)>,
}

/// Waits for one change after another. Unlike `SnapshotWatcher::changed`, it stays registered with
/// the channels when a wait is cancelled, so it suits a wait that begins again after each request.
pub struct SnapshotChanges {
    next: ReusableBoxFuture<'static, SnapshotWatcher>,
    wake_filter: WakeFilter,
}

impl Snapshot {
    pub fn starting() -> Self {
        Self {
            policy: Arc::new(Policy::empty()),
            metrics: Vec::new(),
            token_keys: None,
            client_verifier: None,
            admission: Admission::default(),
            pods: None,
            blocked: Arc::default(),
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
            client_verifier: None,
            admission: Admission::default(),
            pods: None,
            blocked: Arc::default(),
            readiness: Readiness::Enforcing,
            drain_state: DrainState::Running,
            frozen_time: Some(now),
        }
    }

    pub fn is_blocked(&self, canonical_id: &str) -> bool {
        self.policy.blocked.contains(canonical_id)
            || (!self.blocked.is_empty() && self.blocked.contains(canonical_id))
    }

    /// Returns whether a sandbox is denied for not being known well enough. A certificate that no
    /// profile lists counts for no more than an address, so with tokens in use it gets nothing either.
    pub fn is_unregistered(&self, sandbox: &Sandbox) -> bool {
        let is_required = self.admission.requires_registration;
        let is_unlisted = || sandbox.listed_profile(&self.policy).is_none();
        match sandbox.kind {
            SandboxKind::Registered | SandboxKind::Token | SandboxKind::Pod(_) => false,
            // Under `--kubernetes`, `default` would be a way for a pod to escape its labels.
            SandboxKind::Address(_) => is_required || (self.pods.is_some() && is_unlisted()),
            SandboxKind::Certificate(_) => {
                (is_required || self.token_keys.is_some() || self.pods.is_some()) && is_unlisted()
            }
        }
    }

    /// Returns whether an unknown address could be a pod's, because a watch is failing.
    pub fn may_miss_pods(&self) -> bool {
        self.pods.is_some_and(|pods| !pods.is_synced)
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
        let sandbox = sandbox.map(|sandbox| {
            let access = sandbox.access.subscribe();
            (sandbox, access)
        });
        Self { receiver: sender.subscribe(), sandbox }
    }

    pub async fn changed(&mut self) {
        let Self { receiver, sandbox } = self;
        match sandbox {
            Some((sandbox, _)) if sandbox.has_ended() => {}
            Some((_, access)) => tokio::select! {
                biased;
                Ok(()) = receiver.changed() => {}
                // This channel cannot close, because the sandbox holds its sender.
                _ = access.changed() => {}
            },
            None => {
                if receiver.changed().await.is_err() {
                    std::future::pending().await
                }
            }
        }
    }

    /// Returns `Stopping` once the sandbox has ended, since its connections must then close too.
    pub fn drain_state(&self) -> DrainState {
        match &self.sandbox {
            Some((sandbox, _)) if sandbox.has_ended() => DrainState::Stopping,
            _ => self.receiver.borrow().drain_state,
        }
    }

    /// Like `until_draining`, but an upgrade does not end the wait.
    pub async fn until_shutdown(&mut self) {
        while self.drain_state() < DrainState::Draining {
            self.changed().await;
        }
    }

    pub async fn until_draining(&mut self) {
        while self.drain_state() == DrainState::Running {
            self.changed().await;
        }
    }

    /// Returns whether there is a change that `latest` and `changed` have not reported.
    pub(super) fn has_changed(&self) -> bool {
        self.receiver.has_changed().unwrap_or(false)
            || self
                .sandbox
                .as_ref()
                .is_some_and(|(_, access)| access.has_changed().unwrap_or(false))
    }

    pub(super) fn latest(&mut self) -> (Arc<Snapshot>, Arc<Access>) {
        let access = self.sandbox.as_mut().map(|(_, access)| access.borrow_and_update().clone());
        (self.receiver.borrow_and_update().clone(), access.unwrap_or_default())
    }

    pub(super) async fn until_started(&mut self) {
        let _ = self.receiver.wait_for(|snapshot| snapshot.readiness != Readiness::Starting).await;
    }
}

impl SnapshotChanges {
    pub fn new(watcher: SnapshotWatcher) -> Self {
        Self { next: ReusableBoxFuture::new(next_change(watcher)), wake_filter: WakeFilter::new() }
    }

    pub async fn next(&mut self) {
        let watcher = poll_fn(|cx| self.wake_filter.poll(cx, |cx| self.next.poll(cx))).await;
        self.next.set(next_change(watcher));
        self.wake_filter.mark();
    }
}

async fn next_change(mut watcher: SnapshotWatcher) -> SnapshotWatcher {
    watcher.changed().await;
    watcher
}
