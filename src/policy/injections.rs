//! Chooses the secrets to inject into an allowed request.
//!
//! `proxy::inject` then reads the secrets, adds them to the request and masks the response.

use std::cmp::Reverse;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use super::compiled::{Policy, Profile};
use super::inspection::{Injection, Inspection};
use super::pattern::Pattern;
use super::rule::Rule;
use crate::model::{RequestLine, Target};

/// The injections that concern one request.
#[derive(Default)]
pub struct Injections {
    /// The injections of every rule for the host and port, whether or not it allows this request.
    /// The proxy removes the client's copies of their headers and parameters, and masks their
    /// secrets.
    pub masked: Vec<Arc<Injection>>,
    /// The injections to apply: at most one for each header or parameter, from the rules that allow
    /// this request.
    pub added: Vec<Arc<Injection>>,
    /// Where the request goes. A provider's `hosts` must have it.
    pub target: Option<Target>,
    /// The id for `{sandbox}`. An address, or a certificate that no profile lists, has none.
    pub sandbox_id: Option<Arc<str>>,
    /// Whether the id is a name in a client certificate, which a CA chose and the operator did not.
    pub is_certificate: bool,
    /// The policy that allowed the request. No id may lead to the file of another of its secrets.
    pub policy: Option<Arc<Policy>>,
    /// A value that lives as long as the sandbox. Unlike the id, it is never another sandbox's.
    pub sandbox: Option<Weak<dyn Send + Sync>>,
}

/// How specific a rule is. The fields are compared in order, and the greatest value wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Specificity {
    is_exact_host: bool,
    /// The length of the name, or the prefix length of the range.
    host_len: usize,
    /// The length of the longest matching path or repository pattern, without its wildcards.
    path_len: usize,
}

impl Profile {
    pub fn injections(
        &self,
        target: &Target,
        request: &RequestLine,
        now: SystemTime,
    ) -> Injections {
        let mut injections = Injections::default();
        let mut candidates = Vec::new();
        for (rule, inspection) in self.inspecting_rules(target) {
            let Some(inject) = &inspection.inject else { continue };
            injections.masked.push(inject.clone());
            if !rule.is_expired(now) && inspection.allows(request) {
                candidates.push((specificity(rule, inspection, request), inject));
            }
        }
        // Ties are broken by content, so that the order of the rules never matters.
        candidates.sort_by_key(|&(specificity, inject)| {
            (Reverse(specificity), &inject.source, inject.placement.sort_key())
        });
        for (_, inject) in candidates {
            if !injections.added.iter().any(|it| it.placement.conflicts_with(&inject.placement)) {
                injections.added.push(inject.clone());
            }
        }
        injections
    }
}

fn specificity(rule: &Rule, inspection: &Inspection, request: &RequestLine) -> Specificity {
    let matching =
        inspection.paths.iter().filter(|pattern| pattern.matches(request.path().as_bytes()));
    let repositories = inspection.git.iter().flat_map(|git| &git.repositories);
    let repositories = repositories
        .filter(|pattern| request.git().is_some_and(|it| pattern.matches(&it.repository, "")));
    let patterns = matching.map(|it| it.as_str()).chain(repositories.map(|it| it.as_str()));
    let path_len = patterns.map(|pattern| pattern.replace('*', "").len()).max().unwrap_or(0);
    let (is_exact_host, host_len) = match &rule.pattern {
        Pattern::NamePattern(names) => (!names.is_wildcard(), names.labels.len()),
        Pattern::Range(range) => (false, range.prefix_len().into()),
        Pattern::Any => (false, 0),
    };
    Specificity { is_exact_host, host_len, path_len }
}
