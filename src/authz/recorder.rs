//! Where a caller's verdicts go.
//!
//! A client's go to the audit log and the metrics. A probe's go back to the self-test, through the
//! other implementation in `probe`.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::watch;

use super::denial_lines::{DenialLines, LineKind};
use super::snapshot::Snapshot;
use crate::model::Reason;
use crate::policy::{Outcome, ProfileId};
use crate::telemetry::{AuditLog, Event, EventId, Metrics};

pub(super) trait Recorder: Send + Sync {
    fn log(&self, event: Event<'_>) -> EventId;

    /// Records denials of which only the number is known.
    fn log_unseen(&self, sandbox: &str, profile: &str, reason: Reason, count: u64);

    /// Receives every verdict, including those that have no log line, such as an allowed DNS query.
    fn note_outcome(&self, outcome: Outcome);

    /// Returns the metrics that belong to no single profile, if this caller counts in them.
    fn metrics(&self) -> Option<&Metrics>;

    /// Returns false if new traffic must be refused because it could not be recorded.
    fn is_available(&self) -> bool;

    /// Returns true if one sandbox's new traffic must be refused, because the sandbox has nearly
    /// used its share of the log's queue.
    fn is_backlogged(&self, sandbox: &str) -> bool;
}

pub(super) struct AuditRecorder {
    pub audit: Arc<AuditLog>,
    pub metrics: Arc<Metrics>,
    pub is_audit_required: bool,
    pub snapshot: watch::Sender<Arc<Snapshot>>,
    pub denial_lines: DenialLines,
}

impl AuditRecorder {
    /// Counts a refusal against `limits.denial_lines`, and returns whether it gets its own line.
    fn gets_own_line(&self, event: &Event<'_>) -> bool {
        let Some(subject) = event.subject().filter(|_| event.is_refusal()) else { return true };
        let quota = {
            let policy = &self.snapshot.borrow().policy;
            let profile = policy.profile_named(subject.profile);
            profile.unwrap_or_else(|| policy.profile(ProfileId::default())).limits.denial_lines
        };
        let kind = if let Event::Deny { .. } = event { LineKind::Denial } else { LineKind::Other };
        let sandbox = (subject.sandbox, subject.profile);
        quota.is_none_or(|quota| self.denial_lines.try_add(sandbox, kind, quota, Instant::now()))
    }
}

impl Recorder for AuditRecorder {
    fn log(&self, event: Event<'_>) -> EventId {
        if self.gets_own_line(&event) {
            self.audit.record(event)
        } else {
            self.audit.summarize(event)
        }
    }

    fn log_unseen(&self, sandbox: &str, profile: &str, reason: Reason, count: u64) {
        self.audit.summarize_unseen(sandbox, profile, reason, count);
    }

    fn note_outcome(&self, _: Outcome) {}

    fn metrics(&self) -> Option<&Metrics> {
        Some(&self.metrics)
    }

    fn is_available(&self) -> bool {
        !(self.is_audit_required && self.audit.is_failing())
    }

    fn is_backlogged(&self, sandbox: &str) -> bool {
        self.is_audit_required && self.audit.is_backlogged(sandbox)
    }
}
