//! An attempt, with all that is needed to judge it now and again later.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use super::standing::{Bulletin, Phase, Standing};
use super::{Gate, Probe};
use crate::model::{Address, Content, Reason, Target, Via};
use crate::observe::{EventId, ProfileMeters};
use crate::policy::{Facts, Profile, ProfileId, Verdict};

/// How much of a method and a path the log keeps.
const MAX_METHOD_LEN: usize = 32;
const MAX_PATH_LEN: usize = 512;

/// Who is asking. Only the gate makes one.
pub struct Caller {
    pub(super) address: SocketAddr,
    pub(super) sandbox: Arc<str>,
    pub(super) probe: Option<Arc<Probe>>,
}

pub struct Attempt {
    pub caller: Arc<Caller>,
    pub via: Via,
    pub target: Target,
    /// Not yet known for a tunnel.
    pub content: Option<Content>,
    pub request: Option<RequestLine>,
}

/// As much of an HTTP request as may be logged.
pub struct RequestLine {
    pub(super) method: Box<str>,
    pub(super) path: Box<str>,
}

/// The policy and the profile that a caller is judged by at one moment.
pub(super) struct Footing {
    pub standing: Arc<Standing>,
    profile: ProfileId,
}

pub(super) struct Case {
    pub gate: Arc<Gate>,
    pub attempt: Attempt,
    pub bulletin: Bulletin,
    pub footing: Footing,
    /// The one address that matters: the one that was reached, or that was refused.
    pub address: Option<Address>,
    /// The line that recorded the attempt as let through.
    pub admission: Option<EventId>,
}

impl RequestLine {
    pub fn of<B>(request: &http::Request<B>) -> Self {
        let start = |text: &str, limit| text.chars().take(limit).collect();
        Self {
            method: start(request.method().as_str(), MAX_METHOD_LEN),
            path: start(request.uri().path(), MAX_PATH_LEN),
        }
    }
}

impl Footing {
    pub fn of(caller: &Caller, bulletin: &mut Bulletin) -> Self {
        let live = bulletin.latest();
        let Some(probe) = &caller.probe else {
            return Self {
                profile: live.policy.profile_of(caller.address.ip()).id,
                standing: live,
            };
        };
        let standing = probe.standing.clone().unwrap_or(live);
        let profile = standing.policy.profile_named(&probe.script.profile);
        Self { profile: profile.map(|profile| profile.id).unwrap_or_default(), standing }
    }

    /// Waits for the first policy, unless the caller is a probe that is testing it.
    pub async fn once_started(caller: &Caller, bulletin: &mut Bulletin) -> Self {
        if caller.probe.is_none() {
            bulletin.until_started().await;
        }
        Self::of(caller, bulletin)
    }

    pub fn profile(&self) -> &Profile {
        self.standing.policy.profile(self.profile)
    }

    /// None for a probe, which is no traffic.
    pub fn meters(&self, caller: &Caller) -> Option<&Arc<ProfileMeters>> {
        self.standing.meters.get(self.profile.index()).filter(|_| caller.probe.is_none())
    }
}

impl Case {
    pub async fn open(gate: &Arc<Gate>, attempt: Attempt) -> Self {
        // Subscribed before the first verdict, so that no change can slip in between.
        let mut bulletin = gate.bulletin();
        let footing = Footing::once_started(&attempt.caller, &mut bulletin).await;
        Self { gate: gate.clone(), attempt, bulletin, footing, address: None, admission: None }
    }

    /// Moves on to the policy that is in force now.
    pub fn refresh(&mut self) {
        if self.bulletin.0.has_changed().unwrap_or(false) {
            self.footing = Footing::of(&self.attempt.caller, &mut self.bulletin);
        }
    }

    pub fn verdict(&self) -> Verdict<'_> {
        self.verdict_on(self.address, self.attempt.content.as_ref())
    }

    pub fn verdict_on(&self, address: Option<Address>, content: Option<&Content>) -> Verdict<'_> {
        #[cfg(test)]
        if crate::sabotage::skips_check(self.attempt.via, content) {
            return Verdict::Observe(Reason::NotListed);
        }
        if self.footing.standing.phase == Phase::Halted && self.probe().is_none() {
            return Verdict::Deny(Reason::SelftestFailed, None);
        }
        let facts = Facts { target: &self.attempt.target, address, content };
        self.footing.profile().decide(facts, self.now())
    }

    /// A probe's clock stands still, so that no rule expires between its question and its answer.
    pub fn now(&self) -> SystemTime {
        self.probe().map_or_else(SystemTime::now, |probe| probe.script.now)
    }

    pub fn probe(&self) -> Option<&Probe> {
        self.attempt.caller.probe.as_deref()
    }

    pub fn meters(&self) -> Option<&Arc<ProfileMeters>> {
        self.footing.meters(&self.attempt.caller)
    }
}
