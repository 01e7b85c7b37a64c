//! Synthetic addresses: the answers of our DNS server, each of which stands for one allowed name.
//!
//! A synthetic address grants nothing. It tells the gate which name a connection is for, and the
//! gate then judges and resolves that name like any other.
//!
//! A restart forgets the names. So that an address which a client has cached cannot stand for another
//! name afterwards, successive starts take turns with the range: with seven parts, a start uses
//! every seventh address, and the next start uses the addresses that follow those.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;
use std::sync::LazyLock;

use ipnet::{IpNet, Ipv4Net};
use parking_lot::Mutex;

use crate::model::{Host, Name};

/// The answer to a self-test probe's query, and what a probe dials in a namespace that redirects
/// every address. Neither use depends on the configured range.
pub const PROBE_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 254);
/// `run` sets this to its range in the sandbox, for a proxy that is started in there.
pub const OUTER_RANGE_VARIABLE: &str = "SANDGATE_OUTER_FAKE_IP_RANGE";
const MAX_NAMES: usize = 4096;
const MAX_PREFIX_LEN: u8 = 24;
/// The range is divided into more than two parts only if each then has this many addresses.
const MIN_PART_LEN: u32 = 4 * MAX_NAMES as u32;
/// A connection to one of these never reaches the redirect rules, or must not be trusted to.
const UNUSABLE_RANGES: [(Ipv4Net, &str); 4] = [
    (Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8), "loopback"),
    (Ipv4Net::new_assert(Ipv4Addr::new(0, 0, 0, 0), 8), "unspecified"),
    (Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16), "link-local"),
    (Ipv4Net::new_assert(Ipv4Addr::new(224, 0, 0, 0), 4), "multicast"),
];

/// The value of `--fake-ip-range`. Names get all its addresses but the first and the last two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FakeIpRange {
    network: Ipv4Net,
    /// The number of this start of the proxy, which picks its part of the range.
    pub generation: u32,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RangeError {
    #[error("expected an IPv4 range, such as {}", FakeIpRange::DEFAULT)]
    Syntax,
    #[error("the address is not the start of its range: write {0}")]
    HostBitsSet(Ipv4Net),
    #[error("the range is too small: use a /{MAX_PREFIX_LEN} at least, and a /17 if you can")]
    TooSmall,
    #[error("the range overlaps the {1} addresses {0}: choose another")]
    Unusable(Ipv4Net, &'static str),
}

impl FakeIpRange {
    /// This range is reserved for benchmarks (RFC 2544), so no origin is there.
    pub const DEFAULT: Self =
        Self { network: Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15), generation: 0 };

    /// Returns the range of the sandbox in which a proxy with this range may be running. If no `run`
    /// has named it, that is the default range, unless the operator has moved away from that one.
    pub fn outer(self) -> Option<IpNet> {
        static NAMED: LazyLock<Option<FakeIpRange>> =
            LazyLock::new(|| std::env::var(OUTER_RANGE_VARIABLE).ok()?.parse().ok());
        NAMED
            .or((self.network == Self::DEFAULT.network).then_some(self))
            .map(|range: Self| range.network.into())
    }

    pub fn contains(self, ip: IpAddr) -> bool {
        matches!(ip, IpAddr::V4(ip) if self.network.contains(&ip))
    }

    pub fn overlaps(self, other: Ipv4Net) -> bool {
        self.network.contains(&other) || other.contains(&self.network)
    }

    /// Returns the address at which the self-test probes a firewall. No name can get it.
    pub fn probe_address(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.network.broadcast().to_bits() - 1)
    }

    fn parts(self) -> u32 {
        (self.usable() / MIN_PART_LEN).max(2)
    }

    fn usable(self) -> u32 {
        self.network.hostmask().to_bits() - 2
    }

    /// Returns the number of addresses in this generation's part.
    fn count(self) -> u32 {
        self.usable() / self.parts()
    }

    /// Most addresses stay free, so that an evicted one is not reused for a long time.
    fn max_names(self) -> usize {
        MAX_NAMES.min(self.count() as usize / 2)
    }

    fn address_at(self, offset: u32) -> Ipv4Addr {
        let first = self.network.network().to_bits() + 1 + self.generation % self.parts();
        Ipv4Addr::from_bits(first + offset * self.parts())
    }

    fn offset_of(self, ip: IpAddr) -> Option<u32> {
        let IpAddr::V4(ip) = ip else { return None };
        let offset = ip.to_bits().checked_sub(self.address_at(0).to_bits())? / self.parts();
        (offset < self.count() && self.address_at(offset) == ip).then_some(offset)
    }
}

