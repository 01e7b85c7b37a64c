//! One `allow` or `deny` list, indexed so that `decide` need not scan it.
//!
//! Name rules are grouped by their fixed suffix, which is `example.com` for `example.com`,
//! `*.example.com` and `logs-*.example.com` alike. A lookup tries each suffix of the name, so its
//! cost follows the number of labels in the name.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;

use super::label_globs::LabelGlobs;
use super::pattern::{NamePattern, Pattern};
use super::prefix_map::PrefixMap;
use super::rule::Rule;
use crate::model::{Host, Name};

/// A rule's index in `RuleSet::rules`.
type RuleIndex = usize;
/// A glob's index in `RuleSet::globs`.
type GlobIndex = usize;

#[derive(Debug, Default)]
pub struct RuleSet {
    /// The profile in which the list is written, or `None` for the top-level `deny`.
    pub owner: Option<Arc<str>>,
    /// Whether any rule has `methods`, `paths` or `inject`.
    pub has_inspection: bool,
    rules: Vec<Rule>,
    by_suffix: HashMap<Box<str>, SuffixGroup>,
    by_range: PrefixMap<Vec<RuleIndex>>,
    /// The rules whose pattern is `*`.
    match_all: Vec<RuleIndex>,
    /// Every distinct label that contains a `*`, from all the rules.
    globs: LabelGlobs,
    glob_indexes: HashMap<Box<str>, GlobIndex>,
}

/// The name rules that have one fixed suffix.
#[derive(Debug, Default)]
struct SuffixGroup {
    without_glob: Vec<RuleIndex>,
    /// The other rules, each with the glob just left of the suffix. The list is sorted.
    by_glob: Vec<(GlobIndex, RuleIndex)>,
}

impl SuffixGroup {
    fn with_glob(&self, glob: GlobIndex) -> impl Iterator<Item = RuleIndex> {
        let start = self.by_glob.partition_point(|&(other, _)| other < glob);
        let entries = self.by_glob[start..].iter().take_while(move |&&(other, _)| other == glob);
        entries.map(|&(_, rule)| rule)
    }
}

impl RuleSet {
    pub fn new(owner: Option<&str>, rules: Vec<Rule>) -> Self {
        let mut set = Self::default();
        let mut globs = Vec::new();
        for (index, rule) in rules.iter().enumerate() {
            match &rule.pattern {
                Pattern::Any => set.match_all.push(index),
                Pattern::Range(range) => set.by_range.entry(*range).or_default().push(index),
                Pattern::NamePattern(names) => {
                    for glob in names.globs() {
                        set.glob_indexes.entry(glob.into()).or_insert_with(|| {
                            globs.push(glob);
                            globs.len() - 1
                        });
                    }
                    let group = set.by_suffix.entry(names.fixed_suffix().into()).or_default();
                    match names.globs().next() {
                        Some(glob) => group.by_glob.push((set.glob_indexes[glob], index)),
                        None => group.without_glob.push(index),
                    }
                }
            }
        }
        for group in set.by_suffix.values_mut() {
            group.by_glob.sort_unstable();
        }
        set.globs = LabelGlobs::new(&globs);
        set.owner = owner.map(Into::into);
        set.has_inspection = rules.iter().any(|rule| rule.inspection.is_some());
        set.rules = rules;
        set
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// Returns the rules whose pattern matches the host. Those with the longest suffix or prefix
    /// come first, and equal ones are in the order in which they are written.
    pub fn matching<'s>(&'s self, host: &Host) -> impl Iterator<Item = &'s Rule> {
        let (name, ip) = match host {
            Host::Name(name) => (Some(name), None),
            Host::Ip(ip) => (None, Some(*ip)),
        };
        let by_name = name.into_iter().flat_map(|name| self.matching_name(name));
        let by_address = ip.into_iter().flat_map(|ip| self.matching_address(ip));
        by_name.chain(by_address).chain(self.rules_at(&self.match_all))
    }

    /// Returns the address and range rules that contain the address.
    pub fn matching_address(&self, ip: IpAddr) -> impl Iterator<Item = &Rule> {
        self.by_range.covering(ip).flat_map(|indexes| self.rules_at(indexes))
    }

    /// Returns whether the list has a rule that means the same as `rule`.
    pub fn has_equivalent(&self, rule: &Rule) -> bool {
        let is_equivalent = |index: RuleIndex| self.rules[index].is_equivalent(rule);
        let any_in = |indexes: &Vec<RuleIndex>| indexes.iter().copied().any(is_equivalent);
        match &rule.pattern {
            Pattern::Any => any_in(&self.match_all),
            Pattern::Range(range) => self.by_range.get(range).is_some_and(any_in),
            Pattern::NamePattern(names) => {
                let Some(group) = self.by_suffix.get(names.fixed_suffix()) else { return false };
                let Some(glob) = names.globs().next() else { return any_in(&group.without_glob) };
                let glob = self.glob_indexes.get(glob);
                glob.is_some_and(|&glob| group.with_glob(glob).any(is_equivalent))
            }
        }
    }

    fn matching_name<'s>(&'s self, name: &Name) -> impl Iterator<Item = &'s Rule> {
        // The empty suffix is for patterns whose last label is a glob, such as `example.*`.
        let suffixes = name.suffixes().chain([""]);
        let candidates = suffixes.flat_map(move |suffix| {
            let indexes = self.candidates(name, suffix);
            (0..indexes.len()).map(move |n| &self.rules[indexes[n]])
        });
        candidates.filter(|rule| {
            #[cfg(test)]
            if let Some(matches) = crate::fault_injection::forced_match() {
                return matches;
            }
            matches!(&rule.pattern, Pattern::NamePattern(names) if self.names_match(names, name))
        })
    }

    /// Returns the rules with this fixed suffix that might match the name, in their written order.
    /// It allocates only if some of them have globs.
    fn candidates(&self, name: &Name, suffix: &str) -> Cow<'_, [RuleIndex]> {
        let Some(group) = self.by_suffix.get(suffix) else { return Cow::default() };
        let mut indexes = Cow::from(&group.without_glob);
        if !group.by_glob.is_empty()
            && let Some(label) = label_before(name, suffix)
        {
            for glob in self.globs.matching(label) {
                indexes.to_mut().extend(group.with_glob(glob));
            }
            indexes.to_mut().sort_unstable();
        }
        indexes
    }

    fn names_match(&self, names: &NamePattern, name: &Name) -> bool {
        names.matches_using(name, |glob, label| {
            let index = self.glob_indexes.get(glob);
            index.is_some_and(|index| self.globs.matching(label).contains(index))
        })
    }

    fn rules_at<'s>(&'s self, indexes: &'s [RuleIndex]) -> impl Iterator<Item = &'s Rule> {
        indexes.iter().map(|&index| &self.rules[index])
    }
}

/// Returns the label just left of a suffix of the name: `b` for `a.b.c` and the suffix `c`.
fn label_before<'n>(name: &'n Name, suffix: &str) -> Option<&'n str> {
    name.as_str().strip_suffix(suffix)?.split_terminator('.').next_back()
}
