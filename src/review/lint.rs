//! Finds what is valid in a policy, and probably not meant.

use std::cell::LazyCell;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ipnet::IpNet;

use super::address_ranges::AddressRanges;
use crate::model::{Address, Host, Protocol, Target};
use crate::policy::{
    Facts, Findings, Mode, Pattern, Policy, Problem, Profile, Rule, RuleSet, Severity, Source,
    locate,
};

const EXPIRY_NOTICE: Duration = Duration::from_secs(14 * 24 * 3600);
/// A range with a shorter prefix is very wide.
const WIDE_V4: u8 = 16;
const WIDE_V6: u8 = 48;

struct Linter<'a> {
    policy: &'a Policy,
    profile: &'a Profile,
    cuts: &'a dyn Fn() -> &'a AddressRanges,
}

impl Policy {
    /// Compiles, tests and lints, and finds all that it can in one go. There is a policy only if
    /// it compiles.
    pub fn review(
        sources: Vec<Source>,
        revision: &str,
        now: SystemTime,
    ) -> (Option<Self>, Findings) {
        let (policy, Findings(mut findings)) = Self::compile_valid_parts(sources, revision);
        let is_whole = findings.iter().all(|finding| finding.severity != Severity::Error);
        // A test would fail for want of the rules that did not compile.
        if is_whole {
            findings.extend(policy.check(now).0);
        }
        findings.extend(locate(Vec::new(), policy.lint(now), &policy.sources).0);
        findings.sort_by(|a, b| (&a.file, a.line, a.column).cmp(&(&b.file, b.line, b.column)));
        (is_whole.then_some(policy), Findings(findings))
    }

    pub fn lint(&self, now: SystemTime) -> Vec<Problem> {
        let (cuts, mut problems) = (LazyCell::new(|| AddressRanges::of(&[self])), Vec::new());
        for profile in &self.profiles {
            let linter = Linter { policy: self, profile, cuts: &|| &cuts };
            for rule in own_rules(profile, &profile.allow) {
                let unused = linter.dead(rule).or_else(|| expiry(rule, now));
                let messages =
                    unused.or_else(|| linter.covered_allow(rule)).into_iter().chain(breadth(rule));
                problems.extend(messages.map(|message| rule.position.problem(message)));
            }
            for rule in own_rules(profile, &profile.deny) {
                problems.extend(
                    linter.covered_deny(rule).map(|message| rule.position.problem(message)),
                );
            }
            problems.extend(profile.mode_at.filter(|_| profile.mode == Mode::Observe).map(
                |place| {
                    place.problem(format!(
                        "profile `{}` lets every unlisted host through: once `sandgate learn` has \
                     its list, remove `mode: observe`",
                        profile.name
                    ))
                },
            ));
        }
        problems
    }
}

/// A rule is linted where it is written. The top-level `deny` goes with the first profile.
fn own_rules<'p>(profile: &'p Profile, sets: &'p [Arc<RuleSet>]) -> impl Iterator<Item = &'p Rule> {
    let is_own = |set: &&Arc<RuleSet>| {
        set.owner.as_ref().map_or(profile.id.index() == 0, |owner| *owner == profile.name)
    };
    sets.iter().filter(is_own).flat_map(|set| set.rules())
}

