//! Synthetic addresses: the answers of our DNS server, each of which stands for one allowed name.
//!
//! A synthetic address grants nothing. It tells the gate which name a connection is for, and the
//! gate then judges and resolves that name like any other.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr};

use parking_lot::Mutex;

use crate::model::Name;

/// 198.18.0.0/15 is reserved for benchmarks (RFC 2544), so no origin is there.
const FIRST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The address that the self-test dials. It is the only one in the range that no name can get.
pub const PROBE_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 254);
const COUNT: u32 = PROBE_ADDRESS.to_bits() - FIRST.to_bits();
/// This is far below the number of addresses, so an evicted address is not reused for a long time.
const MAX_NAMES: usize = 4096;

/// The synthetic addresses of one sandbox. They mean nothing to any other sandbox.
#[derive(Default)]
pub(super) struct FakeIps(Mutex<Table>);

/// Addresses are assigned in turn, and stored as offsets from `FIRST`.
struct Table {
    offsets: HashMap<Name, u32>,
    /// The newest name comes first, and its offset is the one before `next`.
    names: VecDeque<Name>,
    next: u32,
}

impl Default for Table {
    /// The first offset is random, so that an answer which a client cached before a restart is
    /// unlikely to stand for another name afterwards.
    fn default() -> Self {
        Self { offsets: HashMap::new(), names: VecDeque::new(), next: fastrand::u32(..COUNT) }
    }
}

impl FakeIps {
    pub fn address_for(&self, name: &Name) -> Ipv4Addr {
        Ipv4Addr::from_bits(FIRST.to_bits() + self.0.lock().offset_of(name.clone()))
    }

    pub fn name_at(&self, ip: IpAddr) -> Option<Name> {
        let offset = offset(ip)?;
        self.0.lock().name_at(offset).cloned()
    }
}

pub fn is_fake_ip(ip: IpAddr) -> bool {
    offset(ip).is_some()
}

fn offset(ip: IpAddr) -> Option<u32> {
    let IpAddr::V4(ip) = ip else { return None };
    ip.to_bits().checked_sub(FIRST.to_bits()).filter(|&offset| offset < COUNT)
}

impl Table {
    fn offset_of(&mut self, name: Name) -> u32 {
        // A name that is about to be evicted gets a new address, so that the address stays valid
        // for as long as the client caches the answer.
        let is_recent = |offset: &&u32| self.age_of(**offset) < MAX_NAMES / 2;
        if let Some(&offset) = self.offsets.get(&name).filter(is_recent) {
            return offset;
        }
        let offset = self.next;
        self.next = (offset + 1) % COUNT;
        self.offsets.insert(name.clone(), offset);
        self.names.push_front(name);
        if self.names.len() > MAX_NAMES
            && let Some(oldest) = self.names.pop_back()
            && self.offsets.get(&oldest).is_some_and(|&offset| self.age_of(offset) == MAX_NAMES)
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
        ((self.next + COUNT - 1 - offset) % COUNT) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_bounded_and_a_name_in_use_is_never_forgotten() {
        let name = |number: u32| match format!("n{number}.test").parse() {
            Ok(crate::model::Host::Name(name)) => name,
            other => panic!("{other:?}"),
        };
        let mut table = Table::default();
        let mut kept = table.offset_of(name(0));
        let forgotten = table.offset_of(name(1));
        for number in 2..COUNT + 1000 {
            let offset = table.offset_of(name(number));
            assert_eq!(table.name_at(offset), Some(&name(number)));
            if number % 1000 == 0 {
                assert_eq!(table.name_at(kept), Some(&name(0)));
                kept = table.offset_of(name(0));
            }
            if number == COUNT / 2 {
                assert_eq!(table.name_at(forgotten), None);
            }
        }
        assert!(table.offsets.len() <= MAX_NAMES && table.names.len() == MAX_NAMES);
    }
}
