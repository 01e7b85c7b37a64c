//! A policy's own `tests`.

use std::time::SystemTime;

use super::finding::Position;
use super::{Facts, Finding, Findings, Policy, ProfileId, Severity, Verdict};
use crate::model::{Reason, Target};

/// One host in an entry of `tests`.
#[derive(Clone, Debug)]
pub struct Expectation {
    pub profile: ProfileId,
    pub target: Target,
    pub(super) is_allowed: bool,
    pub(super) position: Position,
}

impl Policy {
    /// Runs the policy's tests. Returns their failures, and the warnings from compiling it.
    pub fn check(&self, now: SystemTime) -> Findings {
        // Tests describe the files, so a flag that opens more does not fail them.
        let written = self.unamended.as_deref().unwrap_or(self);
        let failures = self.expectations.iter().filter_map(|test| test.run(written, now));
        Findings(failures.chain(self.warnings.iter().cloned()).collect())
    }
}

impl Expectation {
    /// Tests describe the lists, so what `observe` mode lets through counts as denied.
    fn run(&self, policy: &Policy, now: SystemTime) -> Option<Finding> {
        let profile = policy.profile(self.profile);
        let (name, target) = (&profile.name, &self.target);
        let (severity, outcome) = match profile.decide(Facts::of(target), now) {
            Verdict::Allow(_) if self.is_allowed => return None,
            Verdict::Allow(rule) => (
                Severity::Error,
                format!("allows {target}, by `{rule}` at {}", policy.origin(rule)),
            ),
            _ if !self.is_allowed => return None,
            // The calendar must not turn a policy that passed into one that cannot start.
            Verdict::Observe(Reason::Expired) | Verdict::Deny(Reason::Expired, _) => {
                (Severity::Warning, format!("no longer allows {target}, whose rule has expired"))
            }
            Verdict::Observe(reason) | Verdict::Deny(reason, _) => {
                (Severity::Error, format!("does not allow {target} ({reason})"))
            }
        };
        let message = format!("test failed: profile {name} {outcome}: change the rule or the test");
        Some(self.position.problem(message).into_finding(severity, &policy.sources))
    }
}
