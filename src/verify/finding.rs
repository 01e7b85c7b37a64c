//! The result of a check or of one of its probes, and the rules for combining several results.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[derive(strum::Display, strum::IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Grade {
    Pass,
    Fail,
    /// The check was inconclusive. For the exit status, this counts as a failure.
    Unknown,
}

#[derive(Clone)]
pub struct Finding {
    pub grade: Grade,
    /// What was observed, in words for the user.
    pub evidence: String,
}

impl Finding {
    pub fn pass(evidence: impl Into<String>) -> Self {
        Self { grade: Grade::Pass, evidence: evidence.into() }
    }

    pub fn fail(evidence: impl Into<String>) -> Self {
        Self { grade: Grade::Fail, evidence: evidence.into() }
    }

    pub fn unknown(evidence: impl Into<String>) -> Self {
        Self { grade: Grade::Unknown, evidence: evidence.into() }
    }

    /// Returns a failure that lists the items in `found`, or a pass if there are none.
    pub fn fail_if_found(mut found: Vec<String>, pass_evidence: &str) -> Self {
        if found.is_empty() {
            return Self::pass(pass_evidence);
        }
        found.sort();
        found.dedup();
        Self::fail(format!("found {}", found.join(", ")))
    }

    /// Returns the worst grade among `findings`, with the evidence of each finding that has it.
    pub fn worst(findings: impl IntoIterator<Item = Self>) -> Self {
        let findings: Vec<_> = findings.into_iter().collect();
        for grade in [Grade::Fail, Grade::Unknown, Grade::Pass] {
            let mut evidence = Vec::new();
            for finding in findings.iter().filter(|finding| finding.grade == grade) {
                if !evidence.contains(&finding.evidence.as_str()) {
                    evidence.push(finding.evidence.as_str());
                }
            }
            if !evidence.is_empty() {
                return Self { grade, evidence: evidence.join("; ") };
            }
        }
        Self::unknown("there was nothing to test")
    }

    pub fn is_pass(&self) -> bool {
        self.grade == Grade::Pass
    }
}
