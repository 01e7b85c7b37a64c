//! Who is asking, and so which profile judges them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::standing::{Bulletin, Standing};
use super::{Gate, Probe};
use crate::model::Target;
use crate::observe::ProfileMeters;
use crate::policy::{Profile, ProfileId};

/// A sandbox that has a name and a profile of its own.
pub struct Sandbox {
    pub id: Arc<str>,
    pub profile: Arc<str>,
}

/// One listener, as the gate knows it.
#[derive(Clone)]
pub struct Entrance {
    /// Addresses repeat from one namespace to the next, so they cannot tell listeners apart.
    pub(super) id: u64,
    /// Inside a sandbox's namespace, the listener is the identity.
    sandbox: Option<Arc<Sandbox>>,
}

/// Who is asking. Only the gate makes one.
pub struct Caller {
    pub(super) address: SocketAddr,
    /// The sandbox's id, or else its address.
    pub(super) name: Arc<str>,
    sandbox: Option<Arc<Sandbox>>,
    pub(super) probe: Option<Arc<Probe>>,
}

/// The policy and the profile that a caller is judged by at one moment.
pub(super) struct Footing {
    pub standing: Arc<Standing>,
    /// The name, if the policy has no such profile.
    profile: Result<ProfileId, Arc<str>>,
}

impl Entrance {
    pub fn new(sandbox: Option<Arc<Sandbox>>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), sandbox }
    }
}

impl Gate {
    /// Says who is at the other end of a connection, or has sent a datagram.
    pub fn welcome(&self, entrance: &Entrance, peer: SocketAddr) -> Arc<Caller> {
        let address = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let (probe, sandbox) = (self.probes.claim(entrance, address), entrance.sandbox.clone());
        let name =
            sandbox.as_ref().map_or_else(|| address.ip().to_string().into(), |own| own.id.clone());
        Arc::new(Caller { address, name, sandbox, probe })
    }
}

impl Caller {
    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    /// What a probe of the self-test is asking for.
    pub fn probe_target(&self) -> Option<&Target> {
        Some(&self.probe.as_ref()?.script.target)
    }
}

impl Footing {
    pub fn of(caller: &Caller, bulletin: &mut Bulletin) -> Self {
        let on_trial = caller.probe.as_ref().and_then(|probe| probe.standing.clone());
        let standing = on_trial.unwrap_or(bulletin.latest());
        let named = match (&caller.probe, &caller.sandbox) {
            (Some(probe), _) => Some(&probe.script.profile),
            (None, sandbox) => sandbox.as_ref().map(|sandbox| &sandbox.profile),
        };
        let profile = match named {
            Some(name) => standing.policy.profile_named(name).ok_or_else(|| name.clone()),
            None => Ok(standing.policy.profile_of(caller.address.ip())),
        };
        Self { profile: profile.map(|profile| profile.id), standing }
    }

    /// Waits for the first policy, unless the caller is a probe that is testing it.
    pub async fn once_started(caller: &Caller, bulletin: &mut Bulletin) -> Self {
        if caller.probe.is_none() {
            bulletin.until_started().await;
        }
        Self::of(caller, bulletin)
    }

    pub fn profile(&self) -> Option<&Profile> {
        self.profile.is_ok().then(|| self.counted_as())
    }

    pub fn profile_name(&self) -> &Arc<str> {
        self.profile.as_ref().err().unwrap_or(&self.counted_as().name)
    }

    /// A profile that is not in the policy has no series, and counts under `default`.
    pub fn counted_as(&self) -> &Profile {
        self.standing.policy.profile(self.profile.as_ref().copied().unwrap_or_default())
    }

    /// None for a probe, which is no traffic.
    pub fn meters(&self, caller: &Caller) -> Option<&Arc<ProfileMeters>> {
        self.standing.meters.get(self.counted_as().id.index()).filter(|_| caller.probe.is_none())
    }
}
