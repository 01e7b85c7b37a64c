//! The compiled matcher: a look-up costs the labels of the name, not the length of the list.

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;

use super::pattern::Pattern;
use super::prefix::PrefixMap;
use super::rule::Rule;
use crate::model::{Host, Name};

/// One `allow` or `deny` list. The maps hold places in `rules`.
#[derive(Debug, Default)]
pub struct RuleSet {
    /// The profile that it is written in. The top-level `deny` has none.
    pub owner: Option<Arc<str>>,
    pub has_inspection: bool,
    rules: Vec<Rule>,
    by_suffix: HashMap<Box<str>, Vec<usize>>,
    by_range: PrefixMap<Vec<usize>>,
    any: Vec<usize>,
}

impl RuleSet {
    pub fn new(owner: Option<&str>, rules: Vec<Rule>) -> Self {
        let mut set = Self::default();
        for (place, rule) in rules.iter().enumerate() {
            let bucket = match &rule.pattern {
                Pattern::Any => &mut set.any,
                Pattern::Range(range) => set.by_range.entry(*range).or_default(),
                Pattern::Names(names) => {
                    set.by_suffix.entry(names.fixed_suffix().into()).or_default()
                }
            };
            bucket.push(place);
        }
        let has_inspection = rules.iter().any(|rule| rule.inspection.is_some());
        Self { owner: owner.map(Into::into), has_inspection, rules, ..set }
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// The rules whose pattern matches the host, the most specific first.
    pub fn matching<'s>(&'s self, host: &Host) -> impl Iterator<Item = &'s Rule> {
        let (name, ip) = match host {
            Host::Name(name) => (Some(name), None),
            Host::Ip(ip) => (None, Some(*ip)),
        };
        let by_name = name.into_iter().flat_map(|name| self.matching_name(name));
        let by_address = ip.into_iter().flat_map(|ip| self.holding(ip));
        by_name.chain(by_address).chain(self.at(Some(&self.any)))
    }

    /// The address and range rules that hold the address.
    pub fn holding(&self, ip: IpAddr) -> impl Iterator<Item = &Rule> {
        self.by_range.covering(ip).flat_map(|places| self.at(Some(places)))
    }

    pub fn has_equivalent(&self, rule: &Rule) -> bool {
        let bucket = match &rule.pattern {
            Pattern::Any => Some(&self.any),
            Pattern::Range(range) => self.by_range.get(range),
            Pattern::Names(names) => self.by_suffix.get(names.fixed_suffix()),
        };
        self.at(bucket).any(|other| other.is_equivalent(rule))
    }

    fn matching_name<'s>(&'s self, name: &Name) -> impl Iterator<Item = &'s Rule> {
        let suffixes = name.suffixes().chain([""]);
        suffixes.flat_map(|suffix| self.at(self.by_suffix.get(suffix))).filter(|rule| {
            #[cfg(test)]
            if let Some(matches) = crate::fault_injection::forced_match() {
                return matches;
            }
            matches!(&rule.pattern, Pattern::Names(names) if names.matches(name))
        })
    }

    fn at<'s>(&'s self, places: Option<&'s Vec<usize>>) -> impl Iterator<Item = &'s Rule> {
        places.into_iter().flatten().map(|&place| &self.rules[place])
    }
}
