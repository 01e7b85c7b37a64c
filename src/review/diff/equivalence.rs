//! Compares the parts of two policies field by field.
//!
//! `raised_limits` and `Rule::is_equivalent` destructure their input without `..`, so that a new
//! policy key does not compile until it is compared. Otherwise `diff` would report a change to that
//! key as no change. If the key affects verdicts, `Search::gains` must also try the attempts that it
//! tells apart.

use crate::model::Limit;
use crate::policy::{Limits, Quota, Rule, RuleSet};

/// Returns whether the set has a rule with the same effect as `rule`.
pub fn contains_equivalent(set: &RuleSet, rule: &Rule) -> bool {
    set.matching(&rule.pattern.sample_host()).any(|other| rule.is_equivalent(other))
}

/// Returns the limits under which `to` lets more through than `from`. An absent limit is infinite.
pub fn raised_limits(from: &Limits, to: &Limits) -> Vec<Limit> {
    let Limits { connections, rate, upload, denial_lines: _ } = *from;
    let mut raised = Vec::new();
    if connections.is_some_and(|old| to.connections.is_none_or(|new| new > old)) {
        raised.push(Limit::Connections);
    }
    if is_quota_raised(rate, to.rate) {
        raised.push(Limit::Rate);
    }
    if is_quota_raised(upload, to.upload) {
        raised.push(Limit::Upload);
    }
    raised
}

/// Returns whether `to` gives some denials no line of their own that have one under `from`. This
/// limit is compared the other way round, because lowering it hides what a sandbox does.
pub fn logs_fewer_denials(from: &Limits, to: &Limits) -> bool {
    is_quota_raised(to.denial_lines, from.denial_lines)
}

/// A quota is raised if it allows a larger burst or a higher sustained rate.
fn is_quota_raised(from: Option<Quota>, to: Option<Quota>) -> bool {
    let per_second = |Quota { amount, period }| amount as f64 / period.as_secs_f64();
    match (from, to) {
        (None, _) => false,
        (Some(_), None) => true,
        (Some(from), Some(to)) => to.amount > from.amount || per_second(to) > per_second(from),
    }
}
