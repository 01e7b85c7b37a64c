//! Counts the bytes of a connection to an origin, and enforces the profile's `upload` limit.
//!
//! The requests inside one tunnel share the tunnel's meter. It also tracks idle time.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::task::{Poll, Waker, ready};
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use super::caller::Caller;
use super::contacts::Counts;
use super::limiter::owner::LastUse;
use super::limiter::{ConnectionGuard, WeakGuard};
use super::quota::LimitExceeded;
use super::sandbox::Sandbox;
use super::socket_budget::{Cause, Loss, SocketBudget, SocketOwner};
use crate::model::{Limit, Target, Via};
use crate::policy::Quota;
use crate::socket_queues::Delivery;
use crate::telemetry::{EventId, ProfileMetrics};

pub struct TrafficMeter {
    sandbox: Arc<Sandbox>,
    profile: Arc<str>,
    metrics: Option<Arc<ProfileMetrics>>,
    destination: Arc<Counts>,
    state: Mutex<State>,
    /// A limit has stopped the connection, and that denial has not been recorded yet.
    is_over_quota: AtomicBool,
    is_over_memory: AtomicBool,
    /// A revocation has ended the connection, so what its socket still holds is discarded.
    pub(super) is_revoked: AtomicBool,
    /// The connection's task, which may be waiting for the client when the origin's socket is reset.
    task: AtomicWaker,
    opened: Instant,
    /// The time of the last byte, in milliseconds after `opened`.
    last_active: AtomicU64,
    /// The checkpoint of `Delivery::last_progress`.
    delivered: AtomicU32,
    bytes_up: AtomicU64,
    bytes_down: AtomicU64,
}

#[derive(Default)]
struct State {
    /// It is boxed because few profiles have one, and every idle tunnel has a meter.
    upload_quota: Option<Box<Quota>>,
    last_use: Option<Arc<LastUse>>,
    /// The origin's socket. Of several, this is the last that was opened or had its upload back up.
    origin: WeakGuard,
}

impl TrafficMeter {
    pub(super) fn new(
        sandbox: Arc<Sandbox>,
        profile: Arc<str>,
        metrics: Option<Arc<ProfileMetrics>>,
        target: &Target,
    ) -> Self {
        if let Some(metrics) = &metrics {
            metrics.open_connections.inc();
        }
        Self {
            destination: sandbox.contacts.connect(target),
            sandbox,
            profile,
            metrics,
            state: Mutex::default(),
            is_over_quota: AtomicBool::new(false),
            is_over_memory: AtomicBool::new(false),
            is_revoked: AtomicBool::new(false),
            task: AtomicWaker::new(),
            opened: Instant::now(),
            last_active: AtomicU64::new(0),
            delivered: AtomicU32::new(0),
            bytes_up: AtomicU64::new(0),
            bytes_down: AtomicU64::new(0),
        }
    }

    /// Calls `write` with how many of the `wanted` bytes the quota allows, and counts those written.
    pub fn upload(
        &self,
        wanted: usize,
        write: impl FnOnce(usize) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let Some(quota) = self.state.lock().upload_quota.as_deref().copied() else {
            return write(wanted).map_ok(|count| self.count_up(count));
        };
        // The lock is held across the write, which never blocks, so that two connections cannot
        // exceed the quota together.
        let mut window = self.sandbox.usage.upload.lock();
        let now = Instant::now();
        let allowed = window.remaining(quota, now).min(wanted as u64) as usize;
        if allowed == 0 && wanted > 0 {
            self.is_over_quota.store(true, Relaxed);
            return Poll::Ready(Err(io::ErrorKind::QuotaExceeded.into()));
        }
        let count = ready!(write(allowed))?;
        window.add(quota, count as u64, now);
        Poll::Ready(Ok(self.count_up(count)))
    }

    fn count_up(&self, bytes: usize) -> usize {
        self.bytes_up.fetch_add(bytes as u64, Relaxed);
        self.destination.bytes_up.fetch_add(bytes as u64, Relaxed);
        if let Some(metrics) = &self.metrics {
            metrics.bytes_up.inc_by(bytes as u64);
        }
        self.mark_active();
        bytes
    }

    pub fn count_down(&self, bytes: usize) {
        self.bytes_down.fetch_add(bytes as u64, Relaxed);
        self.destination.bytes_down.fetch_add(bytes as u64, Relaxed);
        if let Some(metrics) = &self.metrics {
            metrics.bytes_down.inc_by(bytes as u64);
        }
        self.mark_active();
    }

    pub fn socket_budget(&self) -> &SocketBudget {
        &self.sandbox.usage.socket_budget
    }

    /// Sets the task to wake if the socket is reset because the sandbox's sockets hold too much.
    pub fn wake_on_reset(&self, task: &Waker) {
        self.task.register(task);
    }

