//! Looks for attempts that one profile treats better than another.
//!
//! Such an attempt owes that to an allow rule that came, a deny rule that went, or the mode. And
//! if there is one, there is one among the typical names, the cuts, the ports that rules name,
//! and the moments at which rules expire. So those are all that need to be tried.

use std::collections::BTreeSet;
use std::time::SystemTime;

use ipnet::IpNet;

use crate::model::{Address, Content, Host, Reason, RequestLine, Target};
use crate::policy::{Facts, Mode, Outcome, Pattern, Profile, Rule, denial_reason};
use crate::review::address_ranges::AddressRanges;
use crate::review::name_sets::any_name;

pub struct Search<'a> {
    pub from: &'a Profile,
    pub to: &'a Profile,
    pub cuts: &'a AddressRanges,
    pub now: SystemTime,
}

/// An attempt that fares better under `to`.
pub struct Gain {
    pub target: Target,
    pub address: Option<Address>,
    pub content: Content,
    pub request: Option<RequestLine>,
    pub at: SystemTime,
    pub before: Outcome,
}

pub enum Example {
    Found(Box<Gain>),
    /// The patterns are too tangled to rule one out.
    Possible,
}

impl Search<'_> {
    /// What the rule admits, and was refused for another reason than a deny rule.
    pub fn by_new_allow(&self, rule: &Rule) -> Vec<Gain> {
        let mut addresses = vec![None];
        if matches!(rule.pattern, Pattern::Names(_)) {
            // A public address in `networks` counts too: it may be the proxy's own machine's.
            let ips = rule.networks.iter().flat_map(|range| self.cuts.leading_to(range));
            addresses.extend(ips.map(|ip| Some(Address::new(ip).owned_if(true))));
        }
        let hosts = self.hosts_of(&rule.pattern);
        let gains =
            hosts.iter().flat_map(|host| self.gains(host, rule.allowed_ports(), &addresses));
        let is_owed = |gain: &Gain| {
            // A rule that speaks of requests can admit one on a connection that another admits.
            let admits = denial_reason(rule, gain.facts(), gain.at).is_none();
            gain.before != Outcome::Deny(Reason::DenyRule)
                && (admits || (rule.inspection.is_some() && !rule.is_expired(gain.at)))
        };
        gains.filter(is_owed).collect()
    }

    /// Something that the rule denied, and that passes now.
    pub fn by_lifted_deny(&self, rule: &Rule) -> Option<Example> {
        let is_owed = |gain: &Gain| {
            gain.before == Outcome::Deny(Reason::DenyRule) || rule.inspection.is_some()
        };
        let found = self.under(rule, &rule.ports, is_owed);
        found.or_else(|| self.may_deny_less(rule).then_some(Example::Possible))
    }

    /// With its last such rule gone, a host's requests fall to whatever plain rule allows it.
    pub fn by_lifted_inspection(&self, rule: &Rule) -> bool {
        let is_owed = |gain: &Gain| self.to.inspecting(&gain.target).next().is_none();
        rule.inspection.is_some() && self.under(rule, rule.allowed_ports(), is_owed).is_some()
    }

    /// A gain where a rule of `from` used to hold, on its ports or else on any.
    fn under(
        &self,
        rule: &Rule,
        ports: &[u16],
        is_owed: impl Fn(&Gain) -> bool,
    ) -> Option<Example> {
        let find = |host: &Host, addresses: &[Option<Address>]| {
            let ports = if ports.is_empty() { self.open_ports(host) } else { ports.to_vec() };
            self.gains(host, &ports, addresses)
                .into_iter()
                .find(&is_owed)
                .map(Box::new)
                .map(Example::Found)
        };
        let in_pattern =
            |pattern: &Pattern| self.hosts_of(pattern).iter().find_map(|host| find(host, &[None]));
        let mut allowed = self.to.allow_rules().map(|rule| &rule.pattern);
        match &rule.pattern {
            Pattern::Any => in_pattern(&Pattern::Any).or_else(|| allowed.find_map(in_pattern)),
            Pattern::Names(denied) => in_pattern(&rule.pattern).or_else(|| {
                allowed.take_while(|_| denied.is_wildcard()).find_map(|pattern| {
                    let Pattern::Names(allowed) = pattern else { return None };
                    let Some(both) = denied.overlap(allowed) else {
                        return Some(Example::Possible);
                    };
                    both.into_iter().find_map(|names| in_pattern(&Pattern::Names(names)))
                })
            }),
            Pattern::Range(range) => {
                let literal =
                    self.cuts.leading_to(range).find_map(|ip| find(&Host::Ip(ip), &[None]));
                literal.or_else(|| self.resolving_into(range, find))
            }
        }
    }

    /// In `observe` mode a rule pins its protocol, so that removing it can let more through.
    pub fn by_lifted_protocol(&self, rule: &Rule) -> bool {
        let is_owed = |gain: &Gain| {
            gain.before == Outcome::Deny(Reason::ProtocolMismatch)
                && matches!(self.to.decide(gain.facts(), gain.at).outcome(), Outcome::Observe(_))
        };
        (self.from.mode, self.to.mode) == (Mode::Observe, Mode::Observe)
            && (self.hosts_of(&rule.pattern).iter())
                .any(|host| self.gains(host, rule.allowed_ports(), &[None]).iter().any(is_owed))
    }

    /// A range under `deny` also holds back the names that resolve into it.
    fn resolving_into(
        &self,
        range: &IpNet,
        find: impl Fn(&Host, &[Option<Address>]) -> Option<Example>,
    ) -> Option<Example> {
        let addresses: Vec<_> = self.cuts.leading_to(range).map(Address::new).collect();
        let mut rules =
            self.to.allow_rules().filter(|rule| matches!(rule.pattern, Pattern::Names(_)));
        let listed = rules.find_map(|rule| {
            let opened: Vec<_> =
                addresses.iter().copied().filter(|&at| rule.opens(at)).map(Some).collect();
            let hosts = if opened.is_empty() { Vec::new() } else { self.hosts_of(&rule.pattern) };
            hosts.iter().find_map(|host| find(host, &opened))
        });
        listed.or_else(|| find(&any_name(), &addresses.into_iter().map(Some).collect::<Vec<_>>()))
    }

    pub(super) fn hosts_of(&self, pattern: &Pattern) -> Vec<Host> {
        match pattern {
            Pattern::Any => [any_name()].into_iter().chain(self.cuts.all().map(Host::Ip)).collect(),
            Pattern::Names(names) => names.typical().map(Host::Name).collect(),
            Pattern::Range(range) => self.cuts.within(range).map(Host::Ip).collect(),
        }
    }

    /// The ports on which `to` may let the host through, with one for all that no rule names.
    fn open_ports(&self, host: &Host) -> Vec<u16> {
        let mut ports: BTreeSet<_> =
            self.to.allowing(host).flat_map(Rule::allowed_ports).copied().collect();
        if self.to.mode == Mode::Observe {
            let is_unnamed =
                |port: &u16| !self.to.deny_rules().any(|rule| rule.ports.contains(port));
            let unnamed =
                (1..=u16::MAX).rev().filter(|port| !ports.contains(port)).find(is_unnamed);
            ports.extend([80, 443].into_iter().chain(unnamed));
        }
        let mut ports = Vec::from_iter(ports);
        // The likeliest makes the best example.
        ports.sort_by_key(|&port| port != 443);
        ports
    }

    fn gains(&self, host: &Host, ports: &[u16], addresses: &[Option<Address>]) -> Vec<Gain> {
        let rules = self.from.allowing(host).chain(self.to.allowing(host));
        let expiries = rules.filter_map(|rule| rule.expires).filter(|&end| end > self.now);
        let moments: BTreeSet<_> = expiries.chain([self.now]).collect();
        let contents =
            [Content::Tls(Some(host.clone())), Content::Http(Some(host.clone())), Content::Opaque];
        let mut gains = Vec::new();
        for target in ports.iter().map(|&port| Target { host: host.clone(), port }) {
            for (&address, &at) in pairs(addresses, &moments) {
                let known = Facts { address, ..Facts::of(&target) };
                for (content, request) in pairs(&contents, &self.requests(known)) {
                    let facts =
                        Facts { content: Some(content), request: request.as_ref(), ..known };
                    let [before, after] =
                        [self.from, self.to].map(|side| side.decide(facts, at).outcome());
                    if after.access() > before.access() {
                        let (target, content, request) =
                            (target.clone(), content.clone(), request.clone());
                        gains.push(Gain { target, address, content, request, at, before });
                    }
                }
            }
        }
        gains
    }
}

fn pairs<A: IntoIterator<Item: Copy>, B: IntoIterator + Copy>(
    first: A,
    second: B,
) -> impl Iterator<Item = (A::Item, B::Item)> {
    first.into_iter().flat_map(move |a| second.into_iter().map(move |b| (a, b)))
}

impl Gain {
    fn facts(&self) -> Facts<'_> {
        Facts {
            target: &self.target,
            address: self.address,
            content: Some(&self.content),
            request: self.request.as_ref(),
        }
    }
}
