//! What the proxy tells its operators: the audit log, metrics and diagnostics.

mod audit;
pub mod console;
mod denied_hosts;
mod event;
mod git_metrics;
mod log_writer;
mod metrics;
mod reader;
mod terminal;

pub use audit::{AuditLog, EventObserver, append_to};
pub use event::{
    Event, EventId, FirewallResult, PolicyChange, PolicyResult, SandboxChange, SandboxResult,
    Selftest, Stage, Subject, TestResult, Time,
};
pub use git_metrics::{FetchResult, GitMetrics};
pub use metrics::{FirewallMetrics, Metrics, ProfileMetrics};
pub use reader::{LineCounts, read_log};
pub use terminal::printable;
