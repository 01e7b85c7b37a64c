//! Proposes the narrowest policy that allows the traffic in an audit log.
//!
//! `sandgate learn` feeds it records from files, and `sandgate run --observe` feeds it live events.
//! Untrusted code chose the hosts, so the proposal never has a wildcard rule, and never has a
//! destination that a deny rule or the address check refused.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use super::audit_record::{AuditRecord, format_destination};
use super::draft::{Draft, DraftEntry, DraftProfile, DraftRule};
use crate::model::{Address, Decision, Host, Learning, Reason, Scope};
use crate::policy::{NamePattern, NameScope, Policy, Verdict, shared_suffix};

/// A wildcard is suggested, as a comment, when this many hosts share a parent domain.
const MIN_HOSTS_FOR_WILDCARD: usize = 3;
const MAX_NETWORKS_PER_RULE: usize = 16;

pub struct Learner {
    /// An existing policy. What it already allows, or denies with a deny rule, is not proposed.
    base: Option<Arc<Policy>>,
    now: SystemTime,
    profiles: BTreeMap<String, Destinations>,
}

/// The usage of each host and port by one profile. The port is `None` for DNS queries.
type Destinations = BTreeMap<(Host, Option<u16>), Usage>;

#[derive(Default)]
struct Usage {
    attempts: u64,
    /// Whether a deny rule or the address check refused the destination, or would refuse it.
    is_forbidden: bool,
    /// The non-public addresses that the host resolved to.
    networks: BTreeSet<IpAddr>,
}

impl Learner {
    pub fn new(base: Option<Arc<Policy>>, now: SystemTime) -> Self {
        Self { base, now, profiles: BTreeMap::new() }
    }

    /// Returns the number of distinct destinations so far, which lets a caller bound the memory.
    pub fn destination_count(&self) -> usize {
        self.profiles.values().map(BTreeMap::len).sum()
    }

    /// Adds one record.
    pub fn add_record(&mut self, record: &AuditRecord<'_>) {
        let mut is_forbidden = false;
        if record.decision == Decision::Deny {
            match record.reason.map(|reason| reason.info().learning) {
                Some(Learning::ProposeRule) => {}
                Some(Learning::ListForReview) => is_forbidden = true,
                Some(Learning::ReplayOnly | Learning::Ignore) | None => return,
            }
        } else if record.port.is_none() {
            // If a DNS query that passed led to a connection, that has a record of its own.
            return;
        }
        if let Some(base) = &self.base {
            let profile = match base.profile_named(record.profile) {
                Some(profile) => Cow::Borrowed(profile),
                None => Cow::Owned(base.bare_profile(record.profile)),
            };
            let verdict = record.verdict(&profile, None, self.now);
            if matches!(verdict, Verdict::Allow(_)) {
                return;
            }
            is_forbidden |= verdict.reason() == Some(Reason::DenyRule);
        }

        let literal_ip = match record.host {
            Host::Ip(ip) => Some(ip),
            Host::Name(_) => None,
        };
        let non_public_ip =
            record.address.or(literal_ip).filter(|&ip| Address::new(ip).scope() != Scope::Public);
        // An unlisted address is denied before the address check runs, so that check is made here.
        let was_allowed = matches!(record.decision, Decision::Allow | Decision::Error);
        is_forbidden |= non_public_ip.is_some() && !was_allowed;

        let destinations = self.profiles.entry(record.profile.into()).or_default();
        let usage = destinations.entry((record.host.clone(), record.port)).or_default();
        usage.attempts += 1;
        usage.is_forbidden |= is_forbidden;
        if literal_ip.is_none() && usage.networks.len() < MAX_NETWORKS_PER_RULE {
            usage.networks.extend(non_public_ip);
        }
    }

    /// Returns the proposed policy as YAML, and the number of rules in it.
    pub fn propose(&self) -> (String, usize) {
        let mut profiles = Vec::new();
        let mut rule_count = 0;
        for (name, destinations) in &self.profiles {
            let mut allow = Vec::new();
            let mut hosts = BTreeSet::new();
            for ((host, port), usage) in destinations {
                if should_propose(host, *port, destinations) {
                    allow.push(usage.to_entry(host, *port));
                    hosts.insert(host);
                }
            }
            if allow.is_empty() {
                continue;
            }
            rule_count += allow.len();
            allow.extend(wildcard_suggestions(&hosts));
            profiles.push(DraftProfile::allow_rules_for(name, allow));
        }
        let heading = if self.base.is_some() {
            "Rules that the policy lacks. Untrusted code chose these hosts, so review each one."
        } else {
            "Rules for the logged traffic. Untrusted code chose these hosts, so review each one."
        };
        (Draft { heading, deny: Vec::new(), profiles }.to_yaml(), rule_count)
    }
}

impl Usage {
    fn to_entry(&self, host: &Host, port: Option<u16>) -> DraftEntry {
        let destination = format_destination(host, port);
        let rule = if self.networks.is_empty() {
            DraftRule::Host(destination)
        } else {
            DraftRule::WithNetworks { host: destination, networks: self.networks.clone() }
        };
        let count = self.attempts;
        let plural = if count == 1 { "" } else { "s" };
        let comment = match port {
            Some(_) => format!("{count} attempt{plural}"),
            None => format!("{count} DNS lookup{plural}, port unknown; this allows 80 and 443"),
        };
        DraftEntry::Rule { rule, comment: Some(comment) }
    }
}

fn should_propose(host: &Host, port: Option<u16>, destinations: &Destinations) -> bool {
    if is_lookup_only(host) {
        return false;
    }
    let is_forbidden =
        |port| destinations.get(&(host.clone(), port)).is_some_and(|usage| usage.is_forbidden);
    // A forbidden DNS query rules out the host on every port.
    if is_forbidden(None) || is_forbidden(port) {
        return false;
    }
    // A DNS query needs a rule of its own only if no connection shows which port was wanted.
    let mut connections =
        destinations.range((host.clone(), Some(0))..=(host.clone(), Some(u16::MAX)));
    port.is_some() || connections.next().is_none()
}

/// Returns whether the name belongs to a reverse DNS lookup, or to a probe of `sandgate verify`,
/// which uses `.invalid`. Neither is a real destination.
fn is_lookup_only(host: &Host) -> bool {
    let Host::Name(name) = host else { return false };
    name.suffixes().any(|suffix| matches!(suffix, "invalid" | "in-addr.arpa" | "ip6.arpa"))
}

/// Returns a comment for each parent domain with several hosts. A domain under which anyone can
/// get a name, such as `github.io`, is never suggested.
fn wildcard_suggestions(hosts: &BTreeSet<&Host>) -> Vec<DraftEntry> {
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    for host in hosts {
        if let Host::Name(name) = host
            && let Some(parent) = name.suffixes().nth(1)
            && parent.contains('.')
        {
            *counts.entry(parent).or_default() += 1;
        }
    }
    let mut suggestions = Vec::new();
    for (parent, count) in counts {
        let wildcard = NamePattern { scope: NameScope::Subdomains, labels: parent.into() };
        if count >= MIN_HOSTS_FOR_WILDCARD && shared_suffix(&wildcard).is_none() {
            suggestions.push(DraftEntry::Comment(format!(
                "- \"*.{parent}\" would cover {count} of these hosts, and every other subdomain"
            )));
        }
    }
    suggestions
}
