//! The state of one attempt, from its first verdict to its last log line.
//!
//! More becomes known as the attempt goes on: the address, then the first bytes. The policy can also
//! change. [`AuthzContext`] judges whatever is known by the latest snapshot, and records the result.
//! `Permit` and `Lease` each wrap one, and expose only what is safe at their stage.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use super::caller::{Caller, ProfileBinding};
use super::denial::{self, DenialDetails, Refusal};
use super::limiter::{ConnectionGuard, Side};
use super::meter::TrafficMeter;
use super::quota::LimitExceeded;
use super::recorder::Recorder;
use super::resolver::Resolver;
use super::snapshot::SnapshotWatcher;
use super::tunnel_quota::{Slot, TunnelQuota};
use crate::model::{
    Address, CloseReason, Content, Decision, DetailedFailure, Host, Reason, RequestError,
    RequestLine, Target, Via,
};
use crate::policy::{Advice, Checkpoint, Facts, Limits, Opening, Rule, Verdict};
use crate::telemetry::{Event, EventId, GitFields, Subject};

/// The name at which the proxy itself answers sandboxes, on port 80.
pub const LOCAL_API_HOST: &str = "sandgate.internal";

/// The log keeps this much of a method and of a path.
const MAX_METHOD_LEN: usize = 32;
const MAX_PATH_LEN: usize = 512;

/// A connection, request or DNS query that a client asks for.
pub struct Attempt {
    pub caller: Arc<Caller>,
    pub via: Via,
    pub target: Target,
    /// For a tunnel, this is `None` until the client's first bytes have been read.
    pub(super) content: Option<Content>,
    pub(super) request: Option<RequestLine>,
    /// The tunnel that this request was sent in, if any.
    pub(super) tunnel: Option<Arc<TunnelQuota>>,
}

pub(super) struct AuthzContext {
    pub attempt: Attempt,
    pub binding: ProfileBinding,
    pub watcher: SnapshotWatcher,
    /// The address that was reached or refused.
    pub address: Option<Address>,
    /// The id of the `allow` or `observe` line, once it has been written.
    pub allow_line: Option<EventId>,
    pub slot: Option<Slot>,
    /// The attempt may have caused a lookup or a dial, and has no line in the audit log yet.
    owes_line: AtomicBool,
    /// The bytes are relayed unread, so the connection must close if its host becomes inspected.
    pub is_relayed: bool,
    /// This is set if the last verdict on all the facts passed, until they or the snapshot change.
    validity: Option<Validity>,
}

/// How long a verdict that passes holds, if no new snapshot comes.
#[derive(Clone, Copy)]
pub(super) struct Validity {
    /// When the caller's credential or a rule for the host next expires.
    pub expires: Option<SystemTime>,
}

impl Attempt {
    /// Creates an attempt of which only the destination is known.
    pub fn new(caller: Arc<Caller>, via: Via, target: Target) -> Self {
        Self { caller, via, target, content: None, request: None, tunnel: None }
    }

    pub fn with_request(self, content: Content, request: RequestLine) -> Self {
        Self { content: Some(content), request: Some(request), ..self }
    }

    pub fn is_for_local_api(&self) -> bool {
        self.target.port == 80
            && matches!(&self.target.host, Host::Name(name) if name.as_str() == LOCAL_API_HOST)
    }
}

/// Judging. Nothing in this block is recorded.
impl AuthzContext {
    /// Waits until the first policy is installed. The result is boxed, because it is large and moves
    /// through many futures.
    pub async fn new(attempt: Attempt) -> Box<Self> {
        // The watcher exists before the first verdict, so that no change can be missed.
        let mut watcher = attempt.caller.watch();
        let binding = ProfileBinding::when_started(&attempt.caller, &mut watcher).await;
        Box::new(Self {
            attempt,
            binding,
            watcher,
            address: None,
            allow_line: None,
            slot: None,
            owes_line: AtomicBool::new(false),
            is_relayed: false,
            validity: None,
        })
    }

