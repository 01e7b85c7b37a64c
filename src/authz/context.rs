//! An attempt, with all that is needed to judge it now and again later.

use std::sync::Arc;
use std::time::SystemTime;

use super::Gate;
use super::identity::{Caller, ProfileBinding};
use super::meter::TrafficMeter;
use super::probe::Probe;
use super::quota::QuotaGuard;
use super::snapshot::SnapshotWatcher;
use crate::model::{Address, Content, Reason, RequestLine, Target, Via};
use crate::policy::{Facts, Verdict};
use crate::telemetry::{EventId, ProfileMetrics};

pub struct Attempt {
    pub caller: Arc<Caller>,
    pub via: Via,
    pub target: Target,
    /// Not yet known for a tunnel.
    pub content: Option<Content>,
    pub request: Option<RequestLine>,
    /// The tunnel that the attempt is made inside, to which its bytes are counted.
    pub(super) tunnel: Option<Arc<TrafficMeter>>,
    /// Whether it has the tunnel's slot to itself, as it has unless requests run side by side.
    pub has_slot: bool,
}

pub(super) struct AuthzContext {
    pub gate: Arc<Gate>,
    pub attempt: Attempt,
    pub watcher: SnapshotWatcher,
    pub binding: ProfileBinding,
    /// The one address that matters: the one that was reached, or that was refused.
    pub address: Option<Address>,
    /// The line that recorded the attempt as let through.
    pub admission: Option<EventId>,
    pub slot: Option<QuotaGuard>,
    /// Its bytes pass unread, which they may not once the host needs inspection.
    pub is_relayed: bool,
}

impl Attempt {
    /// An attempt of which only the destination is known.
    pub fn new(caller: Arc<Caller>, via: Via, target: Target) -> Self {
        Self { caller, via, target, content: None, request: None, tunnel: None, has_slot: false }
    }

    pub fn of_request(self, content: Content, request: RequestLine) -> Self {
        Self { content: Some(content), request: Some(request), ..self }
    }
}

impl AuthzContext {
    pub async fn open(gate: &Arc<Gate>, attempt: Attempt) -> Self {
        // Subscribed before the first verdict, so that no change can slip in between.
        let mut watcher = gate.watch_sandbox(Some(&attempt.caller.sandbox));
        let binding = ProfileBinding::once_started(&attempt.caller, &mut watcher).await;
        let (address, admission, slot, is_relayed) = Default::default();
        Self { gate: gate.clone(), attempt, watcher, binding, address, admission, slot, is_relayed }
    }

    /// Moves on to the policy that is in force now.
    pub fn refresh(&mut self) {
        if self.watcher.snapshot.has_changed().unwrap_or(false) {
            self.binding = ProfileBinding::of(&self.attempt.caller, &mut self.watcher);
        }
    }

    pub fn verdict(&self) -> Verdict<'_> {
        self.verdict_on(self.address, self.attempt.content.as_ref())
    }

    pub fn verdict_on(&self, address: Option<Address>, content: Option<&Content>) -> Verdict<'_> {
        #[cfg(test)]
        if crate::fault_injection::skips_check(self.attempt.via, content) {
            return Verdict::Observe(Reason::NotListed);
        }
        let (facts, now) = (Facts { address, content, ..self.facts() }, self.now());
        match self.binding.profile(&self.attempt.caller, now) {
            Ok(profile) if self.is_relayed && profile.inspects(facts) => {
                match profile.decide(facts, now) {
                    denial @ Verdict::Deny(..) => denial,
                    _ => Verdict::Deny(Reason::ProtocolMismatch, None),
                }
            }
            Ok(profile) => profile.decide(facts, now),
            Err(reason) => Verdict::Deny(reason, None),
        }
    }

    pub fn facts(&self) -> Facts<'_> {
        let Attempt { target, content, request, .. } = &self.attempt;
        Facts {
            target,
            address: self.address,
            content: content.as_ref(),
            request: request.as_ref(),
        }
    }

    /// A probe's clock stands still, so that no rule expires between its question and its answer.
    pub fn now(&self) -> SystemTime {
        self.probe().map_or_else(SystemTime::now, |probe| probe.overrides.now)
    }

    pub fn probe(&self) -> Option<&Probe> {
        self.attempt.caller.probe.as_deref()
    }

    pub fn metrics(&self) -> Option<&Arc<ProfileMetrics>> {
        self.binding.metrics(&self.attempt.caller)
    }
}
