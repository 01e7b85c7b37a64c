//! From policy text to verdicts. Pure: time is an argument, and files arrive already read.

mod advice;
mod compile;
mod decide;
mod document;
mod finding;
mod index;
mod inspection;
mod limits;
mod overrides;
mod pattern;
mod prefix;
pub mod reference;
mod requests;
mod rule;
mod suffix;
mod test_cases;
pub mod yaml;

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

pub use advice::Advice;
pub use compile::locate;
pub use decide::{Facts, Outcome, Verdict, denial_reason};
pub use document::{is_profile_name, parse_method};
pub use finding::{Finding, Findings, Position, Problem, Severity, Source};
pub use index::RuleSet;
pub use inspection::{Form, Injection, Inspection, SecretSource};
pub use limits::{Limits, Quota};
pub use overrides::FlagOverrides;
pub use pattern::{NameScope, Names, Pattern};
use prefix::PrefixMap;
pub use requests::Injections;
pub use rule::Rule;
pub use suffix::{SharedSuffix, has_public_suffix, shared_suffix};
pub use test_cases::{PolicyTest, TestRequest, parse_test_request};

/// The profile of a client that matches no other.
pub const DEFAULT_PROFILE: &str = "default";

pub const SCHEMA: &str = include_str!("policy/schema.json");

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Mode {
    Enforce,
    /// Unlisted hosts pass, and are recorded.
    Observe,
}

/// A compiled policy. It never changes: a reload makes another.
#[derive(Debug)]
pub struct Policy {
    revision: Arc<str>,
    pub sources: Vec<Source>,
    /// `default` first, and the others by name.
    pub profiles: Vec<Profile>,
    pub clients: PrefixMap<ProfileId>,
    tests: Vec<PolicyTest>,
    secrets: BTreeMap<String, SecretSource>,
    warnings: Vec<Finding>,
    /// The policy as its files have it, if flags have amended it.
    without_overrides: Option<Arc<Policy>>,
}

/// A profile's place in one policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProfileId(usize);

#[derive(Clone, Debug)]
pub struct Profile {
    pub id: ProfileId,
    pub name: Arc<str>,
    pub mode: Mode,
    pub limits: Limits,
    /// Where `mode` is written, if it is.
    pub mode_at: Option<Position>,
    /// Whether any of its rules speaks of requests. Few do, and the rest need not look.
    pub has_inspection: bool,
    // Shared, so that a thousand profiles can extend one long list.
    pub allow: Vec<Arc<RuleSet>>,
    pub deny: Vec<Arc<RuleSet>>,
}

impl Policy {
    pub fn revision(&self) -> &Arc<str> {
        &self.revision
    }

    pub fn profiles(&self) -> &[Profile] {
        &self.profiles
    }

    pub fn profile(&self, id: ProfileId) -> &Profile {
        &self.profiles[id.0]
    }

    pub fn profile_named(&self, name: &str) -> Option<&Profile> {
        let place = self.profiles.binary_search_by_key(&sort_key(name), |p| sort_key(&p.name));
        self.profiles.get(place.ok()?)
    }

    /// Like `profile_named`, for a name that a person typed.
    pub fn require_profile(&self, name: &str) -> Result<&Profile, String> {
        self.profile_named(name).ok_or_else(|| {
            let names = self.profiles.iter().map(|profile| &*profile.name);
            let fix = match document::closest(name, names.clone()) {
                Some(meant) => format!("did you mean `{meant}`?"),
                None => format!("it has {}", names.take(20).collect::<Vec<_>>().join(", ")),
            };
            format!("the policy has no profile `{}`: {fix}", name.escape_debug())
        })
    }

    /// A profile as it would be if it were added with no rules of its own.
    pub fn bare_profile(&self, name: &str) -> Profile {
        let denied_to_all = self.profiles[0].deny.first().cloned();
        Profile { deny: denied_to_all.into_iter().collect(), ..Profile::bare(name) }
    }

    /// The profile whose `clients` has the longest prefix that holds the address.
    pub fn profile_of(&self, client: IpAddr) -> Option<ProfileId> {
        self.clients.covering(client).next().copied()
    }

    /// Every rule, once, however many profiles share it.
    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        let mut seen = HashSet::new();
        let sets = self.profiles.iter().flat_map(|p| p.allow.iter().chain(&p.deny));
        sets.filter(move |set| seen.insert(Arc::as_ptr(set))).flat_map(|set| set.rules())
    }

    /// The rules that `other` lacks, each with one profile that has it here and not there.
    pub fn rules_missing_from<'a>(&'a self, other: &Self) -> Vec<(&'a Profile, &'a Rule)> {
        let (mut seen, mut missing) = (HashSet::new(), Vec::new());
        for profile in &self.profiles {
            let theirs = other.profile_named(&profile.name);
            let (allow, deny) = theirs.map(|p| (&p.allow[..], &p.deny[..])).unwrap_or_default();
            for (ours, theirs) in [(&profile.allow, allow), (&profile.deny, deny)] {
                let sets = ours.iter().filter(|set| seen.insert(Arc::as_ptr(set)));
                let is_missing = |rule: &&Rule| !theirs.iter().any(|set| set.has_equivalent(rule));
                let rules = sets.flat_map(|set| set.rules()).filter(is_missing);
                missing.extend(rules.map(|rule| (profile, rule)));
            }
        }
        missing
    }

    pub fn secrets(&self) -> &BTreeMap<String, SecretSource> {
        &self.secrets
    }

    pub fn tests(&self) -> &[PolicyTest] {
        &self.tests
    }

    /// Where a rule is written, as `FILE:LINE`.
    pub fn origin(&self, rule: &Rule) -> String {
        format!("{}:{}", self.sources[rule.position.file()].name, rule.position.line())
    }
}

fn sort_key(profile: &str) -> (bool, &str) {
    (profile != DEFAULT_PROFILE, profile)
}

impl ProfileId {
    pub fn index(self) -> usize {
        self.0
    }
}

impl Profile {
    /// One that reaches nothing.
    pub fn bare(name: &str) -> Self {
        let (id, limits, mode_at, has_inspection, allow, deny) = Default::default();
        Self {
            id,
            name: name.into(),
            mode: Mode::Enforce,
            limits,
            mode_at,
            has_inspection,
            allow,
            deny,
        }
    }

    /// Its own allow rules, and those that it inherits.
    pub fn allow_rules(&self) -> impl Iterator<Item = &Rule> {
        self.allow.iter().flat_map(|set| set.rules())
    }

    pub fn deny_rules(&self) -> impl Iterator<Item = &Rule> {
        self.deny.iter().flat_map(|set| set.rules())
    }
}

#[cfg(test)]
mod tests;
