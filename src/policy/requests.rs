//! The decision on a request to an inspected host.
//!
//! Any rule may admit the connection. But once one allow rule for a host and port speaks of
//! requests, only such rules admit requests there, so that a plain wildcard undoes none of them.

use std::cmp::Reverse;
use std::time::SystemTime;

use super::decide::{Facts, Verdict};
use super::inspection::{Injection, Inspection};
use super::pattern::Pattern;
use super::rule::Rule;
use super::{Mode, Policy, Profile};
use crate::model::{Content, Host, Protocol, Reason, RequestLine, Target};

/// What the proxy does about credentials for one request.
#[derive(Default)]
pub struct Injections {
    /// Those of every rule for the host: their headers are taken out, and their secrets masked.
    pub guarded: Vec<Injection>,
    /// Those of the rules that admit this request, at most one for each header.
    pub added: Vec<Injection>,
}

impl Profile {
    /// Whether connections there must be read, and never only relayed.
    pub fn inspects(&self, facts: Facts<'_>) -> bool {
        self.has_inspection
            && (self.inspecting(facts.target).next().is_some()
                || self.deny_rules_for(facts).any(|rule| rule.inspection.is_some()))
    }

    pub fn injections(
        &self,
        target: &Target,
        request: &RequestLine,
        now: SystemTime,
    ) -> Injections {
        let mut injections = Injections::default();
        let mut admitting = Vec::new();
        for (rule, inspection) in self.inspecting(target) {
            let Some(inject) = &inspection.inject else { continue };
            injections.guarded.push(inject.clone());
            if !rule.is_expired(now) && admits(inspection, request) {
                admitting.push((
                    Reverse(specificity(rule, inspection, request)),
                    &inject.source,
                    &inject.form,
                    inject,
                ));
            }
        }
        admitting.sort_by(|a, b| (a.0, a.1, a.2).cmp(&(b.0, b.1, b.2)));
        for (.., inject) in admitting {
            if injections.added.iter().all(|earlier| earlier.header != inject.header) {
                injections.added.push(inject.clone());
            }
        }
        injections
    }

    /// Narrows a verdict that lets the connection through.
    pub fn decide_request<'p>(
        &'p self,
        mut connection: Verdict<'p>,
        facts: Facts<'_>,
        now: SystemTime,
    ) -> Verdict<'p> {
        if !self.inspects(facts) {
            return connection;
        }
        #[cfg(test)]
        if crate::fault_injection::skips_request() {
            return connection;
        }
        let rules = || self.inspecting(facts.target);
        let live = || rules().filter(|(rule, _)| !rule.is_expired(now));
        // An expiry must not hand the host over to a wider rule.
        if let (Some((rule, _)), None, Verdict::Allow(_)) =
            (rules().next(), live().next(), connection)
        {
            if self.mode == Mode::Enforce {
                return Verdict::Deny(Reason::Expired, Some(rule));
            }
            connection = Verdict::Observe(Reason::Expired);
        }
        let is_nameless = facts.content == Some(&Content::Tls(None))
            && matches!(facts.target.host, Host::Name(_));
        if facts.content == Some(&Content::Opaque) || is_nameless {
            return Verdict::Deny(Reason::ProtocolMismatch, None);
        }
        let (Some(request), Some((first, _))) = (facts.request, live().next()) else {
            return connection;
        };
        if let Some((rule, _)) = live().find(|(_, inspection)| admits(inspection, request)) {
            return Verdict::Allow(rule);
        }
        match live().find(|(_, inspection)| allows_every_reading(inspection, request)) {
            Some((rule, _)) => Verdict::Deny(Reason::MethodNotAllowed, Some(rule)),
            None if live().any(|(_, inspection)| inspection.allows_method(&request.method)) => {
                Verdict::Deny(Reason::PathNotAllowed, Some(first))
            }
            None => Verdict::Deny(Reason::MethodNotAllowed, Some(first)),
        }
    }

    /// The allow rules for a host and port that speak of requests, expired or not.
    pub fn inspecting<'p>(
        &'p self,
        target: &Target,
    ) -> impl Iterator<Item = (&'p Rule, &'p Inspection)> {
        let rules = self.has_inspection.then(|| self.allowing(&target.host)).into_iter().flatten();
        let on_port = rules.filter(|rule| rule.allowed_ports().contains(&target.port));
        on_port.filter_map(|rule| Some((rule, rule.inspection.as_deref()?)))
    }
}

impl Policy {
    pub fn has_inspection(&self) -> bool {
        self.profiles.iter().any(|profile| profile.has_inspection)
    }

    /// A rule that has the proxy end TLS, if there is one.
    pub fn rule_needing_ca(&self) -> Option<&Rule> {
        let mut rules = self.has_inspection().then(|| self.rules()).into_iter().flatten();
        rules.find(|rule| {
            rule.inspection.is_some()
                && rule.allowed_ports().iter().any(|&port| rule.protocol_on(port) != Protocol::Http)
        })
    }
}

fn admits(inspection: &Inspection, request: &RequestLine) -> bool {
    inspection.allows_method(&request.method) && allows_every_reading(inspection, request)
}

fn allows_every_reading(inspection: &Inspection, request: &RequestLine) -> bool {
    inspection.paths.is_empty()
        || request
            .interpretations()
            .is_some_and(|mut all| all.all(|path| inspection.allows_path(path)))
}

/// An exact host beats a wildcard, then the longer host wins, and then the longer path.
fn specificity(
    rule: &Rule,
    inspection: &Inspection,
    request: &RequestLine,
) -> (bool, usize, usize) {
    let matching =
        inspection.paths.iter().filter(|pattern| pattern.matches(request.path().as_bytes()));
    let path = matching.map(|pattern| pattern.as_str().replace('*', "").len()).max().unwrap_or(0);
    match &rule.pattern {
        Pattern::Names(names) => (!names.is_wildcard(), names.labels.len(), path),
        Pattern::Range(range) => (false, range.prefix_len().into(), path),
        Pattern::Any => (false, 0, path),
    }
}
