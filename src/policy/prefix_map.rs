//! A map keyed by IP range, for address rules and for the `clients` of profiles.
//!
//! Finding every range that contains an address takes one hash lookup for each prefix length in
//! use.

use std::collections::{BTreeSet, HashMap, hash_map};
use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Clone, Debug)]
pub struct PrefixMap<T> {
    entries: HashMap<IpNet, T>,
    lengths: BTreeSet<u8>,
}

impl<T> PrefixMap<T> {
    pub fn entry(&mut self, range: IpNet) -> hash_map::Entry<'_, IpNet, T> {
        self.lengths.insert(range.prefix_len());
        self.entries.entry(range)
    }

    pub fn get(&self, range: &IpNet) -> Option<&T> {
        self.entries.get(range)
    }

    pub fn ranges(&self) -> impl Iterator<Item = &IpNet> {
        self.entries.keys()
    }

    /// Returns the values of the ranges that contain the address, with the longest prefix first.
    pub fn covering(&self, ip: IpAddr) -> impl Iterator<Item = &T> {
        let lengths = self.lengths.iter().rev();
        lengths.filter_map(move |&length| self.entries.get(&IpNet::new(ip, length).ok()?.trunc()))
    }
}

impl<T> Default for PrefixMap<T> {
    fn default() -> Self {
        Self { entries: HashMap::new(), lengths: BTreeSet::new() }
    }
}
