//! Counts the most frequent keys of a stream in fixed memory, with the Space-Saving algorithm.
//!
//! A full table evicts the half of its keys with the lowest rank, and a new key starts from the
//! highest rank that was evicted. A key that makes up more than two parts in `capacity` of the
//! stream is therefore never evicted, however many others come before or after it.

use std::cmp::Reverse;
use std::hash::Hash;

use foldhash::HashMap;

pub struct FrequentKeys<K, V = ()> {
    capacity: usize,
    entries: HashMap<K, Entry<V>>,
    evicted_rank: u64,
    evicted_count: u64,
    /// The number of keys that have entered the table.
    entered: u64,
}

pub struct Entry<V> {
    /// The occurrences since the key entered the table. The true count is at least this.
    pub count: u64,
    pub value: V,
    /// The true count is at most this.
    rank: u64,
    /// This breaks ties, so that the same stream always gives the same result.
    number: u64,
}

impl<K: Hash + Eq, V: Default> FrequentKeys<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            entries: HashMap::default(),
            evicted_rank: 0,
            evicted_count: 0,
            entered: 0,
        }
    }

    pub fn add(&mut self, key: K, count: u64) -> &mut Entry<V> {
        if self.entries.len() >= self.capacity && !self.entries.contains_key(&key) {
            self.evict_half();
        }
        let entry = self.entries.entry(key).or_insert_with(|| {
            self.entered += 1;
            Entry { count: 0, value: V::default(), rank: self.evicted_rank, number: self.entered }
        });
        entry.count = entry.count.saturating_add(count);
        entry.rank = entry.rank.saturating_add(count);
        entry
    }

    pub fn remove(&mut self, key: &K) {
        self.entries.remove(key);
    }

    /// Returns the entries with the highest count first, and equal counts in the order of the keys.
    pub fn sorted(&self) -> Vec<(&K, &Entry<V>)>
    where
        K: Ord,
    {
        let mut entries: Vec<_> = self.entries.iter().collect();
        entries.sort_unstable_by_key(|&(key, entry)| (Reverse(entry.count), key));
        entries
    }

    /// Returns the number of occurrences that no entry counts any more.
    pub fn evicted_count(&self) -> u64 {
        self.evicted_count
    }

    fn evict_half(&mut self) {
        let priority = |entry: &Entry<V>| (entry.rank, entry.count, Reverse(entry.number));
        let mut priorities: Vec<_> = self.entries.values().map(priority).collect();
        let Some(last) = priorities.len().checked_sub(1) else { return };
        let median = *priorities.select_nth_unstable(last / 2).1;
        self.evicted_rank = median.0;
        for (_, entry) in self.entries.extract_if(|_, entry| priority(entry) <= median) {
            self.evicted_count = self.evicted_count.saturating_add(entry.count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frequent_key_is_found_during_a_flood_and_every_occurrence_is_accounted_for() {
        let mut keys = FrequentKeys::<u32>::new(32);
        for unique in 1..=10_000 {
            keys.add(unique, 1);
            if unique > 5000 && unique % 10 == 0 {
                keys.add(0, 1);
            }
            assert!(keys.entries.len() <= 32);
        }
        let sorted = keys.sorted();
        assert_eq!((*sorted[0].0, sorted[0].1.count), (0, 500));
        let kept: u64 = sorted.iter().map(|(_, entry)| entry.count).sum();
        assert_eq!(kept + keys.evicted_count(), 10_500);
    }
}
