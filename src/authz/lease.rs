//! A permit in use, which lasts only as long as the policy agrees.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::capacity::ConnectionGuard;
use super::context::{Attempt, AuthzContext};
use super::identity::Caller;
use super::meter::TrafficMeter;
use super::permit::Route;
use super::refusal::Refusal;
use super::snapshot::DrainState;
use super::upstream_proxy::{Hop, UpstreamProxy};
use crate::model::{
    CloseReason, Content, Failure, Limit, Reason, RequestError, RequestLine, Target, Via,
};
use crate::policy::Injections;
use crate::wake_filter::WakeFilter;

/// Expiry goes by the wall clock, which can jump, so a long wait for it is cut into pieces.
const MAX_EXPIRY_WAIT: Duration = Duration::from_secs(30);

pub struct Lease {
    pub(super) case: AuthzContext,
    pub(super) route: Route,
    pub(super) meter: Arc<TrafficMeter>,
}

impl Lease {
    pub fn target(&self) -> &Target {
        &self.case.attempt.target
    }

    pub fn caller(&self) -> &Caller {
        &self.case.attempt.caller
    }

    pub fn route(&self) -> Route {
        self.route
    }

    pub fn upstream_proxy(&self) -> Option<&UpstreamProxy> {
        self.case.gate.options.upstream_proxy.as_ref()
    }

    pub fn meter(&self) -> &Arc<TrafficMeter> {
        &self.meter
    }

    pub fn berth(&self) -> Result<ConnectionGuard, Box<Refusal>> {
        self.case.berth()
    }

    pub fn is_draining(&self) -> bool {
        self.case.watcher.drain_state() != DrainState::Running
    }

    /// Whether the connection could carry this. Nothing is recorded.
    pub fn would_pass(&self, content: &Content) -> bool {
        self.can_carry(content) && self.case.verdict_on(self.case.address, Some(content)).passes()
    }

    pub fn is_inspected(&self) -> bool {
        self.case.binding.counted_as().inspects(self.case.facts())
    }

    /// None for a probe, which must never carry a secret.
    pub fn injections(&self) -> Injections {
        match &self.case.attempt.request {
            Some(request) if self.case.probe().is_none() => {
                self.case.binding.counted_as().injections(self.target(), request, self.case.now())
            }
            _ => Injections::default(),
        }
    }

    /// Raw bytes must never reach an upstream proxy that awaits requests, even if a reload has
    /// since allowed them to the origin.
    fn can_carry(&self, content: &Content) -> bool {
        self.route.hop != Hop::ProxyRequests || matches!(content, Content::Http(_))
    }

    /// Judges what the connection has turned out to carry. Nothing may be sent before this.
    pub fn screen(&mut self, content: Content) -> Result<(), Box<Refusal>> {
        let can_carry = self.can_carry(&content);
        (self.case.attempt.content, self.case.is_relayed) = (Some(content), true);
        if can_carry { self.confirm() } else { Err(self.case.deny(Reason::ProtocolMismatch, None)) }
    }

    /// Judges the attempt on what is known, and records it as let through.
    pub fn confirm(&mut self) -> Result<(), Box<Refusal>> {
        self.case.confirm()
    }

    pub fn is_confirmed(&self) -> bool {
        self.case.admission.is_some()
    }

    /// Makes this a tunnel of HTTP requests, each of which is admitted and recorded by itself.
    pub fn carry_requests(
        &mut self,
        is_tls: bool,
    ) -> impl Fn(Content, RequestLine) -> Attempt + use<> {
        let Attempt { caller, via, target, content, .. } = &mut self.case.attempt;
        let host = Some(target.host.clone());
        *content = Some(if is_tls { Content::Tls(host) } else { Content::Http(host) });
        // The tunnel and its first request are one to the rate limit.
        caller.sandbox.usage.requests.lock().take_back_one();
        let (caller, via, target, meter) = (
            caller.clone(),
            if is_tls { Via::Inspect } else { *via },
            target.clone(),
            self.meter.clone(),
        );
        move |content, request| Attempt {
            tunnel: Some(meter.clone()),
            has_slot: true,
            ..Attempt::new(caller.clone(), via, target.clone()).of_request(content, request)
        }
    }

    /// Does the work, unless the connection must end first. The caller pins it, since a future
    /// that is moved into another takes up its room twice.
    pub async fn while_valid<T>(
        &mut self,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T, CloseReason> {
        let meter = self.meter.clone();
        let (mut ended, wake_filter) = (pin!(self.ended()), WakeFilter::new());
        poll_fn(|cx| {
            // In this order, so that a busy connection cannot outrun its revocation.
            if let Poll::Ready(reason) = wake_filter.poll(cx, |cx| ended.as_mut().poll(cx)) {
                return Poll::Ready(Err(reason));
            }
            let progress = work.as_mut().poll(cx).map(Ok);
            if meter.is_overrun.load(Relaxed) {
                Poll::Ready(Err(CloseReason::Denied))
            } else {
                progress
            }
        })
        .await
    }

    /// The connection is judged again at each change and each expiry.
    async fn ended(&mut self) -> CloseReason {
        loop {
            self.case.refresh();
            self.meter.follow(&self.case);
            let verdict = self.case.verdict();
            let mut wait =
                self.case.gate.options.idle_timeout.saturating_sub(self.meter.idle_for());
            if self.case.binding.snapshot.drain_state == DrainState::Stopping {
                return CloseReason::Shutdown;
            } else if !verdict.passes() {
                return CloseReason::Revoked;
            } else if wait.is_zero() {
                return CloseReason::Idle;
            }
            let expiries =
                [verdict.rule().and_then(|rule| rule.expires), self.case.attempt.caller.expires()];
            if let Some(expiry) = expiries.into_iter().flatten().min() {
                let left = expiry.duration_since(self.case.now()).unwrap_or_default();
                wait = wait.min(left).min(MAX_EXPIRY_WAIT);
            }
            if tokio::time::timeout(wait, self.case.watcher.changed()).await.is_ok() {
                self.case.watcher.snapshot.mark_changed();
            }
        }
    }

    pub fn fail(&mut self, failure: Failure) -> Box<Refusal> {
        self.deny_overrun().unwrap_or_else(|| self.case.fail(failure))
    }

    /// Records, once, that the upload limit has stopped the connection.
    fn deny_overrun(&self) -> Option<Box<Refusal>> {
        self.meter.is_overrun.swap(false, Relaxed).then(|| {
            let usage = &self.case.attempt.caller.sandbox.usage;
            let excess = usage.upload.lock().excess(Limit::Upload, Instant::now());
            self.case.deny_excess(excess)
        })
    }

    pub fn deny_flaw(&self, flaw: RequestError) -> Box<Refusal> {
        self.case.deny_flaw(flaw)
    }

    /// What was never recorded as let through has no end to record either.
    pub fn close_if_confirmed(self, reason: CloseReason) {
        if self.is_confirmed() {
            self.close(reason);
        }
    }

    /// Records the end, unless a tunnel around this attempt is going to.
    pub fn close(self, reason: CloseReason) {
        self.deny_overrun();
        if self.case.attempt.tunnel.is_none() {
            self.case.record_close(reason, &self.meter);
        }
    }
}
