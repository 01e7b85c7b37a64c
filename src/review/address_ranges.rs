//! Reasons about all the addresses in a range, by way of those at which a verdict can change.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::{IpAdd, IpNet};

use crate::model::Address;
use crate::model::address::{embeddings, special_ranges};
use crate::policy::{Pattern, Policy};

/// The first address of each range that matters, and the first one past it.
pub struct AddressRanges(BTreeSet<IpAddr>);

impl AddressRanges {
    pub fn of(policies: &[&Policy]) -> Self {
        let in_rules = policies.iter().flat_map(|policy| policy.rules()).flat_map(|rule| {
            let itself = if let Pattern::Range(range) = &rule.pattern { Some(range) } else { None };
            rule.networks.iter().chain(itself)
        });
        let clients = policies.iter().flat_map(|policy| policy.clients.ranges());
        let ranges = in_rules.chain(clients).copied().chain(special_ranges().copied());
        let edges = ranges.flat_map(|range| [range.network(), past(&range)]);
        // An IPv6 address is also judged by the IPv4 address inside it.
        let mut cuts: BTreeSet<_> = edges.flat_map(|ip| Address::new(ip).forms()).collect();
        cuts.extend(cuts.iter().flat_map(|&ip| embedded(ip)).collect::<Vec<_>>());
        Self(cuts)
    }

    pub fn all(&self) -> impl Iterator<Item = IpAddr> {
        self.0.iter().copied()
    }

    /// One address for each stretch of the range that the policies treat alike.
    pub fn within(&self, range: &IpNet) -> impl Iterator<Item = IpAddr> + use<'_> {
        self.0.range(range.network()..=range.broadcast()).copied()
    }

    /// Those, and then the IPv6 addresses that stand for them.
    pub fn leading_to(&self, range: &IpNet) -> impl Iterator<Item = IpAddr> + use<'_> {
        self.within(range).chain(self.within(range).flat_map(embedded))
    }
}

fn past(range: &IpNet) -> IpAddr {
    match range {
        IpNet::V4(range) => range.broadcast().saturating_add(1).into(),
        IpNet::V6(range) => range.broadcast().saturating_add(1).into(),
    }
}

fn embedded(ip: IpAddr) -> impl Iterator<Item = IpAddr> {
    let v4 = if let IpAddr::V4(ip) = ip { Some(ip) } else { None };
    v4.into_iter().flat_map(embeddings)
}