impl FromStr for FakeIpRange {
    type Err = RangeError;

    fn from_str(text: &str) -> Result<Self, RangeError> {
        let network = text.trim().parse().map_err(|_| RangeError::Syntax)?;
        let range = Self { network, generation: 0 };
        if let Some(&(other, kind)) = UNUSABLE_RANGES.iter().find(|it| range.overlaps(it.0)) {
            Err(RangeError::Unusable(other, kind))
        } else if range.network.prefix_len() > MAX_PREFIX_LEN {
            Err(RangeError::TooSmall)
        } else if range.network != range.network.trunc() {
            Err(RangeError::HostBitsSet(range.network.trunc()))
        } else {
            Ok(range)
        }
    }
}

impl fmt::Display for FakeIpRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.network.fmt(f)
    }
}

/// The synthetic addresses of one sandbox. They mean nothing to any other sandbox.
#[derive(Default)]
pub(super) struct FakeIps(Mutex<Option<Table>>);

/// Addresses are assigned in turn, and stored as offsets in the range.
struct Table {
    range: FakeIpRange,
    offsets: HashMap<Name, u32>,
    /// The newest name comes first, and its offset is the one before `next`.
    names: VecDeque<Name>,
    next: u32,
}

impl FakeIps {
    pub fn address_for(&self, name: &Name, range: FakeIpRange) -> Ipv4Addr {
        let mut table = self.0.lock();
        let table = table.get_or_insert_with(|| Table::new(range));
        table.range.address_at(table.offset_of(name.clone()))
    }

    pub fn name_at(&self, ip: IpAddr) -> Option<Name> {
        let table = self.0.lock();
        let table = table.as_ref()?;
        table.name_at(table.range.offset_of(ip)?).cloned()
    }

    /// Returns the addresses and their names, newest first.
    pub fn export(&self) -> Vec<(Ipv4Addr, String)> {
        let Some(Table { range, names, next, .. }) = &*self.0.lock() else { return Vec::new() };
        let address = |age| range.address_at((next + range.count() - 1 - age) % range.count());
        (0..).zip(names).map(|(age, name)| (address(age), name.to_string())).collect()
    }

    /// Replaces the table with what another process has exported. If this process would not have
    /// assigned those addresses in that order, they all become stale instead.
    pub fn import(&self, entries: Vec<(Ipv4Addr, String)>, range: FakeIpRange) {
        *self.0.lock() = Table::from_entries(&entries, range);
    }
}

impl Table {
    /// The first offset is random, so that an answer from an earlier table with the same part of the
    /// range is unlikely to stand for another name.
    fn new(range: FakeIpRange) -> Self {
        let next = fastrand::u32(..range.count());
        Self { range, offsets: HashMap::new(), names: VecDeque::new(), next }
    }

    fn from_entries(entries: &[(Ipv4Addr, String)], range: FakeIpRange) -> Option<Self> {
        let mut table =
            Self { next: range.offset_of(entries.last()?.0.into())?, ..Self::new(range) };
        for (address, name) in entries.iter().rev() {
            let Ok(Host::Name(name)) = name.parse() else { return None };
            if range.address_at(table.assign(name)) != *address {
                return None;
            }
        }
        Some(table)
    }

    fn offset_of(&mut self, name: Name) -> u32 {
        let max_names = self.range.max_names();
        // A name that is about to be evicted gets a new address, so that the address stays valid
        // for as long as the client caches the answer.
        let is_recent = |offset: &&u32| self.age_of(**offset) < max_names / 2;
        if let Some(&offset) = self.offsets.get(&name).filter(is_recent) {
            return offset;
        }
        self.assign(name)
    }

