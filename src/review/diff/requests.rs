//! The part of the search that is about methods, paths and secrets.
//!
//! Examples do not stand for all of a glob as typical names do for a wildcard. So where they show
//! no gain, one is still taken to be possible unless the lists themselves rule it out.

use std::collections::BTreeSet;

use super::search::Search;
use crate::model::{Host, RequestLine, Target};
use crate::policy::{Facts, Injection, Inspection, Rule};

/// Stands for the methods, and the parts of a path, that no rule names.
const ANYTHING: &str = "~~~~~~~~";

impl Search<'_> {
    /// The requests worth trying on a destination.
    pub(super) fn requests(&self, facts: Facts<'_>) -> Vec<Option<RequestLine>> {
        let (mut methods, mut paths) = (BTreeSet::from([ANYTHING]), BTreeSet::new());
        for side in [self.from, self.to].into_iter().filter(|side| side.has_inspection) {
            let denying = side.deny_rules_for(facts).filter_map(|rule| rule.inspection.as_deref());
            for inspection in side.inspecting(facts.target).map(|(_, it)| it).chain(denying) {
                methods.extend(inspection.methods.iter().map(http::Method::as_str));
                paths.extend(
                    inspection.paths.iter().filter_map(|path| path.examples(ANYTHING)).flatten(),
                );
                paths.insert(format!("/{}", [ANYTHING; 12].join("/")));
            }
        }
        let all = methods
            .iter()
            .flat_map(|method| paths.iter().filter_map(|path| RequestLine::parse(method, path)));
        all.map(Some).chain([None]).collect()
    }

    /// The rule's injection, unless `from` sent that secret to all the same places.
    pub fn new_destination<'r>(&self, rule: &'r Rule) -> Option<&'r Injection> {
        let inspection = rule.inspection.as_deref().filter(|_| self.is_alive(rule))?;
        let inject = inspection.inject.as_ref()?;
        let was_sent = self.was_allowed(rule, |old| {
            old.inject.as_ref() == Some(inject) && old.includes(inspection)
        });
        (!was_sent).then_some(inject)
    }

    /// Whether a new allow rule has paths whose examples prove nothing.
    pub fn may_admit_more(&self, rule: &Rule) -> bool {
        let Some(inspection) = rule.inspection.as_deref().filter(|_| self.is_alive(rule)) else {
            return false;
        };
        inspection.paths.iter().any(|path| path.examples(ANYTHING).is_none())
            && !self.was_allowed(rule, |old| old.includes(inspection))
    }

    /// Whether a deny rule with paths has gone, and left none that lists them too.
    pub(super) fn may_deny_less(&self, rule: &Rule) -> bool {
        let Some(inspection) = rule.inspection.as_deref().filter(|it| !it.paths.is_empty()) else {
            return false;
        };
        !self.to.deny_rules().any(|kept| {
            kept.pattern.includes(&rule.pattern)
                && (kept.ports.is_empty() || kept.ports == rule.ports)
                && kept.inspection.as_ref().is_none_or(|kept| kept.includes(inspection))
        })
    }

    /// Whether it has neither expired nor been denied outright.
    fn is_alive(&self, rule: &Rule) -> bool {
        let is_open = |host: &Host| {
            let mut targets =
                rule.allowed_ports().iter().map(|&port| Target { host: host.clone(), port });
            targets.any(|target| self.to.denying(Facts::of(&target)).is_none())
        };
        !rule.is_expired(self.now) && self.hosts_of(&rule.pattern).iter().any(is_open)
    }

    /// Whether, on each of the rule's ports and for as long, `from` has a rule that fits.
    fn was_allowed(&self, rule: &Rule, fits: impl Fn(&Inspection) -> bool) -> bool {
        let host = rule.pattern.typical_host();
        rule.allowed_ports().iter().all(|port| {
            self.from.allowing(&host).any(|old| {
                old.pattern.includes(&rule.pattern)
                    && old.allowed_ports().contains(port)
                    && old.expires.is_none_or(|end| rule.expires.is_some_and(|new| new <= end))
                    && old.inspection.as_deref().is_some_and(&fits)
            })
        })
    }
}
