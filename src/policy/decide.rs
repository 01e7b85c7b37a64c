//! The decision. The proxy, `explain` and `check` all ask here, and nowhere else.

use std::fmt;
use std::time::SystemTime;

use super::rule::Rule;
use super::{Mode, Profile};
use crate::model::{Address, Content, Host, Protocol, Reason, RequestLine, Scope, Target};

/// Stands for the ports that no rule names.
pub const ANY_PORT: u16 = u16::MAX;

/// What is known of an attempt so far. Learning more can only take access away.
#[derive(Clone, Copy, Debug)]
pub struct Facts<'a> {
    pub target: &'a Target,
    /// What the name resolved to. A literal target is its own address.
    pub address: Option<Address>,
    pub content: Option<&'a Content>,
    pub request: Option<&'a RequestLine>,
}

#[derive(Clone, Copy, Debug)]
pub enum Verdict<'p> {
    Allow(&'p Rule),
    /// It passes only because the profile is in `observe` mode.
    Observe(Reason),
    Deny(Reason, Option<&'p Rule>),
}

/// A verdict without its rule, from the least access to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Deny(Reason),
    Observe(Reason),
    Allow,
}

impl<'a> Facts<'a> {
    pub fn of(target: &'a Target) -> Self {
        Self { target, address: None, content: None, request: None }
    }

    pub fn known_address(&self) -> Option<Address> {
        match self.target.host {
            Host::Ip(ip) => self.address.or(Some(Address::new(ip))),
            Host::Name(_) => self.address,
        }
    }
}

impl<'p> Verdict<'p> {
    pub fn passes(&self) -> bool {
        !matches!(self, Self::Deny(..))
    }

    pub fn outcome(&self) -> Outcome {
        match *self {
            Self::Allow(_) => Outcome::Allow,
            Self::Observe(reason) => Outcome::Observe(reason),
            Self::Deny(reason, _) => Outcome::Deny(reason),
        }
    }

    pub fn reason(&self) -> Option<Reason> {
        match *self {
            Self::Allow(_) => None,
            Self::Observe(reason) | Self::Deny(reason, _) => Some(reason),
        }
    }

    pub fn rule(&self) -> Option<&'p Rule> {
        match *self {
            Self::Allow(rule) => Some(rule),
            Self::Observe(_) => None,
            Self::Deny(_, rule) => rule,
        }
    }
}

impl Outcome {
    /// Its rank, whatever the reason: denied, observed, allowed.
    pub fn access(self) -> u8 {
        match self {
            Self::Deny(_) => 0,
            Self::Observe(_) => 1,
            Self::Allow => 2,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Allow => f.write_str("allow"),
            Self::Observe(reason) => write!(f, "observe ({reason})"),
            Self::Deny(reason) => write!(f, "deny ({reason})"),
        }
    }
}

impl Profile {
    pub fn decide(&self, facts: Facts<'_>, now: SystemTime) -> Verdict<'_> {
        match self.decide_connection(facts, now) {
            denial @ Verdict::Deny(..) => denial,
            passing => self.decide_request(passing, facts, now),
        }
    }

    fn decide_connection(&self, facts: Facts<'_>, now: SystemTime) -> Verdict<'_> {
        if let Some(rule) = self.denying(facts) {
            return Verdict::Deny(Reason::DenyRule, Some(rule));
        }
        // The reason comes from the rule that came nearest to admitting the attempt.
        let mut nearest = (Reason::NotListed, None);
        for rule in self.allowing(&facts.target.host) {
            match denial_reason(rule, facts, now) {
                None => return Verdict::Allow(rule),
                Some(reason) if nearness(reason) > nearness(nearest.0) => {
                    nearest = (reason, Some(rule));
                }
                Some(_) => {}
            }
        }
        match nearest {
            (reason @ (Reason::NotListed | Reason::PortNotAllowed | Reason::Expired), _)
                if self.mode == Mode::Observe =>
            {
                observe(reason, facts)
            }
            (reason, rule) => Verdict::Deny(reason, rule),
        }
    }

    /// A DNS question has no port, so it is judged on the one that serves it best.
    pub fn best_port(&self, host: &Host, now: SystemTime) -> u16 {
        let listed = self.allowing(host).flat_map(Rule::allowed_ports).copied();
        let unlisted = (self.mode == Mode::Observe).then_some(ANY_PORT);
        let merit = |&port: &u16| {
            self.decide(Facts::of(&Target { host: host.clone(), port }), now).outcome()
        };
        listed.chain(unlisted).max_by_key(merit).unwrap_or(ANY_PORT)
    }

    /// The allow rules whose pattern matches the host.
    pub fn allowing<'p>(&'p self, host: &Host) -> impl Iterator<Item = &'p Rule> {
        self.allow.iter().flat_map(move |set| set.matching(host))
    }