    fn assign(&mut self, name: Name) -> u32 {
        let (offset, max_names) = (self.next, self.range.max_names());
        self.next = (offset + 1) % self.range.count();
        self.offsets.insert(name.clone(), offset);
        self.names.push_front(name);
        if self.names.len() > max_names
            && let Some(oldest) = self.names.pop_back()
            && self.offsets.get(&oldest).is_some_and(|&offset| self.age_of(offset) == max_names)
        {
            self.offsets.remove(&oldest);
        }
        offset
    }

    fn name_at(&self, offset: u32) -> Option<&Name> {
        self.names.get(self.age_of(offset))
    }

    /// Returns how many addresses have been assigned since this one.
    fn age_of(&self, offset: u32) -> usize {
        let count = self.range.count();
        ((self.next + count - 1 - offset) % count) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_bounded_and_a_name_in_use_is_never_forgotten() {
        for (range, max_names) in [(FakeIpRange::DEFAULT, 4096), (range("192.0.2.0/24"), 63)] {
            assert_table_is_bounded(range, max_names);
        }
    }

    fn range(text: &str) -> FakeIpRange {
        text.parse().unwrap()
    }

    #[test]
    fn no_name_gets_an_edge_of_the_range_or_its_probe_address() {
        assert_eq!(FakeIpRange::DEFAULT.probe_address(), PROBE_ADDRESS);
        for range in ["192.0.2.0/24", "240.0.0.0/4", "64.0.0.0/3"].map(range) {
            for ip in [range.network.network(), range.probe_address(), range.network.broadcast()] {
                assert!(range.contains(ip.into()) && range.offset_of(ip.into()).is_none());
            }
            let last = range.count() - 1;
            assert_eq!(range.offset_of(range.address_at(last).into()), Some(last));
        }
    }

    #[test]
    fn no_address_of_one_start_has_a_name_in_the_next_starts() {
        for (range, starts) in [(FakeIpRange::DEFAULT, 7), (range("192.0.2.0/24"), 2)] {
            let mut seen = std::collections::HashSet::new();
            for generation in 40..40 + starts {
                let range = FakeIpRange { generation, ..range };
                assert!(seen.iter().all(|&ip| range.offset_of(ip).is_none()));
                seen.extend((0..range.count()).map(|it| IpAddr::from(range.address_at(it))));
            }
            assert_eq!(seen.len() as u32, starts * range.count());
            assert!(!seen.contains(&range.probe_address().into()));
        }
    }

    #[test]
    fn an_imported_table_has_the_same_names_and_goes_on_in_the_same_way() {
        let (range, old, new) = (range("192.0.2.0/24"), FakeIps::default(), FakeIps::default());
        (0..500).for_each(|number| _ = old.address_for(&name(number % 50), range));
        new.import(old.export(), range);
        assert_eq!(new.export().len(), 63);
        for number in 0..200 {
            assert_eq!(old.export(), new.export());
            let name = name(number % 70);
            assert_eq!(old.address_for(&name, range), new.address_for(&name, range));
        }
        new.import(old.export(), FakeIpRange { generation: 1, ..range });
        assert!(new.export().is_empty());
    }

    fn name(number: u32) -> Name {
        match format!("n{number}.test").parse() {
            Ok(Host::Name(name)) => name,
            other => panic!("{other:?}"),
        }
    }

    fn assert_table_is_bounded(range: FakeIpRange, max_names: u32) {
        let mut table = Table::new(range);
        let mut kept = table.offset_of(name(0));
        let forgotten = table.offset_of(name(1));
        for number in 2..range.count() + 1000 {
            let offset = table.offset_of(name(number));
            assert_eq!(table.name_at(offset), Some(&name(number)));
            if number % (max_names / 4) == 0 {
                assert_eq!(table.name_at(kept), Some(&name(0)));
                kept = table.offset_of(name(0));
            }
            if number == max_names + 2 {
                assert_eq!(table.name_at(forgotten), None);
            }
        }
        assert!(
            table.offsets.len() <= table.names.len() && table.names.len() == max_names as usize
        );
    }
}
