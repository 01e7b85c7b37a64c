//! Proposes the narrowest policy that allows the traffic in an audit log.
//!
//! `sandgate learn` feeds it records from files, and `sandgate run --observe` feeds it live events.
//! Untrusted code chose the hosts, so the proposal never has a wildcard rule, and never has a
//! destination that a deny rule or the address check refused.
//!
//! Memory is fixed. Only the most frequent destinations are kept, but none that was refused is
//! forgotten.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use super::audit_record::{AuditRecord, format_destination};
use super::bloom_filter::BloomFilter;
use super::draft::{Draft, DraftEntry, DraftProfile, DraftRule};
use super::frequent::FrequentKeys;
use crate::model::{Address, Decision, Host, Learning, Reason, Scope};
use crate::policy::{NamePattern, NameScope, Policy, Verdict, shared_suffix};

/// A wildcard is suggested, as a comment, when this many hosts share a parent domain.
const MIN_HOSTS_FOR_WILDCARD: usize = 3;
const MAX_NETWORKS_PER_RULE: usize = 16;
/// One destination can take 5 KiB while it is printed, if it has a long name and many networks.
const MAX_DESTINATIONS: usize = 50_000;
/// The filter of forbidden destinations has room for this many times as many entries.
const FORBIDDEN_PER_DESTINATION: usize = 80;

pub struct Learner {
    /// An existing policy. What it already allows, or denies with a deny rule, is not proposed.
    base: Option<Arc<Policy>>,
    now: SystemTime,
    /// The destinations that may get a rule, with the non-public addresses that each resolved to.
    destinations: FrequentKeys<(String, Host, Option<u16>), BTreeSet<IpAddr>>,
    /// What a deny rule or the address check refused, or would refuse, by profile and host.
    forbidden: BloomFilter,
}

/// The usage of each host and port by one profile. The port is `None` for DNS queries.
type Destinations<'a> = BTreeMap<(&'a Host, Option<u16>), Usage<'a>>;

struct Usage<'a> {
    attempts: u64,
    networks: &'a BTreeSet<IpAddr>,
}

/// The ports of a host that are forbidden.
#[derive(Hash)]
enum Forbidden {
    /// A forbidden DNS query rules out the host on every port.
    AllPorts,
    Port(u16),
    /// This accompanies each `Port`.
    SomePort,
}

impl Learner {
    pub fn new(base: Option<Arc<Policy>>, now: SystemTime) -> Self {
        Self::with_capacity(MAX_DESTINATIONS, base, now)
    }

    /// Creates a learner that keeps at most `capacity` destinations.
    pub fn with_capacity(capacity: usize, base: Option<Arc<Policy>>, now: SystemTime) -> Self {
        let forbidden = BloomFilter::new(capacity * FORBIDDEN_PER_DESTINATION);
        Self { base, now, destinations: FrequentKeys::new(capacity), forbidden }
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

        if is_forbidden {
            let mut forbid = |ports| self.forbidden.insert((record.profile, &record.host, ports));
            match record.port {
                Some(port) => {
                    [Forbidden::Port(port), Forbidden::SomePort].into_iter().for_each(forbid)
                }
                None => forbid(Forbidden::AllPorts),
            }
        } else if !is_lookup_only(&record.host) {
            let key = (record.profile.into(), record.host.clone(), record.port);
            let networks = &mut self.destinations.add(key, record.count).value;
            if literal_ip.is_none() && networks.len() < MAX_NETWORKS_PER_RULE {
                networks.extend(non_public_ip);
            }
        }
    }

    /// Returns a sentence for each way in which the proposal is incomplete.
    pub fn omissions(&self) -> Vec<String> {
        let mut omissions = Vec::new();
        let evicted = self.destinations.evicted_count();
        if evicted > 0 {
            omissions.push(format!(
                "there are too many destinations, so {evicted} attempts to the least frequent were left out"
            ));
        }
        if self.forbidden.is_overfull() {
            omissions.push(
                "there are too many forbidden destinations, so some others were left out with them"
                    .into(),
            );
        }
        omissions
    }

    /// Returns the proposed policy as YAML, and the number of rules in it.
    pub fn propose(&self) -> (String, usize) {
        let mut by_profile: BTreeMap<&str, Destinations<'_>> = BTreeMap::new();
        for ((profile, host, port), entry) in self.destinations.sorted() {
            let usage = Usage { attempts: entry.count, networks: &entry.value };
            by_profile.entry(profile).or_default().insert((host, *port), usage);
        }
        let mut profiles = Vec::new();
        let mut rule_count = 0;
        for (name, destinations) in by_profile {
            let mut allow = Vec::new();
            let mut hosts = BTreeSet::new();
            for (&(host, port), usage) in &destinations {
                if self.should_propose(name, host, port, &destinations) {
                    allow.push(usage.to_entry(host, port));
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
        let mut yaml = Draft { heading, deny: Vec::new(), profiles }.to_yaml();
        for omission in self.omissions() {
            yaml += &format!("# Incomplete: {omission}.\n");
        }
        (yaml, rule_count)
    }

    fn should_propose(
        &self,
        profile: &str,
        host: &Host,
        port: Option<u16>,
        destinations: &Destinations<'_>,
    ) -> bool {
        let is_forbidden = |ports| self.forbidden.contains((profile, host, ports));
        if is_forbidden(Forbidden::AllPorts) {
            return false;
        }
        let Some(port) = port else {
            // A DNS query needs a rule of its own only if no connection shows which port was wanted.
            let mut connections = destinations.range((host, Some(0))..=(host, Some(u16::MAX)));
            return connections.next().is_none() && !is_forbidden(Forbidden::SomePort);
        };
        !is_forbidden(Forbidden::Port(port))
    }
}

impl Usage<'_> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_leaves_out_rare_destinations_and_makes_no_forbidden_one_acceptable() {
        let mut learner = Learner::with_capacity(100, None, SystemTime::now());
        let mut deny = |host: &str, reason, count| {
            learner.add_record(&AuditRecord {
                count,
                decision: Decision::Deny,
                reason: Some(reason),
                sandbox: "job",
                identified_by_address: None,
                profile: "default",
                host: host.parse().unwrap(),
                port: Some(443),
                address: None,
                request: None,
            });
        };
        deny("forbidden.test", Reason::DenyRule, 1);
        deny("early.test", Reason::NotListed, 200);
        (0..5000).for_each(|number| deny(&format!("h{number}.test"), Reason::NotListed, 1));
        deny("forbidden.test", Reason::NotListed, 200);
        deny("late.test", Reason::NotListed, 2);

        let (policy, rule_count) = learner.propose();
        assert!(policy.contains("early.test") && policy.contains("late.test"), "{policy}");
        assert!(rule_count <= 100 && !policy.contains("forbidden.test"), "{policy}");
        assert!(policy.contains(&format!("so {} attempts", 5000 - (rule_count - 2))), "{policy}");
    }
}
