//! A permit that is in use on a connection.
//!
//! All work on the connection runs inside [`Lease::while_valid`], which stops it as soon as a reload,
//! an expiry, a limit or the idle timeout ends the lease.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use super::caller::Caller;
use super::context::{Attempt, AuthzContext, Validity};
use super::denial::Refusal;
use super::limiter::ConnectionGuard;
use super::meter::TrafficMeter;
use super::resolver::{HopKind, NextHop, Route};
use super::sandbox::SandboxKind;
use super::snapshot::DrainState;
use super::tunnel_quota::{Slot, TunnelQuota};
use super::upstream_proxy::UpstreamProxy;
use crate::model::{
    CloseReason, Content, DetailedFailure, Reason, RequestError, RequestLine, Target, Via,
};
use crate::policy::{Facts, Injection, Injections};
use crate::wake_filter::WakeFilter;

/// Expiry follows the wall clock, which can jump, so the clock is read at least this often.
const MAX_EXPIRY_WAIT: Duration = Duration::from_secs(30);

pub struct Lease {
    context: Box<AuthzContext>,
    route: Route,
    meter: Arc<TrafficMeter>,
}

/// Describes an open connection, so that a later permit can tell whether it may reuse it.
#[derive(Clone)]
pub struct ConnectionKey {
    pub(super) target: Target,
    pub(super) route: Route,
    pub(super) meter: Arc<TrafficMeter>,
}

/// Creates the attempts for the HTTP requests inside one tunnel.
pub struct TunnelRequests {
    caller: Arc<Caller>,
    via: Via,
    target: Target,
    quota: Arc<TunnelQuota>,
}

impl Lease {
    pub(super) fn new(
        mut context: Box<AuthzContext>,
        route: Route,
        meter: Arc<TrafficMeter>,
    ) -> Self {
        context.address = route.address;
        context.forget_verdict();
        meter.mark_active();
        meter.set_upload_quota(context.limits().upload);
        Self { context, route, meter }
    }

    pub fn target(&self) -> &Target {
        &self.context.attempt.target
    }

    pub fn caller(&self) -> &Caller {
        &self.context.attempt.caller
    }

    pub fn next_hop(&self) -> NextHop {
        self.route.next_hop
    }

    pub fn upstream_proxy(&self) -> Option<&UpstreamProxy> {
        self.context.resolver().upstream_proxy()
    }

    pub fn meter(&self) -> &Arc<TrafficMeter> {
        &self.meter
    }

    pub fn connection_key(&self) -> ConnectionKey {
        ConnectionKey {
            target: self.target().clone(),
            route: self.route,
            meter: self.meter.clone(),
        }
    }

    pub fn acquire_connection(&self) -> Result<ConnectionGuard, Box<Refusal>> {
        self.context.acquire_connection()
    }

    pub fn has_room_for_spares(&self) -> bool {
        self.caller().services.limiter.has_room_for_spares(self.caller().sandbox())
    }

    pub fn is_draining(&self) -> bool {
        self.context.watcher.drain_state() != DrainState::Running
    }

    /// Returns whether the connection would be allowed to carry `content`. Nothing is recorded.
    pub fn would_pass(&self, content: &Content) -> bool {
        let facts = Facts { content: Some(content), ..self.context.facts() };
        self.can_carry(content) && self.context.verdict_on(facts).passes()
    }

    /// An upstream proxy that expects requests must never get raw bytes, even if a reload has since
    /// allowed them to the origin.
    fn can_carry(&self, content: &Content) -> bool {
        self.next_hop().kind != HopKind::ProxyRequests || matches!(content, Content::Http(_))
    }

    pub fn is_inspected(&self) -> bool {
        self.context.binding.profile_or_default().inspects(self.context.facts())
    }

    /// Returns the secrets to add to the request and to mask in its response.
    pub fn injections(&self) -> Injections {
        match &self.context.attempt.request {
            Some(request) if self.next_hop().kind != HopKind::Canary => {
                let profile = self.context.binding.profile_or_default();
                let (sandbox, policy) =
                    (self.caller().sandbox(), &self.context.binding.snapshot.policy);
                let has_id = match &sandbox.kind {
                    SandboxKind::Address(_) => false,
                    SandboxKind::Certificate(names) => {
                        policy.profile_of_certificate(names).is_some()
                    }
                    _ => true,
                };
                let usage: Arc<dyn Send + Sync> = sandbox.usage.clone();
                Injections {
                    target: Some(self.target().clone()),
                    sandbox_id: has_id.then(|| sandbox.id.clone()),
                    is_certificate: matches!(sandbox.kind, SandboxKind::Certificate(_)),
                    policy: Some(policy.clone()),
                    sandbox: Some(Arc::downgrade(&usage)),
                    ..profile.injections(self.target(), request, self.context.now())
                }
            }
            _ => Injections::default(),
        }
    }

    /// Returns whether another request to this target would be allowed and get `injection`. Nothing
    /// is recorded.
    pub fn would_inject(&self, request: &RequestLine, injection: &Arc<Injection>) -> bool {
        let facts = Facts { request: Some(request), ..self.context.facts() };
        let profile = self.context.binding.profile_or_default();
        self.context.verdict_on(facts).passes()
            && profile
                .injections(self.target(), request, self.context.now())
                .added
                .contains(injection)
    }

    /// Judges the first bytes of a tunnel that is to be relayed, and records the verdict.
    pub fn authorize_protocol(&mut self, content: Content) -> Result<(), Box<Refusal>> {
        let can_carry = self.can_carry(&content);
        self.context.attempt.content = Some(content);
        self.context.is_relayed = true;
        self.context.forget_verdict();
        if !can_carry {
            return Err(self.context.deny(Reason::ProtocolMismatch, None));
        }
        self.confirm()
    }