    /// Moves to the latest snapshot, if there is a new one.
    pub fn refresh(&mut self) {
        if self.watcher.has_changed() {
            self.rebind();
        }
    }

    pub fn rebind(&mut self) {
        self.binding = ProfileBinding::current(&self.attempt.caller, &mut self.watcher);
        self.forget_verdict();
    }

    /// Makes `validity` judge again. Call this whenever a lease's facts change.
    pub fn forget_verdict(&mut self) {
        self.validity = None;
    }

    /// Returns `None` if the latest snapshot denies the attempt. It is judged again only if the last
    /// verdict no longer holds.
    pub fn validity(&mut self) -> Option<Validity> {
        self.refresh();
        let holds = |it: Validity| it.expires.is_none_or(|expiry| self.now() < expiry);
        if !self.validity.is_some_and(holds) {
            self.validity = self.verdict_and_validity().1;
        }
        self.validity
    }

    fn verdict_and_validity(&self) -> (Verdict<'_>, Option<Validity>) {
        // The time is read first, so that a rule which expires during the verdict is not missed.
        let (now, verdict) = (self.now(), self.verdict());
        // One rule can allow the address and another the request, so the verdict's rule is not enough.
        let of_rules =
            self.binding.profile_or_default().next_expiry(&self.attempt.target.host, now);
        let expires = of_rules.into_iter().chain(self.attempt.caller.credential_expiry()).min();
        (verdict, verdict.passes().then_some(Validity { expires }))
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

    /// Judges everything that is known by now.
    pub fn verdict(&self) -> Verdict<'_> {
        self.verdict_on(self.facts())
    }

    /// Judges only what may be judged at `checkpoint`, with `address` as the resolved address.
    pub fn verdict_at(&self, checkpoint: Checkpoint, address: Option<Address>) -> Verdict<'_> {
        let opening =
            if self.attempt.request.is_some() { Opening::Request } else { Opening::Tunnel };
        self.verdict_on(Facts { address, ..self.facts() }.known_at(checkpoint, opening))
    }

    pub fn verdict_on(&self, facts: Facts<'_>) -> Verdict<'_> {
        #[cfg(test)]
        if crate::fault_injection::skips_check(self.attempt.via, facts.content)
            || (crate::fault_injection::grant_opens_all() && !self.binding.access.grants.is_empty())
        {
            return Verdict::Observe(Reason::NotListed);
        }
        let profile = match self.binding.profile(&self.attempt.caller) {
            Ok(profile) => profile,
            Err(reason) => return Verdict::Deny(reason, None),
        };
        let verdict = profile.decide(facts, self.now());
        if verdict.passes() && self.is_relayed && profile.inspects(facts) {
            return Verdict::Deny(Reason::ProtocolMismatch, None);
        }
        match verdict {
            Verdict::Deny(Reason::NotListed | Reason::PrivateAddress, _) if self.is_stale() => {
                Verdict::Deny(Reason::StaleAddress, None)
            }
            verdict => verdict,
        }
    }

    /// Returns whether the client dialled a synthetic address that stands for no name.
    fn is_stale(&self) -> bool {
        let Attempt { caller, via, target, .. } = &self.attempt;
        *via == Via::Transparent
            && !caller.is_probe()
            && matches!(target.host, Host::Ip(ip) if caller.is_fake_ip(ip))
    }

    fn is_for_proxy(&self) -> bool {
        let Target { host, port } = &self.attempt.target;
        let socket = self.facts().known_address().map(|address| (address.ip(), *port).into());
        socket.is_some_and(|socket| self.resolver().is_own_listener(socket))
            || matches!(host, Host::Name(name) if name.as_str() == LOCAL_API_HOST)
    }

    pub fn now(&self) -> SystemTime {
        self.binding.snapshot.now()
    }

    pub fn limits(&self) -> Limits {
        self.attempt.caller.services.limiter.profile_limits(self.binding.profile_or_default())
    }

    pub fn resolver(&self) -> &dyn Resolver {
        &*self.attempt.caller.services.resolver
    }

    pub fn recorder(&self) -> &dyn Recorder {
        &*self.attempt.caller.services.recorder
    }
}

