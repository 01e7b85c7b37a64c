//! The bytes of one connection to an origin, counted while they flow.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::context::AuthzContext;
use super::sandbox::Sandbox;
use crate::policy::Quota;
use crate::telemetry::ProfileMetrics;

pub struct TrafficMeter {
    sandbox: Arc<Sandbox>,
    profile: Arc<str>,
    upload_quota: Mutex<Option<Quota>>,
    /// A byte was held back by the quota, and nobody has recorded that yet.
    pub(super) is_overrun: AtomicBool,
    metrics: Option<Arc<ProfileMetrics>>,
    opened: Instant,
    /// Milliseconds after `opened`.
    last_active: AtomicU64,
    up: AtomicU64,
    down: AtomicU64,
}

impl TrafficMeter {
    pub(super) fn new(case: &AuthzContext) -> Self {
        let metrics = case.metrics().cloned().inspect(|metrics| metrics.open_connections.inc());
        let (upload_quota, is_overrun, last_active, up, down) = Default::default();
        Self {
            sandbox: case.attempt.caller.sandbox.clone(),
            upload_quota,
            is_overrun,
            profile: case.binding.profile_name().clone(),
            metrics,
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
        self.metrics.iter().for_each(|metrics| metrics.bytes_up.inc_by(bytes as u64));
        self.touch();
        bytes
    }

    pub fn count_down(&self, bytes: usize) {
        self.down.fetch_add(bytes as u64, Relaxed);
        self.metrics.iter().for_each(|metrics| metrics.bytes_down.inc_by(bytes as u64));
        self.touch();
    }

    /// Up, and down.
    pub fn bytes(&self) -> (u64, u64) {
        (self.up.load(Relaxed), self.down.load(Relaxed))
    }

    pub(super) fn belongs_to(&self, case: &AuthzContext) -> bool {
        Arc::ptr_eq(&self.sandbox, &case.attempt.caller.sandbox)
            && self.profile == *case.binding.profile_name()
    }

    /// Takes up the upload limit that is in force now.
    pub(super) fn follow(&self, case: &AuthzContext) {
        *self.upload_quota.lock() = case.binding.limits(&case.attempt.caller).upload;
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

impl Drop for TrafficMeter {
    fn drop(&mut self) {
        self.metrics.iter().for_each(|metrics| metrics.open_connections.dec());
    }
}
