//! The bytes of one connection to an origin, counted while they flow.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::case::Case;
use crate::observe::ProfileMeters;

pub struct Flow {
    sandbox: Arc<str>,
    profile: Arc<str>,
    meters: Option<Arc<ProfileMeters>>,
    opened: Instant,
    /// Milliseconds after `opened`.
    last_active: AtomicU64,
    up: AtomicU64,
    down: AtomicU64,
}

impl Flow {
    pub(super) fn new(case: &Case) -> Self {
        let meters = case.meters().cloned().inspect(|meters| meters.open_connections.inc());
        let (last_active, up, down) = Default::default();
        Self {
            sandbox: case.attempt.caller.name.clone(),
            profile: case.footing.profile_name().clone(),
            meters,
            opened: Instant::now(),
            last_active,
            up,
            down,
        }
    }

    pub fn count_up(&self, bytes: usize) {
        self.up.fetch_add(bytes as u64, Relaxed);
        self.meters.iter().for_each(|meters| meters.bytes_up.inc_by(bytes as u64));
        self.touch();
    }

    pub fn count_down(&self, bytes: usize) {
        self.down.fetch_add(bytes as u64, Relaxed);
        self.meters.iter().for_each(|meters| meters.bytes_down.inc_by(bytes as u64));
        self.touch();
    }

    /// Up, and down.
    pub fn bytes(&self) -> (u64, u64) {
        (self.up.load(Relaxed), self.down.load(Relaxed))
    }

    pub(super) fn belongs_to(&self, case: &Case) -> bool {
        self.sandbox == case.attempt.caller.name && self.profile == *case.footing.profile_name()
    }

    pub(super) fn touch(&self) {
        self.last_active.store(self.age().as_millis() as u64, Relaxed);
    }

    pub(super) fn age(&self) -> Duration {
        self.opened.elapsed()
    }

    pub(super) fn idle_for(&self) -> Duration {
        self.age().saturating_sub(Duration::from_millis(self.last_active.load(Relaxed)))
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.meters.iter().for_each(|meters| meters.open_connections.dec());
    }
}