    pub fn denying(&self, facts: Facts<'_>) -> Option<&Rule> {
        self.deny_rules_for(facts).find(|rule| match &rule.inspection {
            Some(inspection) => facts.request.is_some_and(|request| inspection.denies(request)),
            None => true,
        })
    }

    /// Those for the host or its address, on this port, whatever they say of requests.
    pub fn deny_rules_for<'p>(&'p self, facts: Facts<'_>) -> impl Iterator<Item = &'p Rule> {
        let rules = self.deny.iter().filter(|set| !set.rules().is_empty()).flat_map(move |set| {
            let addresses = facts.known_address().into_iter().flat_map(Address::forms);
            set.matching(&facts.target.host).chain(addresses.flat_map(|ip| set.holding(ip)))
        });
        rules.filter(move |rule| rule.denies_port(facts.target.port))
    }
}

/// The first thing that keeps an allow rule for this host from admitting the attempt.
pub fn denial_reason(rule: &Rule, facts: Facts<'_>, now: SystemTime) -> Option<Reason> {
    if !rule.allowed_ports().contains(&facts.target.port) {
        Some(Reason::PortNotAllowed)
    } else if rule.is_expired(now) {
        Some(Reason::Expired)
    } else if facts.known_address().is_some_and(|address| !rule.opens(address)) {
        Some(Reason::PrivateAddress)
    } else {
        mismatch(rule.protocol_on(facts.target.port), facts)
    }
}

/// The wrong name in the right protocol is nearer than the wrong protocol.
fn nearness(reason: Reason) -> (Reason, bool) {
    match reason {
        Reason::SniMismatch | Reason::HostMismatch => (Reason::ProtocolMismatch, true),
        other => (other, false),
    }
}

/// Judges the attempt as though a bare rule listed it, so `observe` opens no private address.
fn observe<'p>(excused: Reason, facts: Facts<'_>) -> Verdict<'p> {
    if facts.known_address().is_some_and(|address| address.scope() != Scope::Public) {
        return Verdict::Deny(Reason::PrivateAddress, None);
    }
    match mismatch(Protocol::default_for(facts.target.port), facts) {
        Some(reason) => Verdict::Deny(reason, None),
        None => Verdict::Observe(excused),
    }
}

fn mismatch(protocol: Protocol, facts: Facts<'_>) -> Option<Reason> {
    let asked = &facts.target.host;
    match (protocol, facts.content?) {
        (Protocol::Tcp, Content::Opaque | Content::Tls(None)) => None,
        (Protocol::Tls | Protocol::Tcp, Content::Tls(name)) => {
            let agrees = matches!(asked, Host::Ip(_)) || name.as_ref() == Some(asked);
            (!agrees).then_some(Reason::SniMismatch)
        }
        (Protocol::Http | Protocol::Tcp, Content::Http(host))
        | (Protocol::Tls | Protocol::Tcp, Content::Https(host)) => {
            (host.as_ref() != Some(asked)).then_some(Reason::HostMismatch)
        }
        _ => Some(Reason::ProtocolMismatch),
    }
}
