//! Tools that read a policy or an audit log.

mod address_ranges;
mod audit_record;
pub mod diff;
mod draft;
pub mod import;
mod learn;
mod lint;
mod name_sets;
mod replay;

pub use audit_record::AuditRecord;
pub use learn::Learner;
pub use replay::{Impact, Replay};

#[cfg(test)]
mod tests;
