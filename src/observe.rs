//! What the proxy tells its operators: the audit log, metrics and diagnostics.

mod audit;
pub mod console;
mod denied_hosts;
mod event;
mod metrics;
mod spool;
mod terminal;

pub use audit::{Audit, Tap, append_to};
pub use event::{
    Event, EventId, PolicyChange, PolicyResult, SandboxChange, SandboxResult, Selftest, Stage,
    Subject, TestResult, Time,
};
pub use metrics::{Metrics, ProfileMeters};