impl Linter<'_> {
    fn dead(&self, rule: &Rule) -> Option<String> {
        let hosts: Vec<Host> = match &rule.pattern {
            Pattern::Any => return None,
            Pattern::Names(names) => names.typical().map(Host::Name).collect(),
            Pattern::Range(range) => (self.cuts)().within(range).map(Host::Ip).collect(),
        };
        let mut denial = None;
        for (host, &port) in
            hosts.iter().flat_map(|host| rule.allowed_ports().iter().map(move |port| (host, port)))
        {
            denial = Some(self.profile.denying(Facts::of(&Target { host: host.clone(), port }))?);
        }
        Some(format!(
            "`{rule}` allows nothing, since deny wins and {} denies it: remove one of them",
            self.cite(denial?)
        ))
    }

    fn covered_allow(&self, rule: &Rule) -> Option<String> {
        let covers = |wide: &Rule, narrow: &Rule| {
            let carries = |port: &u16| {
                wide.allowed_ports().contains(port)
                    && [Protocol::Tcp, narrow.protocol_on(*port)].contains(&wide.protocol_on(*port))
            };
            wide.pattern.includes(&narrow.pattern)
                && narrow.inspection.as_ref().is_none_or(|_| narrow.inspection == wide.inspection)
                && narrow.allowed_ports().iter().all(carries)
                && wide.expires.is_none_or(|end| narrow.expires.is_some_and(|sooner| sooner <= end))
                && self.addresses_of(narrow).all(|address| wide.opens(address))
        };
        self.covering(rule, &self.profile.allow, covers)
    }

    fn covered_deny(&self, rule: &Rule) -> Option<String> {
        let covers = |wide: &Rule, narrow: &Rule| {
            wide.pattern.includes(&narrow.pattern)
                && wide.inspection.as_ref().is_none_or(|_| wide.inspection == narrow.inspection)
                && (wide.ports.is_empty()
                    || (!narrow.ports.is_empty()
                        && narrow.ports.iter().all(|&p| wide.denies_port(p))))
        };
        // The top-level list holds for all profiles, so only its own rules can cover it.
        let sets = &self.profile.deny;
        let is_top_level =
            sets[0].matching(&rule.pattern.typical_host()).any(|found| std::ptr::eq(found, rule));
        self.covering(rule, if is_top_level { &sets[..1] } else { sets }, covers)
    }

    /// Of two rules in one list that cover each other, the later one is the repeat.
    fn covering(
        &self,
        rule: &Rule,
        sets: &[Arc<RuleSet>],
        covers: impl Fn(&Rule, &Rule) -> bool,
    ) -> Option<String> {
        let host = rule.pattern.typical_host();
        let wide = sets.iter().find_map(|set| {
            let is_same_list = || set.matching(&host).any(|found| std::ptr::eq(found, rule));
            set.matching(&host).find(|&other| {
                !std::ptr::eq(other, rule)
                    && covers(other, rule)
                    && (other.position < rule.position || !covers(rule, other) || !is_same_list())
            })
        })?;
        Some(format!("`{rule}` adds nothing, since {} covers it: remove it", self.cite(wide)))
    }

    /// The non-public addresses that a rule opens, or enough of them to stand for all.
    fn addresses_of<'r>(&'r self, rule: &'r Rule) -> impl Iterator<Item = Address> + 'r {
        let (ranges, is_name) = match &rule.pattern {
            Pattern::Range(range) => (std::slice::from_ref(range), false),
            _ => (&*rule.networks, true),
        };
        let ips = ranges.iter().flat_map(|range| (self.cuts)().within(range));
        ips.map(move |ip| Address::new(ip).owned_if(is_name)).filter(|&address| rule.opens(address))
    }

    fn cite(&self, rule: &Rule) -> String {
        format!("`{rule}` at {}", self.policy.origin(rule))
    }
}

fn expiry(rule: &Rule, now: SystemTime) -> Option<String> {
    let end = rule.expires.filter(|&end| end <= now + EXPIRY_NOTICE)?;
    let time = humantime::format_rfc3339_seconds(end.max(SystemTime::UNIX_EPOCH));
    let tense = if end <= now { "has expired, at" } else { "expires soon, at" };
    Some(format!("`{rule}` {tense} {time}: remove it, or give it a later `expires`"))
}

fn breadth(rule: &Rule) -> Option<String> {
    let itself = if let Pattern::Range(range) = &rule.pattern { Some(range) } else { None };
    let is_wide = |range: &&IpNet| match range {
        // However wide, the loopback is one machine.
        IpNet::V4(range) => range.prefix_len() < WIDE_V4 && !range.addr().is_loopback(),
        IpNet::V6(range) => range.prefix_len() < WIDE_V6,
    };
    let range = itself.into_iter().chain(&rule.networks).find(is_wide)?;
    Some(format!("{range} is a very wide range: list the networks that are needed"))
}
