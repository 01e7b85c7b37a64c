//! Reads the firewall's counts of blocked packets for each link.
//!
//! The kernel counts by a link's name, and a new link can take the name of a deleted one. The counts
//! are returned by index, and a new link's count leaves out the packets of its predecessor.

use std::collections::HashMap;
use std::io;
use std::time::Instant;

use parking_lot::Mutex;

use super::ruleset::{BLOCKED_UDP, DROPPED_DNS, TABLE};
use crate::netns::nftables::Nftables;
use crate::netns::routes::Routes;
use crate::netns::socket_factory::CurrentNamespace;
use crate::wire::packet_log::{COUNTER_TIMEOUT, Cause, DropCount};

pub struct DropCounters {
    nftables: Nftables,
    routes: Routes,
    last_readings: Mutex<HashMap<(Cause, Vec<u8>), Reading>>,
}

#[derive(Clone, Copy)]
struct Reading {
    table_handle: u64,
    link: u32,
    packets: u64,
    /// How many of the packets came from earlier links with the same name.
    inherited: u64,
    changed_at: Instant,
}

impl DropCounters {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            nftables: Nftables::of(&CurrentNamespace)?,
            routes: Routes::of(&CurrentNamespace)?,
            last_readings: Mutex::default(),
        })
    }

    /// This blocks. There are no counts while the table is missing or being replaced.
    pub fn read(&self) -> Vec<DropCount> {
        self.try_read().unwrap_or_default()
    }

    fn try_read(&self) -> Option<Vec<DropCount>> {
        let mut readings = self.last_readings.lock();
        let table_handle = self.nftables.handle(TABLE)?;
        let sets = [(Cause::Udp, BLOCKED_UDP), (Cause::DnsFlood, DROPPED_DNS)]
            .map(|(cause, set)| (cause, self.nftables.packet_counts(TABLE, set)));
        if self.nftables.handle(TABLE)? != table_handle {
            return None;
        }
        let links = self.routes.links().ok()?;
        let indexes: HashMap<_, _> = links.iter().map(|link| (&link.name, link.index)).collect();
        readings.retain(|_, last| {
            last.table_handle == table_handle && last.changed_at.elapsed() < COUNTER_TIMEOUT
        });
        let mut counts = Vec::new();
        for (cause, elements) in sets {
            for (name, packets) in elements.unwrap_or_default() {
                let index = indexes.get(&name).copied();
                let key = (cause, name);
                let last = readings.get(&key).copied().filter(|last| last.packets <= packets);
                // A link that has been deleted keeps the index that it last had.
                let Some(link) = index.or(last.map(|last| last.link)) else { continue };
                let inherited = match last {
                    Some(last) if last.link == link => last.inherited,
                    Some(last) => last.packets,
                    None => 0,
                };
                let unchanged = last.filter(|last| last.packets == packets);
                let changed_at = unchanged.map_or_else(Instant::now, |last| last.changed_at);
                readings
                    .insert(key, Reading { table_handle, link, packets, inherited, changed_at });
                counts.push(DropCount { cause, link, packets: packets - inherited, table_handle });
            }
        }
        Some(counts)
    }
}