/// Recording. Every audit line about an attempt is written from this block.
impl AuthzContext {
    /// From this call on, the attempt gets a line in the audit log however it ends.
    pub fn log_on_any_outcome(&self) {
        self.owes_line.store(true, Relaxed);
    }

    /// Logs the verdict of an attempt that is ending without a line, because its client has left or
    /// has sent nothing. A tunnel of requests needs none if one of its requests has one.
    pub fn log_if_owed(&mut self) {
        let has_requests = matches!(&self.slot, Some(Slot::Shared(quota)) if quota.has_requests());
        if self.owes_line.load(Relaxed) && !has_requests {
            let _ = self.confirm();
        }
    }

    /// Judges the attempt by the latest snapshot. It is logged as allowed the first time it passes.
    pub fn confirm(&mut self) -> Result<(), Box<Refusal>> {
        self.refresh();
        self.forget_verdict();
        let (verdict, validity) = self.verdict_and_validity();
        let (decision, event) = match verdict {
            Verdict::Deny(reason, rule) => return Err(self.deny(reason, rule)),
            _ if self.allow_line.is_some() => return Ok(()),
            Verdict::Allow(rule) => {
                let (source, grant) = (self.binding.snapshot.policy.source_of(rule), rule.grant);
                (Decision::Allow, Event::Allow { subject: self.subject(), rule, source, grant })
            }
            Verdict::Observe(reason) => {
                (Decision::Observe, Event::Observe { subject: self.subject(), reason })
            }
        };
        self.recorder().note_outcome(verdict.outcome());
        self.count(decision);
        self.owes_line.store(false, Relaxed);
        self.allow_line = Some(self.recorder().log(event));
        self.validity = validity;
        Ok(())
    }

    /// Records a denial if that is the verdict. A verdict that passes is not recorded.
    pub fn require(&self, verdict: Verdict<'_>) -> Result<(), Box<Refusal>> {
        match verdict {
            Verdict::Deny(reason, rule) => Err(self.deny(reason, rule)),
            Verdict::Allow(_) | Verdict::Observe(_) => Ok(()),
        }
    }

    /// Counts a new connection to the origin against the proxy's connection limits.
    pub fn acquire_connection(&self) -> Result<ConnectionGuard, Box<Refusal>> {
        let caller = &self.attempt.caller;
        let guard = caller.services.limiter.acquire(&caller.sandbox, Side::Origin, || None);
        guard.map_err(|exceeded| self.deny_limit(exceeded))
    }

    pub fn deny(&self, reason: Reason, rule: Option<&Rule>) -> Box<Refusal> {
        let server_name = match &self.attempt.content {
            Some(Content::Tls(name)) if reason == Reason::SniMismatch => name.as_ref(),
            _ => None,
        };
        let advice = Advice {
            reason,
            rule,
            facts: self.facts(),
            has_port: self.attempt.via != Via::Dns,
            is_proxy: self.is_for_proxy(),
            is_fake_ip: matches!(self.attempt.target.host, Host::Ip(ip) if self.resolver().is_fake_ip(ip)),
            outer_range: self.resolver().outer_range(),
            policy: &self.binding.snapshot.policy,
            profile: self.binding.profile_or_default(),
            profile_name: self.binding.profile_name(),
            now: self.now(),
        };
        let details = DenialDetails::new(reason, advice.summary());
        let remedy = advice.remedy().map(|mut remedy| {
            remedy.insert_str(0, &self.how_to_request(reason));
            remedy
        });
        let advice = Some(&advice);
        self.deny_with(DenialDetails { remedy, advice, rule, server_name, ..details })
    }