    /// Judges the attempt by the latest snapshot. It is logged as allowed the first time it passes.
    pub fn confirm(&mut self) -> Result<(), Box<Refusal>> {
        self.context.confirm()
    }

    pub fn is_confirmed(&self) -> bool {
        self.context.allow_line.is_some()
    }

    /// Makes this a tunnel of HTTP requests, each of which is authorized and logged separately.
    pub fn carry_requests(&mut self, is_tls: bool) -> TunnelRequests {
        self.context.forget_verdict();
        let Attempt { caller, via, target, content, .. } = &mut self.context.attempt;
        let host = Some(target.host.clone());
        *content = Some(if is_tls { Content::Tls(host) } else { Content::Http(host) });
        let quota = TunnelQuota::new(self.context.slot.take(), self.meter.clone());
        self.context.slot = Some(Slot::Shared(quota.clone()));
        TunnelRequests {
            caller: caller.clone(),
            via: if is_tls { Via::Inspect } else { *via },
            target: target.clone(),
            quota,
        }
    }

    /// Runs `work` until it finishes or the lease ends.
    ///
    /// The caller pins `work`, because a future that is moved into another takes its space twice.
    pub async fn while_valid<T>(
        &mut self,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T, CloseReason> {
        let Attempt { caller, via, target, .. } = &self.context.attempt;
        self.meter.set_last_use(caller, *via, target, self.context.allow_line);
        let wait = self.check()?;
        let meter = self.meter.clone();
        let mut ended = pin!(self.ended(wait));
        // Work that finishes in its first poll needs no timer and no watch, so those start after it.
        let mut wake_filter = None::<WakeFilter>;
        poll_fn(|cx| {
            let mut check = |wake_filter: &WakeFilter, cx: &Context<'_>| {
                wake_filter.poll(cx, |cx| ended.as_mut().poll(cx)).map(Err)
            };
            // The lease is checked first, so that a busy connection cannot delay its revocation.
            if let Some(ended @ Poll::Ready(_)) = wake_filter.as_ref().map(|it| check(it, cx)) {
                return ended;
            }
            match work.as_mut().poll(cx) {
                _ if meter.is_over_quota() => Poll::Ready(Err(CloseReason::Denied)),
                Poll::Pending if wake_filter.is_none() => {
                    check(wake_filter.insert(WakeFilter::new()), cx)
                }
                progress => progress.map(Ok),
            }
        })
        .await
    }

    /// Judges the connection again on each new snapshot and each expiry, until it must close.
    async fn ended(&mut self, mut wait: Duration) -> CloseReason {
        loop {
            match tokio::time::timeout(wait, self.context.watcher.changed()).await {
                Ok(()) => self.context.rebind(),
                Err(_) => self.context.forget_verdict(),
            }
            match self.check() {
                Ok(next) => wait = next,
                Err(reason) => return reason,
            }
        }
    }

    /// Returns why the connection must close, or else how long it may go on if nothing changes.
    fn check(&mut self) -> Result<Duration, CloseReason> {
        let context = &mut self.context;
        let validity = context.validity();
        self.meter.set_upload_quota(context.limits().upload);
        let timeout = context.attempt.caller.idle_timeout();
        let wait = timeout.saturating_sub(self.meter.idle_time(timeout));
        match validity {
            _ if context.binding.snapshot.drain_state == DrainState::Stopping => {
                Err(CloseReason::Shutdown)
            }
            None => Err(CloseReason::Revoked),
            Some(_) if wait.is_zero() => Err(CloseReason::Idle),
            Some(Validity { expires: None }) => Ok(wait),
            Some(Validity { expires: Some(expiry) }) => {
                let remaining = expiry.duration_since(context.now()).unwrap_or_default();
                Ok(wait.min(remaining).min(MAX_EXPIRY_WAIT))
            }
        }
    }

    /// Records a failure, or a denial if a limit is what caused it.
    pub fn fail(&mut self, failure: impl Into<DetailedFailure>) -> Box<Refusal> {
        self.deny_if_over_quota().unwrap_or_else(|| self.context.fail(failure))
    }

    pub fn deny_malformed(&self, error: RequestError) -> Box<Refusal> {
        self.context.deny_malformed(error)
    }

    fn deny_if_over_quota(&self) -> Option<Box<Refusal>> {
        self.meter.take_over_quota().map(|exceeded| self.context.deny_limit(exceeded))
    }

    /// Records the end of the connection. A request inside a tunnel leaves that to the tunnel.
    pub fn close(mut self, reason: CloseReason) {
        self.deny_if_over_quota();
        if self.context.attempt.tunnel.is_none() {
            // A revoked tunnel was never denied anything, so its `close` line is its only one.
            if reason != CloseReason::Revoked {
                self.context.log_if_owed();
            } else {
                self.caller().is_revoked.store(true, Relaxed);
                self.meter.is_revoked.store(true, Relaxed);
            }
            self.context.record_close(reason, &self.meter);
        }
    }
}

impl TunnelRequests {
    pub fn attempt(&self, content: Content, request: RequestLine) -> Attempt {
        self.new_attempt().with_request(content, request)
    }

    /// Records a request that was refused before its method and path could be read.
    pub async fn deny_malformed(&self, error: RequestError) {
        AuthzContext::new(self.new_attempt()).await.deny_malformed(error);
    }

    fn new_attempt(&self) -> Attempt {
        self.quota.note_request();
        let attempt = Attempt::new(self.caller.clone(), self.via, self.target.clone());
        Attempt { tunnel: Some(self.quota.clone()), ..attempt }
    }
}
