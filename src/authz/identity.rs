//! Who is asking, and so which profile judges them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Instant, SystemTime};

use super::Gate;
use super::probe::Probe;
use super::sandbox::Sandbox;
use super::snapshot::{Readiness, Snapshot, SnapshotWatcher};
use super::token::TokenKey;
use crate::model::Reason;
use crate::policy::{Limits, Profile, ProfileId};
use crate::telemetry::ProfileMetrics;

/// One listener, as the gate knows it.
#[derive(Clone)]
pub struct ListenerId {
    /// Addresses repeat from one namespace to the next, so they cannot tell listeners apart.
    pub(super) id: u64,
    /// Inside a sandbox's namespace, the listener is the identity.
    sandbox: Option<Arc<Sandbox>>,
}

/// Who is asking. Only the gate makes one.
pub struct Caller {
    pub(super) address: SocketAddr,
    pub(super) sandbox: Arc<Sandbox>,
    credential: Credential,
    pub(super) probe: Option<Arc<Probe>>,
}

enum Credential {
    None,
    Invalid,
    Signed { key: TokenKey, expires: SystemTime },
}

/// The policy and the profile that a caller is judged by at one moment.
pub(super) struct ProfileBinding {
    pub snapshot: Arc<Snapshot>,
    /// The name, if the policy has no such profile.
    profile: Result<ProfileId, Arc<str>>,
    /// What is wrong with the caller's credential, but for its age.
    credential_fault: Option<Reason>,
}

impl ListenerId {
    pub fn new(sandbox: Option<Arc<Sandbox>>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), sandbox }
    }
}

impl Gate {
    /// Says who is at the other end of a connection, or has sent a datagram.
    pub fn identify(&self, listener_id: &ListenerId, peer: SocketAddr) -> Arc<Caller> {
        let address = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let probe = self.probes.claim(listener_id, address);
        let sandbox = match (&probe, &listener_id.sandbox) {
            (Some(probe), _) => Sandbox::new("probe".into(), Some(probe.overrides.profile.clone())),
            (None, Some(own)) => own.clone(),
            (None, None) => self.registry.at(address.ip(), Instant::now()),
        };
        Arc::new(Caller { address, sandbox, credential: Credential::None, probe })
    }

    /// Says who is asking, given what they sent as a password. A namespace or a registered
    /// address outranks it.
    pub fn authenticate(&self, caller: &Arc<Caller>, password: Option<&[u8]>) -> Arc<Caller> {
        let password = password.filter(|_| caller.sandbox.profile.is_none());
        let offer = password.and_then(|sent| Some((sent, self.token_keys()?)));
        let Some((password, keys)) = offer else { return caller.clone() };
        let now = SystemTime::now();
        let (sandbox, credential) =
            match keys.iter().find_map(|key| Some((key.verify(password, now)?, key.clone()))) {
                Some((token, key)) => (
                    self.registry.bearing(token.sandbox, token.profile, Instant::now()),
                    Credential::Signed { key, expires: token.expires },
                ),
                None => (caller.sandbox.clone(), Credential::Invalid),
            };
        Arc::new(Caller { address: caller.address, sandbox, credential, probe: None })
    }
}

impl Caller {
    pub fn sandbox(&self) -> &Arc<Sandbox> {
        &self.sandbox
    }

    pub fn is_probe(&self) -> bool {
        self.probe.is_some()
    }

    pub(super) fn expires(&self) -> Option<SystemTime> {
        match self.credential {
            Credential::Signed { expires, .. } => Some(expires),
            Credential::None | Credential::Invalid => None,
        }
    }
}

impl ProfileBinding {
    pub fn of(caller: &Caller, watcher: &mut SnapshotWatcher) -> Self {
        let on_trial = caller.probe.as_ref().and_then(|probe| probe.snapshot.clone());
        let snapshot = on_trial.unwrap_or(watcher.latest());
        let (policy, keys) = (&snapshot.policy, snapshot.token_keys.as_deref());
        let claimed = match &caller.sandbox.profile {
            Some(name) => {
                Some(policy.profile_named(name).map(|p| p.id).ok_or_else(|| name.clone()))
            }
            None => policy.profile_of(caller.address.ip()).map(Ok),
        };
        let credential_fault = match (&caller.credential, keys) {
            (Credential::None, Some(_)) if claimed.is_none() => Some(Reason::CredentialRequired),
            (Credential::None, _) => None,
            (Credential::Signed { key, .. }, Some(keys)) if keys.contains(key) => None,
            _ => Some(Reason::CredentialInvalid),
        };
        Self { profile: claimed.unwrap_or(Ok(ProfileId::default())), credential_fault, snapshot }
    }

    /// Waits for the first policy, unless the caller is a probe that is testing it.
    pub async fn once_started(caller: &Caller, watcher: &mut SnapshotWatcher) -> Self {
        if !caller.is_probe() {
            watcher.until_started().await;
        }
        Self::of(caller, watcher)
    }

    /// The profile that judges the caller, or why it is refused wherever it asks to go.
    pub fn profile(&self, caller: &Caller, now: SystemTime) -> Result<&Profile, Reason> {
        if self.snapshot.readiness == Readiness::Halted && !caller.is_probe() {
            Err(Reason::SelftestFailed)
        } else if caller.sandbox.has_ended() {
            Err(Reason::SandboxEnded)
        } else if let Some(fault) = self.credential_fault(caller, now) {
            Err(fault)
        } else if self.profile.is_err() {
            Err(Reason::UnknownProfile)
        } else {
            Ok(self.counted_as())
        }
    }

    pub fn credential_fault(&self, caller: &Caller, now: SystemTime) -> Option<Reason> {
        let has_expired = caller.expires().is_some_and(|end| end <= now);
        self.credential_fault.or(has_expired.then_some(Reason::CredentialInvalid))
    }

    pub fn profile_name(&self) -> &Arc<str> {
        self.profile.as_ref().err().unwrap_or(&self.counted_as().name)
    }

    /// A profile that is not in the policy has no series, and counts under `default`.
    pub fn counted_as(&self) -> &Profile {
        self.snapshot.policy.profile(self.profile.as_ref().copied().unwrap_or_default())
    }

    /// None for a probe, which is no traffic.
    pub fn metrics(&self, caller: &Caller) -> Option<&Arc<ProfileMetrics>> {
        self.snapshot.metrics.get(self.counted_as().id.index()).filter(|_| !caller.is_probe())
    }

    /// None for a probe, likewise.
    pub fn limits(&self, caller: &Caller) -> Limits {
        if caller.is_probe() { Limits::default() } else { self.counted_as().limits }
    }
}
