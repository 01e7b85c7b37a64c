//! The addresses that our DNS server hands out, each standing for one allowed name.
//!
//! A stand-in grants nothing. It tells the gate which name a connection means, and the gate
//! judges and resolves that name as it would any other.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use parking_lot::Mutex;

use super::identity::Caller;
use crate::model::{Host, Name, Target};

/// 198.18.0.0/15 is set aside for benchmarks (RFC 2544), so no origin is there.
const FIRST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// What the self-test dials, and the one address of the range that stands for no name.
pub const PROBE_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 254);
const COUNT: u32 = PROBE_ADDRESS.to_bits() - FIRST.to_bits();
/// Far fewer than there are addresses, so that a forgotten one long stands for nothing.
const MAX_NAMES: usize = 4096;

/// One sandbox's. They mean nothing to another.
#[derive(Default)]
pub struct FakeIps(Mutex<Table>);

struct Table {
    offsets: HashMap<Name, u32>,
    /// The newest first. Its offset is the one before `next`.
    keys: VecDeque<Name>,
    next: u32,
}

impl Default for Table {
    /// It starts anywhere, so that an answer cached before a restart hardly means another name.
    fn default() -> Self {
        Self { offsets: HashMap::new(), keys: VecDeque::new(), next: fastrand::u32(..COUNT) }
    }
}

impl Caller {
    pub fn fake_ip_for(&self, name: &Name) -> Ipv4Addr {
        if self.is_probe() {
            return PROBE_ADDRESS;
        }
        Ipv4Addr::from_bits(
            FIRST.to_bits() + self.sandbox.fake_ips.0.lock().offset_of(name.clone()),
        )
    }

    /// What the caller means by an address: the name that it stands for, or else itself.
    pub fn target_at(&self, destination: SocketAddr) -> Target {
        if let Some(probe) = &self.probe {
            return probe.overrides.target.clone();
        }
        let (ip, table) = (destination.ip().to_canonical(), &self.sandbox.fake_ips.0);
        let name = offset(ip).and_then(|offset| table.lock().key_at(offset).cloned());
        Target { host: name.map_or(ip.into(), Host::Name), port: destination.port() }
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
    fn offset_of(&mut self, key: Name) -> u32 {
        // One that is about to be forgotten is given afresh, so that it outlives its answer.
        let is_young = |offset: &&u32| self.age_of(**offset) < MAX_NAMES / 2;
        if let Some(&offset) = self.offsets.get(&key).filter(is_young) {
            return offset;
        }
        let offset = self.next;
        self.next = (offset + 1) % COUNT;
        self.offsets.insert(key.clone(), offset);
        self.keys.push_front(key);
        if self.keys.len() > MAX_NAMES
            && let Some(oldest) = self.keys.pop_back()
            && self.offsets.get(&oldest).is_some_and(|&offset| self.age_of(offset) == MAX_NAMES)
        {
            self.offsets.remove(&oldest);
        }
        offset
    }

    fn key_at(&self, offset: u32) -> Option<&Name> {
        self.keys.get(self.age_of(offset))
    }

    fn age_of(&self, offset: u32) -> usize {
        ((self.next + COUNT - 1 - offset) % COUNT) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_bounded_and_a_name_in_use_is_never_forgotten() {
        let key = |number: u32| match format!("n{number}.test").parse() {
            Ok(Host::Name(name)) => name,
            other => panic!("{other:?}"),
        };
        let mut table = Table::default();
        let mut kept = table.offset_of(key(0));
        let forgotten = table.offset_of(key(1));
        for number in 2..COUNT + 1000 {
            let offset = table.offset_of(key(number));
            assert_eq!(table.key_at(offset), Some(&key(number)));
            if number % 1000 == 0 {
                assert_eq!(table.key_at(kept), Some(&key(0)));
                kept = table.offset_of(key(0));
            }
            if number == COUNT / 2 {
                assert_eq!(table.key_at(forgotten), None);
            }
        }
        assert!(table.offsets.len() <= MAX_NAMES && table.keys.len() == MAX_NAMES);
    }
}
