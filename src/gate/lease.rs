//! A permit in use, which lasts only as long as the policy agrees.

use std::sync::Arc;
use std::time::Duration;

use super::case::Case;
use super::{Attempt, Flow, Life, Refusal, RequestLine, Route};
use crate::model::{CloseReason, Content, Failure, Flaw, Target};

/// Expiry goes by the wall clock, which can jump, so a long wait for it is cut into pieces.
const MAX_EXPIRY_WAIT: Duration = Duration::from_secs(30);

pub struct Lease {
    pub(super) case: Case,
    pub(super) route: Route,
    pub(super) flow: Arc<Flow>,
    pub(super) is_inside_tunnel: bool,
}

impl Lease {
    pub fn target(&self) -> &Target {
        &self.case.attempt.target
    }

    pub fn route(&self) -> Route {
        self.route
    }

    pub fn flow(&self) -> &Arc<Flow> {
        &self.flow
    }

    pub fn is_draining(&self) -> bool {
        self.case.bulletin.life() != Life::Running
    }

    /// Whether the connection could carry this. Nothing is recorded.
    pub fn would_pass(&self, content: &Content) -> bool {
        self.case.verdict_on(self.case.address, Some(content)).passes()
    }

    /// Judges what the connection has turned out to carry. Nothing may be sent before this.
    pub fn screen(&mut self, content: Content) -> Result<(), Box<Refusal>> {
        self.case.attempt.content = Some(content);
        self.confirm()
    }

    /// Judges the attempt on what is known, and records it as let through.
    pub fn confirm(&mut self) -> Result<(), Box<Refusal>> {
        self.case.confirm()
    }

    pub fn is_confirmed(&self) -> bool {
        self.case.admission.is_some()
    }

    /// Makes this a tunnel of HTTP requests, each of which is admitted and recorded by itself.
    pub fn carry_requests(&mut self) -> impl Fn(Content, RequestLine) -> Attempt + use<> {
        let Attempt { caller, via, target, content, .. } = &mut self.case.attempt;
        *content = Some(Content::Http(Some(target.host.clone())));
        let (caller, via, target) = (caller.clone(), *via, target.clone());
        move |content, request| Attempt {
            caller: caller.clone(),
            via,
            target: target.clone(),
            content: Some(content),
            request: Some(request),
        }
    }

    /// Does the work, unless the connection must end first.
    pub async fn while_valid<T>(
        &mut self,
        work: impl Future<Output = T>,
    ) -> Result<T, CloseReason> {
        tokio::select! {
            // In this order, so that a busy connection cannot outrun its revocation.
            biased;
            reason = self.ended() => Err(reason),
            done = work => Ok(done),
        }
    }

    /// The connection is judged again at each change and each expiry.
    async fn ended(&mut self) -> CloseReason {
        loop {
            self.case.refresh();
            let verdict = self.case.verdict();
            let mut wait = self.case.gate.idle_timeout.saturating_sub(self.flow.idle_for());
            if self.case.footing.standing.life == Life::Stopping {
                return CloseReason::Shutdown;
            } else if !verdict.passes() {
                return CloseReason::Revoked;
            } else if wait.is_zero() {
                return CloseReason::Idle;
            }
            if let Some(expiry) = verdict.rule().and_then(|rule| rule.expires) {
                let left = expiry.duration_since(self.case.now()).unwrap_or_default();
                wait = wait.min(left).min(MAX_EXPIRY_WAIT);
            }
            if tokio::time::timeout(wait, self.case.bulletin.changed()).await.is_ok() {
                self.case.bulletin.0.mark_changed();
            }
        }
    }

    pub fn fail(&mut self, failure: Failure) -> Box<Refusal> {
        self.case.fail(failure)
    }

    pub fn deny_flaw(&self, flaw: Flaw) -> Box<Refusal> {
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
        if !self.is_inside_tunnel {
            self.case.record_close(reason, &self.flow);
        }
    }
}
