//! One entry of an `allow` or `deny` list.
//!
//! `document` builds rules, `rule_set` finds those that match a host, and `decide` checks the rest
//! of their conditions with the methods here.

use std::fmt;
use std::num::{NonZeroU64, ParseIntError};
use std::str::FromStr;
use std::time::SystemTime;

use ipnet::IpNet;

use super::finding::Position;
use super::git::GitAccess;
use super::inspection::{Injection, Inspection};
use super::pattern::Pattern;
use crate::model::{Address, Protocol, RecordKind, Scope, address};

/// The ports of an allow rule that names none. A deny rule that names none denies every port.
pub(super) const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Clone, Debug)]
pub struct Rule {
    pub pattern: Pattern,
    /// The ports that the rule names, sorted. The list may be empty.
    pub ports: Box<[u16]>,
    /// The non-public ranges that a matching name may resolve to.
    pub networks: Box<[IpNet]>,
    pub protocol: Option<Protocol>,
    /// The record types that a sandbox may look up for a matching name, sorted.
    pub dns: Box<[RecordKind]>,
    /// The first instant at which the rule no longer applies.
    pub expires: Option<SystemTime>,
    pub inspection: Option<Box<Inspection>>,
    /// The author's note, from the `reason` key. It has no effect on decisions.
    pub reason: Option<Box<str>>,
    pub position: Position,
    /// The grant that the rule comes from. Its `position` is then that of the rule in `grants` that
    /// covers it.
    pub grant: Option<GrantId>,
}

/// The id of a grant, written as 12 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GrantId(NonZeroU64);

impl GrantId {
    /// Makes an id from the low 48 bits of a random number.
    pub fn new(random: u64) -> Self {
        Self(NonZeroU64::new(random & 0xffff_ffff_ffff).unwrap_or(NonZeroU64::MIN))
    }
}

impl fmt::Display for GrantId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

impl FromStr for GrantId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = u64::from_str_radix(text, 16)?;
        Ok(Self(NonZeroU64::new(number).unwrap_or(NonZeroU64::MAX)))
    }
}

impl Rule {
    /// Returns the ports that the rule allows, if it is an allow rule.
    pub fn allowed_ports(&self) -> &[u16] {
        if self.ports.is_empty() { &WEB_PORTS } else { &self.ports }
    }

    pub fn denies_port(&self, port: u16) -> bool {
        self.ports.is_empty() || self.ports.contains(&port)
    }

    pub fn protocol_on(&self, port: u16) -> Protocol {
        self.protocol.unwrap_or(Protocol::default_for(port))
    }

    pub fn allows_only_plain_http(&self) -> bool {
        self.allowed_ports().iter().all(|&port| self.protocol_on(port) == Protocol::Http)
    }

    pub fn injection(&self) -> Option<&Injection> {
        self.inspection.as_ref()?.inject.as_deref()
    }

    pub fn git(&self) -> Option<&GitAccess> {
        self.inspection.as_ref()?.git.as_ref()
    }

    pub fn is_expired(&self, now: SystemTime) -> bool {
        self.expires.is_some_and(|end| end <= now)
    }

    /// Returns whether a host that the rule matches may be reached at this address.
    pub fn allows_address(&self, address: Address) -> bool {
        // The rule's own range counts as one of its `networks`, unless it mixes public and
        // non-public addresses. So `172.0.0.0/8` does not allow the private `172.16.0.0/12` by
        // accident. A grant never opens a non-public address.
        let own_range = match &self.pattern {
            _ if self.grant.is_some() => None,
            Pattern::Range(r) if address::is_single(r) || address::is_wholly_non_public(r) => {
                Some(r)
            }
            _ => None,
        };
        let ranges = self.networks.iter().chain(own_range);
        let mut containing =
            ranges.filter(|range| address.with_embedded().any(|ip| range.contains(&ip)));
        match address.scope() {
            Scope::Public => true,
            Scope::NonPublic => containing.next().is_some(),
            Scope::Metadata => containing.any(address::is_single),
        }
    }

    /// Returns whether two rules differ only in their note and their position.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        // Every field is named, so that a new rule key does not compile until it is compared here.
        let Self {
            pattern,
            ports,
            networks,
            protocol,
            dns,
            expires,
            inspection,
            reason: _,
            position: _,
            grant: _,
        } = self;
        *pattern == other.pattern
            && *ports == other.ports
            && *networks == other.networks
            && *protocol == other.protocol
            && *dns == other.dns
            && *expires == other.expires
            && *inspection == other.inspection
    }
}

/// Formats the canonical host and ports, as in `*.example.com` or `git.example.com:22,443`.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pattern.fmt_with_ports(f, &self.ports)
    }
}

crate::model::serialize_as_text!(Rule, GrantId);
