//! Where a caller's verdicts go.
//!
//! A client's go to the audit log and the metrics. A probe's go back to the self-test, through the
//! other implementation in `probe`.

use std::sync::Arc;

use crate::policy::Outcome;
use crate::telemetry::{AuditLog, Event, EventId, Metrics};

pub(super) trait Recorder: Send + Sync {
    fn log(&self, event: Event<'_>) -> EventId;

    /// Receives every verdict, including those that have no log line, such as an allowed DNS query.
    fn note_outcome(&self, outcome: Outcome);

    /// Returns the metrics that belong to no single profile, if this caller counts in them.
    fn metrics(&self) -> Option<&Metrics>;

    /// Returns false if new traffic must be refused because it could not be recorded.
    fn is_available(&self) -> bool;
}

pub(super) struct AuditRecorder {
    pub audit: Arc<AuditLog>,
    pub metrics: Arc<Metrics>,
    pub is_audit_required: bool,
}

impl Recorder for AuditRecorder {
    fn log(&self, event: Event<'_>) -> EventId {
        self.audit.record(event)
    }

    fn note_outcome(&self, _: Outcome) {}

    fn metrics(&self) -> Option<&Metrics> {
        Some(&self.metrics)
    }

    fn is_available(&self) -> bool {
        !(self.is_audit_required && self.audit.is_failing())
    }
}
