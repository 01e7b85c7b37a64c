//! Turns each verdict into its log line, its count and its refusal, all in one place.

use std::sync::Arc;

use super::case::Case;
use super::identity::{Caller, Footing};
use super::refusal::{self, Cause, Refusal};
use super::{Attempt, Flow, Gate};
use crate::model::{Address, CloseReason, Content, Decision, Failure, Flaw, Reason, Via};
use crate::observe::{Event, EventId, Subject};
use crate::policy::{Advice, Outcome, Rule, Verdict};

impl Gate {
    /// Denies a request that cannot even be judged.
    pub async fn malformed(&self, caller: &Caller, via: Via, flaw: Flaw) -> Box<Refusal> {
        let footing = Footing::once_started(caller, &mut self.bulletin()).await;
        self.deny_flaw(caller, &footing, subject(caller, &footing, via), flaw)
    }

    /// Records a datagram that the sandbox's firewall has dropped. No rule lets one out.
    pub async fn deny_datagram(self: &Arc<Self>, attempt: Attempt) {
        let case = Case::open(self, Attempt { content: Some(Content::Datagram), ..attempt }).await;
        let verdict = case.verdict();
        case.deny(verdict.reason().unwrap_or(Reason::ProtocolMismatch), verdict.rule());
    }

    fn deny_flaw(
        &self,
        caller: &Caller,
        footing: &Footing,
        subject: Subject<'_>,
        flaw: Flaw,
    ) -> Box<Refusal> {
        let reason = Reason::BadRequest;
        if let Some(meters) = footing.meters(caller) {
            meters.count_denial(subject.via, reason);
        }
        let event =
            Event::Deny { subject, reason, rule: None, server_name: None, detail: Some(flaw) };
        let id = self.log(caller, event);
        Box::new(Refusal {
            id,
            cause: Cause::Malformed(flaw),
            summary: flaw.to_string(),
            remedy: None,
        })
    }

    fn log(&self, caller: &Caller, event: Event<'_>) -> EventId {
        if caller.probe.is_some() { EventId::random() } else { self.audit.record(event) }
    }
}

impl Case {
    /// Judges the attempt by the policy in force, and records the first time that it passes.
    pub fn confirm(&mut self) -> Result<(), Box<Refusal>> {
        self.refresh();
        let verdict = self.verdict();
        let (decision, event) = match verdict {
            Verdict::Deny(reason, rule) => return Err(self.deny(reason, rule)),
            _ if self.admission.is_some() => return Ok(()),
            Verdict::Allow(rule) => {
                (Decision::Allow, Event::Allow { subject: self.subject(), rule })
            }
            Verdict::Observe(reason) => {
                (Decision::Observe, Event::Observe { subject: self.subject(), reason })
            }
        };
        if let Some(probe) = self.probe() {
            probe.witness(verdict.outcome());
        }
        self.count(decision);
        self.admission = Some(self.log(event));
        Ok(())
    }

    pub fn deny(&self, reason: Reason, rule: Option<&Rule>) -> Box<Refusal> {
        let (target, profile) = (&self.attempt.target, self.footing.profile_name());
        if let Some(probe) = self.probe() {
            probe.witness(Outcome::Deny(reason));
        }
        if let Some(meters) = self.meters() {
            meters.count_denial(self.attempt.via, reason);
            self.gate.metrics.count_denied_host(&self.footing.counted_as().name, &target.host);
        }
        let server_name = match &self.attempt.content {
            Some(Content::Tls(name)) if reason == Reason::SniMismatch => name.as_ref(),
            _ => None,
        };
        let event =
            Event::Deny { subject: self.subject(), reason, rule, server_name, detail: None };
        let advice = Advice { reason, target, profile, rule };
        Box::new(Refusal {
            id: self.log(event),
            cause: Cause::Denied(reason),
            summary: advice.summary(),
            remedy: advice.remedy(),
        })
    }

    pub fn deny_flaw(&self, flaw: Flaw) -> Box<Refusal> {
        self.gate.deny_flaw(&self.attempt.caller, &self.footing, self.subject(), flaw)
    }

    pub fn fail(&mut self, failure: Failure) -> Box<Refusal> {
        // What `observe` mode let through is worth knowing even if nothing came of it.
        if matches!(self.verdict(), Verdict::Observe(_))
            && let Err(denial) = self.confirm()
        {
            return denial;
        }
        self.count(Decision::Error);
        Box::new(Refusal {
            id: self.log(Event::Error { subject: self.subject(), reason: failure }),
            cause: Cause::Failed(failure),
            summary: refusal::describe(failure, &self.attempt.target),
            remedy: None,
        })
    }

    pub fn record_close(&self, reason: CloseReason, flow: &Arc<Flow>) {
        let (bytes_up, bytes_down) = flow.bytes();
        let duration_ms = flow.age().as_millis();
        self.log(Event::Close {
            subject: self.subject(),
            reason,
            bytes_up,
            bytes_down,
            duration_ms,
        });
    }

    fn count(&self, decision: Decision) {
        if let Some(meters) = self.meters() {
            meters.count(self.attempt.via, decision);
        }
    }

    fn log(&self, event: Event<'_>) -> EventId {
        self.gate.log(&self.attempt.caller, event)
    }

    fn subject(&self) -> Subject<'_> {
        let (target, request) = (&self.attempt.target, self.attempt.request.as_ref());
        Subject {
            host: Some(&target.host),
            port: (self.attempt.via != Via::Dns).then_some(target.port),
            transport: (self.attempt.content == Some(Content::Datagram)).then_some("udp"),
            method: request.map(|request| &*request.method),
            path: request.map(|request| &*request.path),
            address: self.address.map(Address::ip),
            follows: self.admission,
            ..subject(&self.attempt.caller, &self.footing, self.attempt.via)
        }
    }
}

fn subject<'a>(caller: &'a Caller, footing: &'a Footing, via: Via) -> Subject<'a> {
    Subject {
        via,
        client: caller.address,
        sandbox: &caller.name,
        profile: footing.profile_name(),
        host: None,
        port: None,
        transport: None,
        method: None,
        path: None,
        address: None,
        follows: None,
        revision: footing.standing.policy.revision(),
    }
}
