//! Classifies IP addresses as public, non-public or cloud metadata, following IANA's
//! special-purpose registries.
//!
//! The policy uses the class to stop an allowed name from resolving to an internal address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

/// The ranges that IANA lists as not globally reachable, plus multicast and site-local.
static NON_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    parse_ranges(
        "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12
         192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15
         198.51.100.0/24 203.0.113.0/24 224.0.0.0/4 240.0.0.0/4
         ::/96 ::ffff:0:0:0/96 64:ff9b:1::/48 100::/64 100:0:0:1::/64 2001::/23 2001:db8::/32
         2002::/16 3fff::/20 5f00::/16 fc00::/7 fe80::/10 fec0::/10 ff00::/8",
    )
});

/// The addresses at which clouds serve a machine's credentials. Azure's 168.63.129.16 is in public
/// address space, so `NON_PUBLIC` alone would miss it.
static METADATA: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    parse_ranges(
        "169.254.0.0/16 100.100.100.200/32 168.63.129.16/32
         fe80::/10 fd00:ec2::/32 fd20:ce::254/128 fd00:c1::a9fe:a9fe/128
         fd00:a9fe:a9fe::1/128 fd00:42::42/128",
    )
});

#[expect(clippy::expect_used, reason = "the tables are constants, and the tests read them")]
fn parse_ranges(table: &str) -> Vec<IpNet> {
    let parsed = table.split_whitespace().map(|range| range.parse().expect("a valid range"));
    let mut ranges = IpNet::aggregate(&parsed.collect());
    ranges.sort_unstable();
    ranges
}

/// `ranges` must be sorted and must not overlap, as `parse_ranges` leaves them.
fn has_address(ranges: &[IpNet], ip: IpAddr) -> bool {
    let starting_before = &ranges[..ranges.partition_point(|range| range.addr() <= ip)];
    starting_before.last().is_some_and(|range| range.contains(&ip))
}

/// An IP address that a target names or resolves to, together with its class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    ip: IpAddr,
    scope: Scope,
}

/// The class of an address, which decides what a rule must say to allow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Public,
    /// A rule must list a range that contains the address.
    NonPublic,
    /// A rule must list the exact address. A range that contains it is not enough.
    Metadata,
}

impl Address {
    pub fn new(ip: IpAddr) -> Self {
        let address = Self { ip: ip.to_canonical(), scope: Scope::Public };
        let is_in = |table: &[IpNet]| address.with_embedded().any(|ip| has_address(table, ip));
        if is_in(&METADATA) {
            Self { scope: Scope::Metadata, ..address }
        } else if is_in(&NON_PUBLIC) {
            Self { scope: Scope::NonPublic, ..address }
        } else {
            address
        }
    }

    /// Treats a public address as non-public if it belongs to this machine, so that an allowed name
    /// cannot lead to the machine's own services.
    pub fn local_if(self, is_own: bool) -> Self {
        match self.scope {
            Scope::Public if is_own => Self { scope: Scope::NonPublic, ..self },
            _ => self,
        }
    }

    pub fn ip(self) -> IpAddr {
        self.ip
    }

    /// Returns the address itself and any IPv4 address embedded in it, because a NAT64 translator
    /// or a tunnel would deliver the traffic there.
    pub fn with_embedded(self) -> impl Iterator<Item = IpAddr> {
        let embedded = match self.ip {
            IpAddr::V4(_) => None,
            IpAddr::V6(ip) => embedded_ipv4(ip).map(IpAddr::V4),
        };
        std::iter::once(self.ip).chain(embedded)
    }

    pub fn scope(self) -> Scope {
        self.scope
    }
}

fn embedded_ipv4(ip: Ipv6Addr) -> Option<Ipv4Addr> {
    let (high, low) = match ip.segments() {
        [0, 0, 0, 0, 0, 0, 0, 0 | 1] => return None,
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] // NAT64, RFC 6052
        | [0x64, 0xff9b, 1, _, _, _, high, low] // local-use NAT64, RFC 8215
        | [0, 0, 0, 0, 0 | 0xffff, 0, high, low] // IPv4-compatible and -translated
        | [0x2002, high, low, ..] => (high, low), // 6to4, RFC 3056
        _ => return None,
    };
    Some(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)))
}

