//! Turns each verdict into its log line, its count and its refusal, all in one place.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::capacity::{ConnectionGuard, Side};
use super::context::{Attempt, AuthzContext};
use super::identity::{Caller, ProfileBinding};
use super::meter::TrafficMeter;
use super::quota::LimitExceeded;
use super::refusal::{Cause, Refusal};
use super::sandbox::Denial;
use super::{Gate, refusal};
use crate::model::{
    Address, CloseReason, Content, Decision, Failure, Host, Limit, Reason, RequestError, Via,
};
use crate::policy::{Advice, Outcome, Profile, Rule, Verdict};
use crate::telemetry::{Event, EventId, Subject, Time};

/// How much of a method and a path the log keeps.
const MAX_METHOD_LEN: usize = 32;
const MAX_PATH_LEN: usize = 512;

/// All that is said of a denial, in the log and to the client.
struct DenialDetails<'a> {
    reason: Reason,
    summary: String,
    remedy: Option<String>,
    rule: Option<&'a Rule>,
    server_name: Option<&'a Host>,
    flaw: Option<RequestError>,
    limit: Option<Limit>,
    retry_after: Option<Duration>,
}

impl DenialDetails<'_> {
    fn new(reason: Reason, summary: String) -> Self {
        let (remedy, rule, server_name, flaw, limit, retry_after) = Default::default();
        Self { reason, summary, remedy, rule, server_name, flaw, limit, retry_after }
    }

    fn of_excess(LimitExceeded { limit, retry_after }: LimitExceeded, profile: &Profile) -> Self {
        let summary = match (limit, profile.limits.format_limit(limit)) {
            (_, Some(value)) => format!(
                "the sandbox has reached the limit `{limit}: {value}` of profile {}",
                profile.name
            ),
            (Limit::Client, _) => {
                "this client has too many connections (--max-connections-per-client)".into()
            }
            (Limit::Proxy, _) => "the proxy has too many connections (--max-connections)".into(),
            _ => format!("the sandbox has reached its `{limit}` limit"),
        };
        Self { limit: Some(limit), retry_after, ..Self::new(Reason::LimitExceeded, summary) }
    }

    fn of_flaw(flaw: RequestError) -> Self {
        Self { flaw: Some(flaw), ..Self::new(Reason::BadRequest, flaw.to_string()) }
    }
}

impl Gate {
    /// Room for a client's new connection.
    pub fn receive(
        self: &Arc<Self>,
        caller: &Caller,
        via: Via,
    ) -> Result<ConnectionGuard, Box<Refusal>> {
        self.berth(caller, Side::Client).map_err(|excess| {
            let binding = ProfileBinding::of(caller, &mut self.watch());
            let grounds = DenialDetails::of_excess(excess, binding.counted_as());
            self.deny(caller, &binding, subject(caller, &binding, via), grounds)
        })
    }

    /// Denies a request that cannot even be judged.
    pub async fn malformed(&self, caller: &Caller, via: Via, flaw: RequestError) -> Box<Refusal> {
        let binding = ProfileBinding::once_started(caller, &mut self.watch()).await;
        self.deny(caller, &binding, subject(caller, &binding, via), DenialDetails::of_flaw(flaw))
    }

    /// Denies a caller whose credential is missing or wrong, before it has said where to.
    pub async fn require_auth(&self, caller: &Caller, via: Via) -> Result<(), Box<Refusal>> {
        let binding = ProfileBinding::once_started(caller, &mut self.watch()).await;
        let Some(reason) = binding.credential_fault(caller, SystemTime::now()) else {
            return Ok(());
        };
        let grounds =
            DenialDetails::new(reason, reason.message_for_profile(binding.profile_name()));
        Err(self.deny(caller, &binding, subject(caller, &binding, via), grounds))
    }

    /// Records a datagram that the sandbox's firewall has dropped. No rule lets one out.
    pub async fn deny_datagram(self: &Arc<Self>, attempt: Attempt) {
        let case =
            AuthzContext::open(self, Attempt { content: Some(Content::Datagram), ..attempt }).await;
        let verdict = case.verdict();
        case.deny(verdict.reason().unwrap_or(Reason::ProtocolMismatch), verdict.rule());
    }

