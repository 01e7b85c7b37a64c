//! The bytes of one connection to an origin, counted while they flow.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::context::Case;
use super::sandbox::Sandbox;
use crate::policy::Quota;
use crate::telemetry::ProfileMeters;

pub struct Flow {
    sandbox: Arc<Sandbox>,
    profile: Arc<str>,
    upload_quota: Mutex<Option<Quota>>,
    /// A byte was held back by the quota, and nobody has recorded that yet.
    pub(super) is_overrun: AtomicBool,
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
        let (upload_quota, is_overrun, last_active, up, down) = Default::default();
        Self {
            sandbox: case.attempt.caller.sandbox.clone(),
            upload_quota,
            is_overrun,
            profile: case.footing.profile_name().clone(),
            meters,
            opened: Instant::now(),
            last_active,
            up,
            down,
        }
    }

    /// Has `send` pass on as many of the bytes as the sandbox may still upload, and counts them.
    pub fn upload(
        &self,
        wanted: usize,
        send: impl FnOnce(usize) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let Some(quota) = *self.upload_quota.lock() else {
            return send(wanted).map_ok(|count| self.count_up(count));
        };
        // Held across the write, which never blocks, so that connections cannot overdraw together.
        let (mut window, now) = (self.sandbox.usage.upload.lock(), Instant::now());
        let allowed = window.room(quota, now).min(wanted as u64) as usize;
        if allowed == 0 && wanted > 0 {
            self.is_overrun.store(true, Relaxed);
            return Poll::Ready(Err(io::ErrorKind::QuotaExceeded.into()));
        }
        let count = ready!(send(allowed))?;
        window.book(quota, count as u64, now);
        Poll::Ready(Ok(self.count_up(count)))
    }

    fn count_up(&self, bytes: usize) -> usize {
        self.up.fetch_add(bytes as u64, Relaxed);
        self.meters.iter().for_each(|meters| meters.bytes_up.inc_by(bytes as u64));
        self.touch();
        bytes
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
        Arc::ptr_eq(&self.sandbox, &case.attempt.caller.sandbox)
            && self.profile == *case.footing.profile_name()
    }

    /// Takes up the upload limit that is in force now.
    pub(super) fn follow(&self, case: &Case) {
        *self.upload_quota.lock() = case.footing.limits(&case.attempt.caller).upload;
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
