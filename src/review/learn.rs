//! From what sandboxes wanted to the tightest policy that allows it.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use super::audit_record::{AuditRecord, destination};
use super::draft::{Draft, DraftLine, DraftProfile, quoted};
use crate::model::{Address, Decision, Host, Learning, Reason, Scope};
use crate::policy::{NameScope, Names, Policy, Verdict, shared_suffix};

const MIN_FOR_WILDCARD: usize = 3;
const MAX_NETWORKS: usize = 16;

pub struct Learner {
    /// What this allows or denies by name is left out.
    base: Option<Arc<Policy>>,
    now: SystemTime,
    profiles: BTreeMap<String, BTreeMap<(Host, Option<u16>), Tally>>,
}

#[derive(Default)]
struct Tally {
    wanted: u64,
    /// A deny rule or the address check refused it, or would.
    is_barred: bool,
    /// Non-public addresses that a policy did open for it.
    networks: BTreeSet<IpAddr>,
}

impl Learner {
    pub fn new(base: Option<Arc<Policy>>, now: SystemTime) -> Self {
        Self { base, now, profiles: BTreeMap::new() }
    }

    pub fn destinations(&self) -> usize {
        self.profiles.values().map(BTreeMap::len).sum()
    }

    pub fn take(&mut self, seen: &AuditRecord<'_>) {
        let mut is_barred = match (seen.decision, seen.reason.map(|reason| reason.info().learning))
        {
            (Decision::Deny, Some(Learning::ListForReview)) => true,
            (Decision::Deny, Some(Learning::ProposeRule)) => false,
            (Decision::Deny, Some(Learning::ReplayOnly | Learning::Ignore) | None) => return,
            // A look-up that passed is followed by its connection, if there is one.
            _ if seen.port.is_none() => return,
            _ => false,
        };
        if let Some(base) = &self.base {
            let unknown = || base.bare_profile(seen.profile);
            let profile = base
                .profile_named(seen.profile)
                .map_or_else(|| Cow::Owned(unknown()), Cow::Borrowed);
            match seen.verdict(&profile, None, self.now) {
                Verdict::Allow(_) => return,
                verdict => is_barred |= verdict.reason() == Some(Reason::DenyRule),
            }
        }
        let literal = if let Host::Ip(ip) = seen.host { Some(ip) } else { None };
        let inward =
            seen.address.or(literal).filter(|&ip| Address::new(ip).scope() != Scope::Public);
        let was_opened = matches!(seen.decision, Decision::Allow | Decision::Error);
        if !self.profiles.contains_key(seen.profile) {
            self.profiles.insert(seen.profile.into(), BTreeMap::new());
        }
        let Some(tallies) = self.profiles.get_mut(seen.profile) else { return };
        let tally = tallies.entry((seen.host.clone(), seen.port)).or_default();
        tally.wanted += 1;
        // An unlisted address never got as far as the address check.
        tally.is_barred |= is_barred || (inward.is_some() && !was_opened);
        if tally.networks.len() < MAX_NETWORKS && literal.is_none() {
            tally.networks.extend(inward);
        }
    }

    /// The policy as YAML, and how many rules it has.
    pub fn propose(&self) -> (String, usize) {
        let heading = match self.base {
            Some(_) => "What the policy lacks. Untrusted code chose these hosts: review each.",
            None => {
                "Learned from what was asked for. Untrusted code chose these hosts: review each."
            }
        };
        let mut draft = Draft { heading: vec![heading.into()], ..Draft::default() };
        let mut count = 0;
        for (name, tallies) in &self.profiles {
            let wanted: Vec<_> =
                tallies.iter().filter(|(key, _)| is_proposed(key, tallies)).collect();
            let mut allow: Vec<_> =
                wanted.iter().map(|((host, port), tally)| tally.line(host, *port)).collect();
            count += allow.len();
            allow.extend(wildcards(wanted.iter().map(|((host, _), _)| host)));
            let profile = DraftProfile { name: name.clone(), allow, ..DraftProfile::default() };
            draft.profiles.extend((!wanted.is_empty()).then_some(profile));
        }
        (draft.to_string(), count)
    }
}

fn is_proposed(
    (host, port): &(Host, Option<u16>),
    tallies: &BTreeMap<(Host, Option<u16>), Tally>,
) -> bool {
    // Reverse look-ups, and the probes of `verify`, are no destinations.
    let is_no_host = matches!(host, Host::Name(name) if matches!(name.suffixes().last(), Some("invalid"))
        || name.suffixes().any(|zone| ["in-addr.arpa", "ip6.arpa"].contains(&zone)));
    let mut of_host = tallies.range((host.clone(), None)..=(host.clone(), Some(u16::MAX)));
    !is_no_host
        && match port {
            None => of_host.all(|((_, other), tally)| other.is_none() && !tally.is_barred),
            Some(_) => of_host
                .all(|((_, other), tally)| !tally.is_barred || (other.is_some() && other != port)),
        }
}

impl Tally {
    fn line(&self, host: &Host, port: Option<u16>) -> DraftLine {
        let mut rule = quoted(destination(host, port));
        if !self.networks.is_empty() {
            let networks: Vec<_> = self.networks.iter().map(quoted).collect();
            rule = format!("{{host: {rule}, networks: [{}]}}", networks.join(", "));
        }
        let plural = if self.wanted == 1 { "" } else { "s" };
        DraftLine::Rule(
            rule,
            match port {
                Some(_) => format!("{} attempt{plural}", self.wanted),
                None => {
                    format!("{} look-up{plural}, port unknown: this opens 80 and 443", self.wanted)
                }
            },
        )
    }
}

/// Never below a name under which strangers can get their own.
fn wildcards<'a>(hosts: impl Iterator<Item = &'a Host>) -> impl Iterator<Item = DraftLine> {
    let mut children: BTreeMap<&str, BTreeSet<&Host>> = BTreeMap::new();
    for host in hosts {
        if let Host::Name(name) = host
            && let Some(parent) = name.suffixes().nth(1).filter(|parent| parent.contains('.'))
        {
            children.entry(parent).or_default().insert(host);
        }
    }
    children.into_iter().filter_map(|(parent, hosts)| {
        let names = Names { reach: NameScope::Below, labels: parent.into() };
        (hosts.len() >= MIN_FOR_WILDCARD && shared_suffix(&names).is_none()).then(|| {
            DraftLine::Comment(format!(
                "- \"*.{parent}\" would cover {} of these hosts, and more",
                hosts.len()
            ))
        })
    })
}