    fn deny(
        &self,
        caller: &Caller,
        binding: &ProfileBinding,
        subject: Subject<'_>,
        grounds: DenialDetails<'_>,
    ) -> Box<Refusal> {
        let DenialDetails { reason, summary, remedy, rule, server_name, flaw, limit, retry_after } =
            grounds;
        if let Some(probe) = &caller.probe {
            probe.witness(Outcome::Deny(reason));
        }
        if let Some(metrics) = binding.metrics(caller) {
            metrics.count_denial(subject.via, reason);
            // git is challenged before each clone, and its host is not what was wrong.
            if let Some(host) = subject.host.filter(|_| reason != Reason::CredentialRequired) {
                self.metrics.count_denied_host(&binding.counted_as().name, host);
            }
        }
        let id = self
            .log(caller, Event::Deny { subject, reason, rule, server_name, detail: flaw, limit });
        caller.sandbox.remember(Denial {
            time: Time(SystemTime::now()),
            id,
            via: subject.via,
            host: subject.host.cloned(),
            port: subject.port,
            reason,
            message: summary.clone(),
            remedy: remedy.clone(),
        });
        let cause = flaw.map_or(Cause::Denied(reason), Cause::Malformed);
        Box::new(Refusal { id, cause, summary, remedy, retry_after })
    }

    fn log(&self, caller: &Caller, event: Event<'_>) -> EventId {
        if caller.probe.is_some() { EventId::random() } else { self.audit.record(event) }
    }
}

impl AuthzContext {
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
        let (target, profile) = (&self.attempt.target, self.binding.profile_name());
        let server_name = match &self.attempt.content {
            Some(Content::Tls(name)) if reason == Reason::SniMismatch => name.as_ref(),
            _ => None,
        };
        let advice =
            Advice { reason, target, has_port: self.attempt.via != Via::Dns, profile, rule };
        let grounds = DenialDetails::new(reason, advice.summary());
        self.deny_on(DenialDetails { remedy: advice.remedy(), rule, server_name, ..grounds })
    }

    pub fn record_search(&self, reason: Reason) {
        self.gate.metrics.dns_searches.inc();
        self.log(Event::DnsSearch { subject: self.subject(), reason });
    }

    pub fn deny_flaw(&self, flaw: RequestError) -> Box<Refusal> {
        self.deny_on(DenialDetails::of_flaw(flaw))
    }

    pub fn deny_excess(&self, excess: LimitExceeded) -> Box<Refusal> {
        self.deny_on(DenialDetails::of_excess(excess, self.binding.counted_as()))
    }

    fn deny_on(&self, grounds: DenialDetails<'_>) -> Box<Refusal> {
        self.gate.deny(&self.attempt.caller, &self.binding, self.subject(), grounds)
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
            retry_after: None,
        })
    }

    pub fn record_close(&self, reason: CloseReason, meter: &Arc<TrafficMeter>) {
        let (bytes_up, bytes_down) = meter.bytes();
        let duration_ms = meter.age().as_millis();
        self.log(Event::Close {
            subject: self.subject(),
            reason,
            bytes_up,
            bytes_down,
            duration_ms,
        });
    }

    fn count(&self, decision: Decision) {
        if let Some(metrics) = self.metrics() {
            metrics.count(self.attempt.via, decision);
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
            method: request.map(|request| start_of(request.method.as_str(), MAX_METHOD_LEN)),
            path: request.map(|request| start_of(request.path(), MAX_PATH_LEN)),
            address: self.address.map(Address::ip),
            follows: self.admission,
            ..subject(&self.attempt.caller, &self.binding, self.attempt.via)
        }
    }
}

fn subject<'a>(caller: &'a Caller, binding: &'a ProfileBinding, via: Via) -> Subject<'a> {
    Subject {
        via,
        client: caller.address,
        sandbox: &caller.sandbox.id,
        profile: binding.profile_name(),
        host: None,
        port: None,
        transport: None,
        method: None,
        path: None,
        address: None,
        follows: None,
        revision: binding.snapshot.policy.revision(),
    }
}

fn start_of(text: &str, most: usize) -> &str {
    (0..=most).rev().find_map(|end| text.get(..end.min(text.len()))).unwrap_or_default()
}
