//! Finds the most frequent items of a stream in fixed memory, with the Space-Saving algorithm.
//!
//! When the table is full, a new item replaces the one with the lowest rank and inherits that rank.
//! An item that makes up more than one part in `capacity` of the stream is always in the table.

use std::hash::{BuildHasher, Hash};

use foldhash::fast::RandomState;

pub struct FrequentItems<T> {
    capacity: usize,
    hasher: RandomState,
    entries: Vec<Entry<T>>,
}

struct Entry<T> {
    hash: u64,
    item: T,
    /// The occurrences since the item entered the table. The true count is at least this.
    count: u64,
    /// The count plus the inherited rank. The true count is at most this.
    rank: u64,
}

impl<T: Hash + Eq> FrequentItems<T> {
    /// Each `add` searches the whole table, so the capacity should be small.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, hasher: RandomState::default(), entries: Vec::new() }
    }

    /// Counts an item, and returns its count since it entered the table.
    pub fn add(&mut self, item: T, count: u64) -> u64 {
        let hash = self.hasher.hash_one(&item);
        if let Some(entry) = self.entries.iter_mut().find(|it| it.hash == hash && it.item == item) {
            entry.count += count;
            entry.rank += count;
            return entry.count;
        }
        if self.entries.len() < self.capacity {
            self.entries.push(Entry { hash, item, count, rank: count });
        } else if let Some(lowest) = self.entries.iter_mut().min_by_key(|entry| entry.rank) {
            *lowest = Entry { hash, item, count, rank: lowest.rank + count };
        }
        count
    }

    /// Returns the items and their counts, with the highest count first.
    pub fn sorted(&self) -> Vec<(&T, u64)> {
        let mut items: Vec<_> = self.entries.iter().map(|it| (&it.item, it.count)).collect();
        items.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        items
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frequent_item_is_found_during_a_flood_of_unique_ones() {
        let mut items = FrequentItems::new(16);
        for unique in 1..=10_000 {
            items.add(unique, 1);
            if unique > 5000 && unique % 10 == 0 {
                items.add(0, 1);
            }
        }
        assert_eq!((items.sorted()[0], items.sorted().len()), ((&0, 500), 16));
    }
}