    /// Returns a paragraph on asking for a grant, or nothing if no grant could lift this denial.
    fn how_to_request(&self, reason: Reason) -> String {
        let profile = self.binding.profile_or_default();
        let Attempt { target, via, content, .. } = &self.attempt;
        let could_help = profile.grants.is_some()
            && self.binding.snapshot.admission.takes_requests
            && matches!(reason, Reason::NotListed | Reason::PortNotAllowed | Reason::Expired)
            && !matches!(content, Some(Content::Datagram | Content::Query(_)));
        let port = (*via != Via::Dns).then_some(target.port);
        let rule = could_help.then(|| profile.rule_to_request(&target.host, port, self.now()));
        let Some(rule) = rule.flatten() else { return String::new() };
        format!(
            "You can ask an operator to allow it for a while, and try again once that is approved:\n\n  \
             curl http://{LOCAL_API_HOST}/requests -d '{{\"rule\": \"{rule}\", \"reason\": \"WHY\"}}'\n\n"
        )
    }

    pub fn deny_malformed(&self, error: RequestError) -> Box<Refusal> {
        self.deny_with(DenialDetails::malformed(error))
    }

    pub fn deny_limit(&self, exceeded: LimitExceeded) -> Box<Refusal> {
        self.deny_with(DenialDetails::limit_exceeded(exceeded, self.binding.profile_or_default()))
    }

    fn deny_with(&self, details: DenialDetails<'_>) -> Box<Refusal> {
        self.owes_line.store(false, Relaxed);
        denial::deny(&self.attempt.caller, &self.binding, self.subject(), details)
    }

    pub fn fail(&mut self, failure: impl Into<DetailedFailure>) -> Box<Refusal> {
        // An attempt that only observe mode lets through is logged as such even if it then fails,
        // because `learn` needs to see it.
        if matches!(self.verdict(), Verdict::Observe(_))
            && let Err(denial) = self.confirm()
        {
            return denial;
        }
        self.owes_line.store(false, Relaxed);
        self.count(Decision::Error);
        denial::fail(&self.attempt.caller, self.subject(), &self.attempt.target, &failure.into())
    }

    pub fn record_dns_search(&self, reason: Reason) {
        if let Some(metrics) = self.recorder().metrics() {
            metrics.dns_searches.inc();
        }
        self.recorder().log(Event::DnsSearch { subject: self.subject(), reason });
    }

    pub fn record_close(&self, reason: CloseReason, meter: &TrafficMeter) {
        self.owes_line.store(false, Relaxed);
        self.recorder().log(Event::Close {
            subject: self.subject(),
            reason,
            bytes_up: meter.bytes_up(),
            bytes_down: meter.bytes_down(),
            duration_ms: meter.age().as_millis(),
        });
    }

    fn count(&self, decision: Decision) {
        if let Some(metrics) = self.binding.metrics() {
            metrics.count(self.attempt.via, decision);
        }
    }

    fn subject(&self) -> Subject<'_> {
        let Attempt { caller, via, target, content, request, .. } = &self.attempt;
        let request = request.as_ref();
        Subject {
            host: Some(&target.host),
            port: (*via != Via::Dns).then_some(target.port),
            transport: (*content == Some(Content::Datagram)).then_some("udp"),
            record_type: content.as_ref().and_then(Content::record_kind),
            method: request.map(|request| truncate(request.method.as_str(), MAX_METHOD_LEN)),
            path: request.map(|request| truncate(request.path(), MAX_PATH_LEN)),
            git: request.and_then(RequestLine::git).as_ref().map(GitFields::of),
            address: self.address.map(Address::ip),
            follows: self.allow_line,
            ..denial::caller_subject(caller, &self.binding, *via)
        }
    }
}

/// An attempt can be cancelled at any `await`, for example when an HTTP/2 client disconnects.
impl Drop for AuthzContext {
    fn drop(&mut self) {
        self.log_if_owed();
    }
}

fn truncate(text: &str, max_len: usize) -> &str {
    (0..=max_len.min(text.len())).rev().find_map(|end| text.get(..end)).unwrap_or_default()
}
