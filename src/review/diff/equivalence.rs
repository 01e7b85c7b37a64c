//! Compares the parts of two policies field by field.
//!
//! Each function destructures its input without `..`, so that a new policy key does not compile
//! until it is compared here. Otherwise `diff` would report a change to that key as no change. If
//! the key affects verdicts, `Search::gains` must also try the attempts that it tells apart.

use crate::model::Limit;
use crate::policy::{Injection, Inspection, Limits, Quota, Rule, RuleSet};

/// Returns whether the set has a rule with the same effect as `rule`.
pub fn contains_equivalent(set: &RuleSet, rule: &Rule) -> bool {
    set.matching(&rule.pattern.sample_host()).any(|other| is_same_rule(rule, other))
}

fn is_same_rule(rule: &Rule, other: &Rule) -> bool {
    // The author's note and the position in the file do not affect access.
    let Rule { pattern, ports, networks, protocol, expires, inspection, reason: _, position: _ } =
        rule;
    *pattern == other.pattern
        && *ports == other.ports
        && *networks == other.networks
        && *protocol == other.protocol
        && *expires == other.expires
        && both_absent_or(inspection.as_deref(), other.inspection.as_deref(), is_same_inspection)
}

fn is_same_inspection(inspection: &Inspection, other: &Inspection) -> bool {
    let Inspection { methods, paths, inject } = inspection;
    *methods == other.methods
        && *paths == other.paths
        && both_absent_or(inject.as_ref(), other.inject.as_ref(), is_same_injection)
}

pub fn is_same_injection(injection: &Injection, other: &Injection) -> bool {
    // `secret` is only the policy's name for `source`, so renaming it changes nothing.
    let Injection { header, form, source, secret: _, position: _ } = injection;
    *header == other.header && *form == other.form && *source == other.source
}

fn both_absent_or<T>(left: Option<&T>, right: Option<&T>, is_same: fn(&T, &T) -> bool) -> bool {
    match (left, right) {
        (Some(left), Some(right)) => is_same(left, right),
        (None, None) => true,
        (Some(_), None) | (None, Some(_)) => false,
    }
}

/// Returns the limits under which `to` lets more through than `from`. An absent limit is infinite.
pub fn raised_limits(from: &Limits, to: &Limits) -> Vec<Limit> {
    let Limits { connections, rate, upload } = *from;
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

/// A quota is raised if it allows a larger burst or a higher sustained rate.
fn is_quota_raised(from: Option<Quota>, to: Option<Quota>) -> bool {
    let per_second = |Quota { amount, period }| amount as f64 / period.as_secs_f64();
    match (from, to) {
        (None, _) => false,
        (Some(_), None) => true,
        (Some(from), Some(to)) => to.amount > from.amount || per_second(to) > per_second(from),
    }
}
