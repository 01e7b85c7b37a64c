//! What access a change to a policy opens and closes.
//!
//! Text only says where to look. A change is reported when `decide` treats some attempt
//! differently, so a rule that is moved, respelled or redundant is none.

mod requests;
mod search;
mod wording;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

use search::Search;
use serde::Serialize;
use strum::VariantArray;

use super::address_ranges::AddressRanges;
use crate::model::Limit;
use crate::policy::{Limits, Mode, Policy, Profile, Quota, Rule, RuleSet};

#[derive(Serialize)]
pub struct Diff {
    /// In each, the gravest kind comes first.
    pub opens: Vec<Change>,
    pub closes: Vec<Change>,
}

#[derive(Serialize)]
pub struct Change {
    pub kind: Kind,
    pub profile: Arc<str>,
    /// A host and its ports, a range, or a setting.
    pub subject: String,
    pub description: String,
    /// The profile that the rule is written in, if it arrives through `extends`.
    pub through: Option<Arc<str>>,
    /// Where the rule is written, in whichever policy has it.
    pub source: Option<String>,
}

/// From the gravest down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[derive(strum::Display, strum::IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Kind {
    /// A new destination for a secret.
    Secret,
    Mode,
    Deny,
    Clients,
    Network,
    Wildcard,
    Host,
    Port,
    Protocol,
    Request,
    Expiry,
    Limit,
    /// Between allowed and only observed.
    Listing,
}

/// Finds what `to` lets through and `from` does not. Run backwards, it finds what closes.
struct Comparison<'a> {
    from: &'a Policy,
    to: &'a Policy,
    is_backwards: bool,
    cuts: &'a AddressRanges,
    now: SystemTime,
    /// By the addresses of two lists. A thousand profiles may extend the same long one.
    surplus: HashMap<(*const RuleSet, Option<*const RuleSet>), Vec<&'a Rule>>,
}

pub fn compare(old: &Policy, new: &Policy, now: SystemTime) -> Diff {
    let cuts = &AddressRanges::of(&[old, new]);
    let gains = |from, to, is_backwards| {
        Comparison { from, to, is_backwards, cuts, now, surplus: HashMap::new() }.run()
    };
    Diff { opens: gains(old, new, false), closes: gains(new, old, true) }
}

impl Diff {
    pub fn is_empty(&self) -> bool {
        self.opens.is_empty() && self.closes.is_empty()
    }
}

impl<'a> Comparison<'a> {
    fn run(mut self) -> Vec<Change> {
        let mut changes = self.clients();
        for to in self.to.profiles() {
            changes.extend(self.profiles(self.from.profile_named(&to.name), to));
        }
        changes.sort_by(|a, b| {
            (a.kind, &a.profile, &a.subject).cmp(&(b.kind, &b.profile, &b.subject))
        });
        changes.dedup_by(|a, b| {
            (&a.profile, &a.subject, &a.description) == (&b.profile, &b.subject, &b.description)
        });
        changes
    }

    fn profiles(&mut self, from: Option<&'a Profile>, to: &'a Profile) -> Vec<Change> {
        let (allowed, denied) = from.map(|p| (&p.allow[..], &p.deny[..])).unwrap_or_default();
        let (added, undenied) = (self.lacking(&to.allow, allowed), self.lacking(denied, &to.deny));
        let unlisted = self.lacking(allowed, &to.allow);
        let absent = Profile::bare(&to.name);
        let search = Search { from: from.unwrap_or(&absent), to, cuts: self.cuts, now: self.now };

        let mut changes = Vec::new();
        let mut report = |policy: &Policy,
                          (set, rule): (&RuleSet, &Rule),
                          (kind, subject, description)| {
            let through = set.owner.clone().filter(|owner| *owner != to.name);
            let source = Some(policy.origin(rule));
            changes.push(Change { through, source, ..Change::new(kind, to, subject, description) });
        };
        for found @ (_, rule) in added {
            let gains = search.by_new_allow(rule);
            self.describe_allow(rule, &gains)
                .into_iter()
                .for_each(|words| report(self.to, found, words));
            if let Some(inject) = search.new_destination(rule) {
                report(self.to, found, self.describe_secret(rule, inject));
            }
            if gains.is_empty() && search.may_admit_more(rule) {
                report(self.to, found, self.describe_requests(rule));
            }
        }
        for found @ (_, rule) in undenied {
            if let Some(example) = search.by_lifted_deny(rule) {
                report(self.from, found, self.describe_deny(rule, &example));
            }
        }
        for found @ (_, rule) in unlisted {
            if search.by_lifted_protocol(rule) {
                report(self.from, found, self.describe_unpinned(rule));
            }
            if search.by_lifted_inspection(rule) {
                report(self.from, found, self.describe_uninspected(rule));
            }
        }
        if (search.from.mode, to.mode) == (Mode::Enforce, Mode::Observe) {
            changes.push(self.describe_mode(to));
        }
        if let Some(from) = from {
            let raised = Limit::VARIANTS
                .iter()
                .copied()
                .filter(|&limit| is_raised(limit, &from.limits, &to.limits));
            changes.extend(raised.map(|limit| self.describe_limit(limit, from, to)));
        }
        changes
    }

