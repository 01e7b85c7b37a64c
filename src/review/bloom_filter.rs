//! A set of fixed size that never forgets a member, and in rare cases reports one too many.

use std::hash::{DefaultHasher, Hash, Hasher};

const BITS_PER_MEMBER: u64 = 4;

pub struct BloomFilter(Vec<u64>);

impl BloomFilter {
    /// With `capacity` members, about one other value in 75,000 is mistaken for a member. With a
    /// tenth as many, it is one in 600 million. Each unit of capacity takes eight bytes.
    pub fn new(capacity: usize) -> Self {
        Self(vec![0; capacity.max(1)])
    }

    pub fn insert(&mut self, value: impl Hash) {
        for (word, bit) in self.bits(value) {
            self.0[word] |= bit;
        }
    }

    pub fn contains(&self, value: impl Hash) -> bool {
        self.bits(value).into_iter().all(|(word, bit)| self.0[word] & bit != 0)
    }

    /// Returns whether the set has more members than its capacity, judging by the bits that are set.
    pub fn is_overfull(&self) -> bool {
        let set: u64 = self.0.iter().map(|word| u64::from(word.count_ones())).sum();
        set > self.0.len() as u64 * BITS_PER_MEMBER
    }

    fn bits(&self, value: impl Hash) -> [(usize, u64); BITS_PER_MEMBER as usize] {
        let mut hasher = DefaultHasher::new();
        value.hash(&mut hasher);
        std::array::from_fn(|round| {
            round.hash(&mut hasher);
            let hash = hasher.finish();
            ((hash >> 6) as usize % self.0.len(), 1 << (hash % 64))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_member_is_forgotten_and_few_others_are_reported() {
        let mut filter = BloomFilter::new(10_000);
        (0..10_000).for_each(|member| filter.insert(member));
        assert!((0..10_000).all(|member| filter.contains(member)));
        assert!((10_000..60_000).filter(|other| filter.contains(other)).count() < 5);
        assert!(!filter.is_overfull());
        (10_000..11_000).for_each(|member| filter.insert(member));
        assert!(filter.is_overfull());
    }
}
