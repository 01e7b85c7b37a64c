//! Counts denials by host, in a bounded number of series, though sandboxes choose the hosts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::model::Host;

const MAX_SERIES: usize = 500;
const IDLE_EXPIRY: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct DeniedHosts {
    /// By profile, and then by host. `None` stands for all the hosts that found no room.
    profiles: HashMap<Arc<str>, HashMap<Option<Host>, Tally>>,
    series: usize,
}

struct Tally {
    count: u64,
    last_seen: Instant,
}

impl DeniedHosts {
    pub fn count(&mut self, profile: &Arc<str>, host: &Host, now: Instant) {
        let largest = self.profiles.values().map(HashMap::len).max().unwrap_or(0);
        let own = self.profiles.entry(profile.clone()).or_default();
        let named = Some(host.clone());
        // A profile below its fair share takes a series from the one that has the most.
        let has_room = self.series < MAX_SERIES || own.len() + 1 < largest;
        let key = if has_room || own.contains_key(&named) { named } else { None };
        let tally = own.entry(key).or_insert_with(|| {
            self.series += 1;
            Tally { count: 0, last_seen: now }
        });
        *tally = Tally { count: tally.count + 1, last_seen: now };
        if self.series > MAX_SERIES {
            self.evict();
        }
    }

    /// Drops the idle series, and lists the rest as profile, host and count.
    pub fn series(&mut self, now: Instant) -> impl Iterator<Item = (&str, String, u64)> {
        self.profiles.retain(|_, hosts| {
            hosts.retain(|_, tally| now.duration_since(tally.last_seen) < IDLE_EXPIRY);
            !hosts.is_empty()
        });
        self.series = self.profiles.values().map(HashMap::len).sum();
        self.profiles.iter().flat_map(|(profile, hosts)| {
            hosts.iter().map(move |(host, tally)| {
                (&**profile, host.as_ref().map_or("(other)".into(), Host::to_string), tally.count)
            })
        })
    }

    /// Removes the stalest series of the profile that has the most.
    fn evict(&mut self) -> Option<()> {
        let hosts = self.profiles.values_mut().max_by_key(|hosts| hosts.len())?;
        let stalest = hosts.iter().min_by_key(|(host, tally)| (host.is_none(), tally.last_seen))?;
        hosts.remove(&stalest.0.clone());
        self.series -= 1;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flood(table: &mut DeniedHosts, profile: &str, hosts: usize, now: Instant) {
        for number in 0..hosts {
            table.count(&profile.into(), &format!("h{number}.test").parse().unwrap(), now);
        }
    }

    #[test]
    fn a_noisy_profile_does_not_crowd_out_the_others() {
        let (mut table, now) = (DeniedHosts::default(), Instant::now());
        flood(&mut table, "noisy", 10_000, now);
        flood(&mut table, "quiet", 3, now);
        flood(&mut table, "late", 10_000, now);
        let mut share = |name| table.series(now).filter(|series| series.0 == name).count();
        let (noisy, quiet, late) = (share("noisy"), share("quiet"), share("late"));
        assert_eq!((quiet, noisy + quiet + late), (3, MAX_SERIES));
        assert!(noisy.abs_diff(late) <= 1, "{noisy} and {late}");
        assert!(table.series(now).any(|series| series == ("noisy", "(other)".into(), 9_500)));
    }

    #[test]
    fn idle_series_make_room() {
        let (mut table, start) = (DeniedHosts::default(), Instant::now());
        flood(&mut table, "p", 1000, start);
        let later = start + IDLE_EXPIRY;
        assert_eq!(table.series(later).count(), 0);
        flood(&mut table, "p", 1, later);
        assert_eq!(table.series(later).collect::<Vec<_>>(), [("p", "h0.test".into(), 1)]);
    }
}