    /// The rules of `ours` that `theirs` have no twin of, each with its list.
    fn lacking(
        &mut self,
        ours: &'a [Arc<RuleSet>],
        theirs: &[Arc<RuleSet>],
    ) -> Vec<(&'a RuleSet, &'a Rule)> {
        let mut lacking = Vec::new();
        for set in ours {
            let twin = theirs.iter().find(|other| other.owner == set.owner);
            let surplus = self
                .surplus
                .entry((Arc::as_ptr(set), twin.map(Arc::as_ptr)))
                .or_insert_with(|| {
                    set.rules()
                        .iter()
                        .filter(|rule| twin.is_none_or(|twin| !twin.has_equivalent(rule)))
                        .collect()
                });
            let absent = surplus
                .iter()
                .filter(|rule| !theirs.iter().any(|other| other.has_equivalent(rule)));
            lacking.extend(absent.map(|&rule| (&**set, rule)));
        }
        lacking
    }

    /// Clients that come under another profile. A move that opens nothing counts as closing.
    fn clients(&mut self) -> Vec<Change> {
        let (from, to) = (self.from, self.to);
        let ranges: BTreeSet<_> = from.clients.ranges().chain(to.clients.ranges()).collect();
        let mut moves = BTreeSet::new();
        for ip in ranges.iter().flat_map(|range| self.cuts.within(range)) {
            let (was, is) = (from.profile_of(ip), to.profile_of(ip));
            let places = (was.unwrap_or_default().index(), is.unwrap_or_default().index());
            // Once tokens are on, a client of no profile is not even one of `default`.
            let has_moved = from.profiles[places.0].name != to.profiles[places.1].name
                || was.is_some() != is.is_some();
            let narrowest = ranges.iter().rfind(|range| range.contains(&ip));
            moves.extend(narrowest.filter(|_| has_moved).map(|&&range| (range, places)));
        }
        let mut changes = Vec::new();
        for (range, (was, is)) in moves {
            let (was, is) = (&from.profiles[was], &to.profiles[is]);
            let mut reverse = Comparison { from: to, to: from, surplus: HashMap::new(), ..*self };
            let gains = !self.profiles(Some(was), is).is_empty();
            if gains || (self.is_backwards && reverse.profiles(Some(is), was).is_empty()) {
                changes.push(self.describe_move(range, was, is));
            }
        }
        changes
    }
}

impl Change {
    fn new(kind: Kind, profile: &Profile, subject: String, description: String) -> Self {
        Self {
            kind,
            profile: profile.name.clone(),
            subject,
            description,
            through: None,
            source: None,
        }
    }
}

/// Whether the new limit lets more through, at once or in the long run.
fn is_raised(limit: Limit, from: &Limits, to: &Limits) -> bool {
    let exceeds = |from: Option<Quota>, to: Option<Quota>| {
        let pace = |quota: Quota| quota.amount as f64 / quota.period.as_secs_f64();
        from.is_some_and(|from| {
            to.is_none_or(|to| to.amount > from.amount || pace(to) > pace(from))
        })
    };
    match limit {
        Limit::Connections => {
            from.connections.is_some_and(|most| to.connections.is_none_or(|new| new > most))
        }
        Limit::Client | Limit::Proxy => false,
        Limit::Rate => exceeds(from.rate, to.rate),
        Limit::Upload => exceeds(from.upload, to.upload),
    }
}