    pub(super) fn bytes_up(&self) -> u64 {
        self.bytes_up.load(Relaxed)
    }

    pub(super) fn bytes_down(&self) -> u64 {
        self.bytes_down.load(Relaxed)
    }

    pub(super) fn belongs_to(&self, sandbox: &Arc<Sandbox>, profile: &Arc<str>) -> bool {
        Arc::ptr_eq(&self.sandbox, sandbox) && self.profile == *profile
    }

    pub(super) fn set_upload_quota(&self, quota: Option<Quota>) {
        self.state.lock().upload_quota = quota.map(Box::new);
    }

    /// Names the destination in the lines for any data that either socket loses from now on.
    pub(super) fn set_last_use(
        &self,
        caller: &Arc<Caller>,
        via: Via,
        target: &Target,
        follows: Option<EventId>,
    ) {
        let is_same = |last_use: &Arc<LastUse>| follows.is_some() && last_use.follows == follows;
        if self.state.lock().last_use.as_ref().is_some_and(is_same) {
            return;
        }
        let last_use = Arc::new(LastUse {
            caller: caller.clone(),
            via,
            host: target.host.clone(),
            port: target.port,
            follows,
            is_client_reset: AtomicBool::new(false),
        });
        let client = last_use.caller.connection.lock().upgrade();
        if let Some(client) = client {
            client.set_owner(last_use.clone());
        }
        self.state.lock().last_use = Some(last_use);
    }

    fn last_use(&self) -> Option<Arc<LastUse>> {
        self.state.lock().last_use.clone()
    }

    pub fn set_origin(&self, origin: &ConnectionGuard) {
        self.state.lock().origin = origin.downgrade();
    }

    /// Returns whether the proxy has reset the client's socket, with whatever it was uploading.
    pub fn is_client_reset(&self) -> bool {
        self.last_use().is_some_and(|last_use| last_use.is_client_reset.load(Relaxed))
    }

    pub(super) fn is_over_quota(&self) -> bool {
        self.is_over_quota.load(Relaxed) || self.is_over_memory.load(Relaxed)
    }

    /// Returns the exceeded limit once for each time that one has stopped the connection.
    pub(super) fn take_over_quota(&self) -> Option<LimitExceeded> {
        if self.is_over_memory.swap(false, Relaxed) {
            return Some(LimitExceeded { limit: Limit::SocketMemory, retry_after: None });
        }
        let exceeded = || self.sandbox.usage.upload.lock().exceeded(Limit::Upload, Instant::now());
        self.is_over_quota.swap(false, Relaxed).then(exceeded)
    }

    pub(super) fn mark_active(&self) {
        self.last_active.store(self.age().as_millis() as u64, Relaxed);
    }

    pub(super) fn age(&self) -> Duration {
        self.opened.elapsed()
    }

    /// A slow peer can take data from the kernel for a long time without the proxy reading or writing
    /// any, so the kernel is asked before the answer reaches the idle timeout.
    pub(super) fn idle_time(&self, timeout: Duration) -> Duration {
        let since_active =
            || self.age().saturating_sub(Duration::from_millis(self.last_active.load(Relaxed)));
        let idle_time = since_active();
        if idle_time < timeout {
            return idle_time;
        }
        if let Some(last_use) = self.last_use() {
            let client = last_use.caller.connection.lock().upgrade();
            let origin = self.state.lock().origin.upgrade();
            let both = [client, origin]
                .map(|guard| guard?.update(|entry| Delivery::of(entry.socket.get()))?);
            let mut checkpoint = self.delivered.load(Relaxed);
            if let Some(ago) = Delivery::last_progress(both, &mut checkpoint) {
                let time = self.age().saturating_sub(ago);
                self.last_active.fetch_max(time.as_millis() as u64, Relaxed);
            }
            self.delivered.store(checkpoint, Relaxed);
        }
        since_active()
    }

    fn record(&self, cause: Cause) {
        if let Some(last_use) = self.last_use() {
            last_use.record(cause, true);
        }
    }
}

impl SocketOwner for TrafficMeter {
    fn is_revoked(&self) -> bool {
        self.is_revoked.load(Relaxed)
    }

    fn is_blocked(&self) -> bool {
        self.last_use().is_some_and(|last_use| last_use.is_blocked())
    }

    fn record_loss(&self, loss: &Loss) {
        if loss.cause == Cause::OverBudget && !loss.is_closing {
            // The lease records this one, so that the client gets the denial as its response.
            self.is_over_memory.store(true, Relaxed);
            self.task.wake();
        } else {
            self.record(loss.cause);
        }
    }
}

impl Drop for TrafficMeter {
    fn drop(&mut self) {
        // A pooled connection has no lease to record its reset.
        if self.is_over_memory.load(Relaxed) {
            self.record(Cause::OverBudget);
        }
        if let Some(metrics) = &self.metrics {
            metrics.open_connections.dec();
        }
    }
}
