//! Shares out the file descriptors that the process may have.

use std::fs::File;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const MAX_DEFAULT_CONNECTIONS: usize = 32_768;
const SPARES: usize = 4;

#[derive(Clone, Copy)]
pub struct DescriptorBudget(usize);

/// Descriptors that are held only so as to be given up when there are no others.
#[derive(Default)]
pub struct SpareDescriptors(Vec<File>);

impl DescriptorBudget {
    /// All that `raise_limit` will get.
    pub fn available() -> Self {
        let most = getrlimit(Resource::Nofile).maximum.and_then(|most| most.try_into().ok());
        Self(most.unwrap_or(usize::MAX))
    }

    /// Each takes two. The rest are for listeners, look-ups, probes and the admin API.
    pub fn connections(self) -> usize {
        let reserve = (self.0 / 8).max(128).min(self.0 / 4 * 3);
        ((self.0 - reserve) / 2).clamp(2, MAX_DEFAULT_CONNECTIONS)
    }

    /// Each takes four.
    pub fn concurrent_probes(self) -> usize {
        (self.0 / 32).clamp(1, 16)
    }

    /// Each takes two.
    pub fn pipes(self) -> usize {
        (self.0 / 128).min(32)
    }
}

/// The usual soft limit is 1,024.
pub fn raise_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

impl SpareDescriptors {
    pub fn refill(&mut self) {
        let missing = SPARES - self.0.len();
        self.0.extend(std::iter::from_fn(|| File::open("/").ok()).take(missing));
    }

    /// Says whether there was one to give up.
    pub fn release(&mut self) -> bool {
        self.0.pop().is_some()
    }
}
