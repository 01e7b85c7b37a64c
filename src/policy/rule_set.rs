//! One `allow` or `deny` list, indexed so that `decide` need not scan it.
//!
//! Name rules are grouped by their fixed suffix, which is `example.com` for `example.com`,
//! `*.example.com` and `logs-*.example.com` alike. A lookup tries each suffix of the name, so its
//! cost follows the number of labels in the name. Rules with globs form a tree below their suffix,
//! with one level for each further label, so `app1.*.example.com` is found without reading
//! `app2.*.example.com`.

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
    /// Whether any rule has `methods`, `paths`, `git` or `inject`.
    pub has_inspection: bool,
    /// Whether any rule has `expires`.
    pub has_expiry: bool,
    rules: Vec<Rule>,
    by_suffix: HashMap<Box<str>, Node>,
    by_range: PrefixMap<Vec<RuleIndex>>,
    /// The rules whose pattern is `*`.
    match_all: Vec<RuleIndex>,
    /// Every distinct label that contains a `*`, from all the rules.
    globs: LabelGlobs,
    glob_indexes: HashMap<Box<str>, GlobIndex>,
}

/// A position in the tree: a fixed suffix, and the labels that lead left from it.
#[derive(Debug, Default)]
struct Node {
    /// The rules whose pattern has no further label.
    rules: Vec<RuleIndex>,
    /// Most nodes have no children, and the box keeps those small.
    children: Option<Box<Children>>,
}

#[derive(Debug, Default)]
struct Children {
    by_label: HashMap<Box<str>, Node>,
    by_glob: HashMap<GlobIndex, Node>,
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
                    let suffix = names.fixed_suffix();
                    let mut node = set.by_suffix.entry(suffix.into()).or_default();
                    for label in labels_before(&names.labels, suffix) {
                        let children = node.children.get_or_insert_default();
                        node = if label.contains('*') {
                            let glob = set.glob_indexes.entry(label.into()).or_insert_with(|| {
                                globs.push(label);
                                globs.len() - 1
                            });
                            children.by_glob.entry(*glob).or_default()
                        } else {
                            children.by_label.entry(label.into()).or_default()
                        };
                    }
                    node.rules.push(index);
                }
            }
        }
        set.globs = LabelGlobs::new(&globs);
        set.owner = owner.map(Into::into);
        set.has_inspection = rules.iter().any(|rule| rule.inspection.is_some());
        set.has_expiry = rules.iter().any(|rule| rule.expires.is_some());
        set.rules = rules;
        set
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// Returns the rules whose pattern matches the host. Those with the longest suffix or prefix
    /// come first, and equal ones are in the order in which they are written.
    pub fn matching<'s>(&'s self, host: &Host) -> impl Iterator<Item = &'s Rule> + use<'s> {
        let mut rules = match host {
            Host::Name(name) => self.matching_name(name),
            Host::Ip(ip) => self.matching_address(*ip).collect(),
        };
        rules.extend(self.rules_at(&self.match_all));
        rules.into_iter()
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
            Pattern::NamePattern(names) => self.node_of(names).is_some_and(|it| any_in(&it.rules)),
        }
    }

    /// Returns the node that holds the rules with exactly this pattern's labels.
    fn node_of(&self, names: &NamePattern) -> Option<&Node> {
        let suffix = names.fixed_suffix();
        let mut node = self.by_suffix.get(suffix)?;
        for label in labels_before(&names.labels, suffix) {
            let children = node.children.as_ref()?;
            node = match self.glob_indexes.get(label) {
                Some(glob) => children.by_glob.get(glob)?,
                None => children.by_label.get(label)?,
            };
        }
        Some(node)
    }

    fn matching_name(&self, name: &Name) -> Vec<&Rule> {
        let is_in_scope = |rule: &&Rule| {
            #[cfg(test)]
            if let Some(matches) = crate::fault_injection::forced_match() {
                return matches;
            }
            // The globs have matched on the way through the tree, which leaves the pattern's scope.
            matches!(&rule.pattern, Pattern::NamePattern(names) if names.matches_using(name, |_, _| true))
        };
        let mut rules = Vec::new();
        // The empty suffix is for patterns whose last label is a glob, such as `example.*`.
        for suffix in name.suffixes().chain([""]) {
            let candidates = self.candidates(name, suffix);
            rules.extend(candidates.iter().map(|&index| &self.rules[index]).filter(is_in_scope));
        }
        rules
    }

    /// Returns the rules with this fixed suffix whose labels match the end of the name, in their
    /// written order. It allocates only if some rules with this suffix have globs.
    fn candidates(&self, name: &Name, suffix: &str) -> Cow<'_, [RuleIndex]> {
        let Some(root) = self.by_suffix.get(suffix) else { return Cow::default() };
        let Some(children) = &root.children else { return Cow::from(&root.rules) };
        let mut indexes = root.rules.clone();
        let mut level = vec![&**children];
        for label in labels_before(name.as_str(), suffix) {
            let needs_globs = level.iter().any(|children| !children.by_glob.is_empty());
            let globs = if needs_globs { self.globs.matching(label) } else { Vec::new() };
            for children in std::mem::take(&mut level) {
                let by_glob = globs.iter().filter_map(|glob| children.by_glob.get(glob));
                for node in by_glob.chain(children.by_label.get(label)) {
                    indexes.extend(&node.rules);
                    level.extend(node.children.as_deref());
                }
            }
        }
        indexes.sort_unstable();
        indexes.into()
    }

    fn rules_at<'s>(&'s self, indexes: &'s [RuleIndex]) -> impl Iterator<Item = &'s Rule> {
        indexes.iter().map(|&index| &self.rules[index])
    }
}

/// Returns the labels left of a suffix, from right to left: `b` and `a` for `a.b.c` and `c`.
fn labels_before<'n>(name: &'n str, suffix: &str) -> impl Iterator<Item = &'n str> {
    name.strip_suffix(suffix).unwrap_or_default().split_terminator('.').rev()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Policy, Source};

    #[test]
    fn a_lookup_reads_only_the_rules_that_match_whatever_the_shape_of_the_globs() {
        for (shape, name, suffix) in [
            ("appN-*.a.test", "app17-x.a.test", "a.test"),
            ("*-appN.a.test", "x-app17.a.test", "a.test"),
            ("a*bN.a.test", "axb17.a.test", "a.test"),
            ("appN.*.a.test", "app17.x.a.test", "a.test"),
            ("appN-*.eu.b*.a.test", "app17-x.eu.bx.a.test", "a.test"),
            ("appN.a.*", "app17.a.test", ""),
        ] {
            let rules: Vec<_> = (0..40).map(|n| shape.replace('N', &n.to_string())).collect();
            let source = Source::new("p.yaml", &format!("deny: {rules:?}"));
            let policy = Policy::compile(vec![source], "test").unwrap();
            let list = &policy.profiles()[0].deny[0];
            assert_eq!(*list.candidates(&Name::symbolic(name), suffix), [17], "{shape}");
            assert!(list.rules().iter().all(|rule| list.has_equivalent(rule)), "{shape}");
        }
    }
}