/// Returns the IPv6 addresses that embed `ip`, one for each kind of embedding.
pub fn embeddings(ip: Ipv4Addr) -> impl Iterator<Item = IpAddr> {
    let ip = u128::from(ip.to_bits());
    let prefixes = [0x64_ff9b << 96, 0x64_ff9b_0001 << 80, 0, 0xffff << 48];
    let forms = prefixes.map(|prefix| prefix | ip).into_iter().chain([0x2002 << 112 | ip << 80]);
    forms.map(|bits| Ipv6Addr::from_bits(bits).into())
}

/// Returns the non-public and metadata ranges. The scope changes only at their boundaries.
pub fn special_ranges() -> impl Iterator<Item = &'static IpNet> {
    NON_PUBLIC.iter().chain(&*METADATA)
}

pub fn is_wholly_non_public(range: &IpNet) -> bool {
    NON_PUBLIC.iter().any(|special| special.contains(range))
}

/// Returns whether the range contains exactly one address.
pub fn is_single(range: &IpNet) -> bool {
    range.prefix_len() == range.max_prefix_len()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_scope(addresses: &str, scope: Scope) {
        for text in addresses.split_whitespace() {
            assert_eq!(Address::new(text.parse().unwrap()).scope(), scope, "{text}");
        }
    }

    #[test]
    fn the_search_agrees_with_a_scan_on_both_sides_of_every_boundary() {
        let beside = |ip: IpAddr, step: i8| match ip {
            IpAddr::V4(ip) => IpAddr::V4(ip.to_bits().wrapping_add_signed(step.into()).into()),
            IpAddr::V6(ip) => IpAddr::V6(ip.to_bits().wrapping_add_signed(step.into()).into()),
        };
        let boundaries = special_ranges().flat_map(|range| [range.network(), range.broadcast()]);
        for ip in boundaries.flat_map(|ip| [-1, 0, 1].map(|step| beside(ip, step))) {
            for table in [&*NON_PUBLIC, &*METADATA] {
                assert_eq!(has_address(table, ip), table.iter().any(|it| it.contains(&ip)), "{ip}");
            }
        }
    }

    #[test]
    fn special_ranges_are_not_public() {
        assert_scope(
            "0.0.0.0 0.255.0.1 10.0.0.1 100.64.0.0 100.127.255.255 127.0.0.1 172.31.255.255
             192.0.0.8 192.0.2.1 192.88.99.1 192.168.1.1 198.19.255.255 198.51.100.1 203.0.113.1
             224.0.0.1 255.255.255.255 :: ::1 64:ff9b:1::1 100::1 100:0:0:1::1 2001::1 2001:1ff::1
             2001:db8::1 3fff::1 5f00::1 fc00::1 fdff::1 fec0::1 ff02::1",
            Scope::NonPublic,
        );
    }

    #[test]
    fn addresses_next_to_special_ranges_are_public() {
        assert_scope(
            "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0
             198.20.0.0 223.255.255.255 2001:200::1 2003::1 ::ffff:11.0.0.1 64:ff9b::11.0.0.1",
            Scope::Public,
        );
    }

    #[test]
    fn an_embedded_ipv4_address_is_classified_too() {
        assert_scope(
            "::ffff:10.0.0.1 64:ff9b::127.0.0.1 ::11.0.0.1 ::ffff:0:11.0.0.1 2002:b00:1::",
            Scope::NonPublic,
        );
        assert_scope(
            "::ffff:169.254.169.254 64:ff9b::169.254.169.254 2002:a9fe:a9fe:: 64:ff9b:1::a9fe:a9fe",
            Scope::Metadata,
        );
    }

    #[test]
    fn metadata_addresses_have_their_own_scope() {
        assert_scope(
            "169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 fe80::1 fd00:ec2::254
             fd20:ce::254 fd00:c1::a9fe:a9fe fd00:a9fe:a9fe::1 fd00:42::42",
            Scope::Metadata,
        );
    }

    #[test]
    fn the_machines_own_public_address_is_not_public() {
        let own = Address::new("11.0.0.1".parse().unwrap()).local_if(true);
        assert_eq!(own.scope(), Scope::NonPublic);
    }

    #[test]
    fn a_range_may_span_adjacent_special_ranges() {
        assert!(is_wholly_non_public(&"224.0.0.0/3".parse().unwrap()));
        assert!(!is_wholly_non_public(&"10.0.0.0/7".parse().unwrap()));
    }
}
