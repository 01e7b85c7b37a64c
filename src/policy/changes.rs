//! Finds the profiles and rules that differ between two policies, so that the self-test can probe
//! them.
//!
//! This compares lists of rules, and each pair of lists only once however many profiles share it.
//! A rule that moves to another list counts as removed and added. `review::diff` is the slower
//! comparison that works out which access really changes.

use std::ptr;
use std::sync::Arc;

use foldhash::HashMap;

use super::compiled::{Policy, Profile};
use super::rule::Rule;
use super::rule_set::RuleSet;

pub struct Changes<'p> {
    /// The profiles of the new policy that are new, or whose mode or rules have changed. Inherited
    /// rules and the top-level `deny` count too.
    pub profiles: Vec<ChangedProfile<'p>>,
    /// The added rules, each with one profile that has gained it.
    pub added: Vec<(&'p Profile, &'p Rule)>,
    /// The removed rules, each with one profile of the new policy that has lost it.
    pub removed: Vec<(&'p Profile, &'p Rule)>,
}

pub struct ChangedProfile<'p> {
    pub profile: &'p Profile,
    /// A deny rule that the profile has gained, or else an allow rule that it has lost.
    pub revocation: Option<&'p Rule>,
}

impl<'p> Changes<'p> {
    pub fn between(old: &'p Policy, new: &'p Policy) -> Self {
        let mut added = MissingRules::default();
        let mut removed = MissingRules::default();
        let mut profiles = Vec::new();
        for profile in new.profiles() {
            let previous = old.profile_named(&profile.name);
            let old_allow = previous.map_or(&[][..], |previous| &previous.allow);
            let old_deny = previous.map_or(&[][..], |previous| &previous.deny);
            let added_allow = added.find(profile, &profile.allow, old_allow);
            let added_deny = added.find(profile, &profile.deny, old_deny);
            let removed_allow = removed.find(profile, old_allow, &profile.allow);
            let removed_deny = removed.find(profile, old_deny, &profile.deny);
            let revocation = added_deny.or(removed_allow);
            let has_changed_rules = revocation.or(added_allow).or(removed_deny).is_some();
            if has_changed_rules || previous.is_none_or(|previous| previous.mode != profile.mode) {
                profiles.push(ChangedProfile { profile, revocation });
            }
        }
        Self { profiles, added: added.all, removed: removed.all }
    }
}

/// Collects the rules that one policy has and the other lacks.
#[derive(Default)]
struct MissingRules<'p> {
    all: Vec<(&'p Profile, &'p Rule)>,
    /// The first missing rule for each pair of lists that has been compared, by their addresses.
    compared: HashMap<(*const RuleSet, *const RuleSet), Option<&'p Rule>>,
}

impl<'p> MissingRules<'p> {
    /// Compares each of `lists` with its counterpart in `others`, and returns one missing rule.
    fn find(
        &mut self,
        profile: &'p Profile,
        lists: &'p [Arc<RuleSet>],
        others: &'p [Arc<RuleSet>],
    ) -> Option<&'p Rule> {
        let mut found = None;
        for (index, list) in lists.iter().enumerate() {
            // The counterpart is usually at the same index, so that one is tried first.
            let mut candidates = others.get(index).into_iter().chain(others);
            let other = candidates.find(|other| other.owner == list.owner);
            let key = (Arc::as_ptr(list), other.map_or(ptr::null(), Arc::as_ptr));
            let first = *self.compared.entry(key).or_insert_with(|| {
                let start = self.all.len();
                for rule in list.rules() {
                    if !other.is_some_and(|other| other.has_equivalent(rule)) {
                        self.all.push((profile, rule));
                    }
                }
                self.all.get(start).map(|&(_, rule)| rule)
            });
            found = found.or(first);
        }
        found
    }
}
