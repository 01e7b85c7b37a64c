//! One entry of an `allow` or `deny` list.

use std::fmt;
use std::time::SystemTime;

use ipnet::IpNet;

use super::finding::Position;
use super::inspection::Inspection;
use super::pattern::Pattern;
use crate::model::{Address, Protocol, Scope, address};

/// The ports of an allow rule that names none.
const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Clone, Debug)]
pub struct Rule {
    pub pattern: Pattern,
    /// Sorted. Empty if the rule names none.
    pub ports: Box<[u16]>,
    pub networks: Box<[IpNet]>,
    pub protocol: Option<Protocol>,
    /// The first instant at which the rule no longer holds.
    pub expires: Option<SystemTime>,
    pub inspection: Option<Box<Inspection>>,
    /// Its author's note.
    pub reason: Option<Box<str>>,
    pub position: Position,
}

impl Rule {
    /// The ports that the rule opens, as an allow rule.
    pub fn allowed_ports(&self) -> &[u16] {
        if self.ports.is_empty() { &WEB_PORTS } else { &self.ports }
    }

    pub fn denies_port(&self, port: u16) -> bool {
        self.ports.is_empty() || self.ports.contains(&port)
    }

    pub fn protocol_on(&self, port: u16) -> Protocol {
        self.protocol.unwrap_or(Protocol::default_for(port))
    }

    pub fn is_expired(&self, now: SystemTime) -> bool {
        self.expires.is_some_and(|end| end <= now)
    }

    /// Whether a host that the rule matches may be reached at this address.
    pub fn opens(&self, address: Address) -> bool {
        let itself = match &self.pattern {
            Pattern::Range(r) if address::is_single(r) || address::is_wholly_non_public(r) => {
                Some(r)
            }
            _ => None,
        };
        let ranges = self.networks.iter().chain(itself);
        let mut holding = ranges.filter(|range| address.forms().any(|ip| range.contains(&ip)));
        match address.scope() {
            Scope::Public => true,
            Scope::NonPublic => holding.next().is_some(),
            Scope::Metadata => holding.any(address::is_single),
        }
    }

    /// Whether the two differ only in their note and their place.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        (&self.pattern, &self.ports, &self.networks, self.protocol, self.expires)
            == (&other.pattern, &other.ports, &other.networks, other.protocol, other.expires)
            && self.inspection == other.inspection
    }
}

/// The canonical host and ports: `*.example.com`, `git.example.com:22,443`.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.pattern, &*self.ports) {
            (Pattern::Range(IpNet::V6(_)), [_, ..]) => write!(f, "[{}]", self.pattern)?,
            (pattern, _) => pattern.fmt(f)?,
        }
        for (place, port) in self.ports.iter().enumerate() {
            write!(f, "{}{port}", if place == 0 { ':' } else { ',' })?;
        }
        Ok(())
    }
}

crate::model::serialize_as_text!(Rule);
