//! Counts denials by host, for `sandgate_denied_hosts_total`.
//!
//! Sandboxes choose the hosts, so the number of series is bounded. The series are shared evenly
//! among the profiles that need them, so that one profile cannot hide the denials of another.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::model::Host;

const MAX_SERIES: usize = 500;
const IDLE_EXPIRY: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct DeniedHosts {
    /// The series by profile and host. The host `None` counts all hosts that have no series.
    profiles: HashMap<Arc<str>, HashMap<Option<Host>, Series>>,
    series_count: usize,
}

struct Series {
    count: u64,
    last_seen: Instant,
}

impl DeniedHosts {
    pub fn count(&mut self, profile: &Arc<str>, host: Option<&Host>, count: u64, now: Instant) {
        let largest = self.profiles.values().map(HashMap::len).max().unwrap_or(0);
        let hosts = self.profiles.entry(profile.clone()).or_default();
        let own_key = host.cloned();
        // A profile below its fair share takes a series from the one that has the most.
        let may_add = self.series_count < MAX_SERIES || hosts.len() + 1 < largest;
        let key = if may_add || hosts.contains_key(&own_key) { own_key } else { None };
        let series = hosts.entry(key).or_insert_with(|| {
            self.series_count += 1;
            Series { count: 0, last_seen: now }
        });
        series.count += count;
        series.last_seen = now;
        if self.series_count > MAX_SERIES {
            self.evict();
        }
    }

    /// Drops the idle series, and lists the rest as profile, host and count.
    pub fn series(&mut self, now: Instant) -> impl Iterator<Item = (&str, String, u64)> {
        self.profiles.retain(|_, hosts| {
            hosts.retain(|_, series| now.duration_since(series.last_seen) < IDLE_EXPIRY);
            !hosts.is_empty()
        });
        self.series_count = self.profiles.values().map(HashMap::len).sum();
        self.profiles.iter().flat_map(|(profile, hosts)| {
            hosts.iter().map(move |(host, series)| {
                (&**profile, host.as_ref().map_or("(other)".into(), Host::to_string), series.count)
            })
        })
    }

    /// Removes the least recently used series of the profile that has the most. Its `(other)`
    /// series goes last.
    fn evict(&mut self) {
        let Some(hosts) = self.profiles.values_mut().max_by_key(|hosts| hosts.len()) else {
            return;
        };
        let oldest = hosts.iter().min_by_key(|(host, series)| (host.is_none(), series.last_seen));
        if let Some(host) = oldest.map(|(host, _)| host.clone()) {
            hosts.remove(&host);
            self.series_count -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flood(table: &mut DeniedHosts, profile: &str, hosts: usize, now: Instant) {
        for number in 0..hosts {
            table.count(&profile.into(), Some(&format!("h{number}.test").parse().unwrap()), 1, now);
        }
    }

    #[test]
    fn a_noisy_profile_does_not_crowd_out_the_others() {
        let mut table = DeniedHosts::default();
        let now = Instant::now();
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
    fn idle_series_expire() {
        let mut table = DeniedHosts::default();
        let start = Instant::now();
        flood(&mut table, "p", 1000, start);
        let later = start + IDLE_EXPIRY;
        assert_eq!(table.series(later).count(), 0);
        flood(&mut table, "p", 1, later);
        assert_eq!(table.series(later).collect::<Vec<_>>(), [("p", "h0.test".into(), 1)]);
    }
}
