//! Keeps track of whether the firewall in front of the proxy works, for `--sidecar` and `--gateway`.
//!
//! A gateway's rules are repaired as soon as the kernel reports a change. A sidecar lacks the
//! capability to read or change its rules, so it only probes them.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::UdpSocket;
use tokio::sync::{Mutex as AsyncMutex, Notify, watch};
use tokio::time::{Instant, sleep};

use super::blocking;
use super::selftest::{FirewallProber, FirewallReport};
use crate::authz::Gate;
use crate::netns::{Gateway, LinkPattern};
use crate::telemetry::{Event, FirewallMetrics, FirewallResult, console};

/// Probes use a limited range of source ports, and must not reuse one too soon.
const MIN_PROBE_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// This bounds the work that a program which keeps changing the rules can cause.
const MIN_REPAIR_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub enum FirewallMode {
    Sidecar,
    Gateway(LinkPattern),
}

pub struct FirewallMonitor {
    pub mode: FirewallMode,
    gate: Arc<Gate>,
    metrics: FirewallMetrics,
    prober: FirewallProber,
    gateway: Option<Arc<Mutex<Gateway>>>,
    results: Mutex<LastResults>,
    /// This is `None` until the first probes have finished.
    is_verified: watch::Sender<Option<bool>>,
    /// The time at which the last probes finished. The lock is held while probes run.
    last_probed: AsyncMutex<Option<Instant>>,
    needs_probes: Notify,
}

#[derive(Default)]
struct LastResults {
    repair_error: Option<String>,
    probes: Option<FirewallReport>,
}

impl FirewallMonitor {
    pub fn new(
        mode: FirewallMode,
        gate: Arc<Gate>,
        prober: FirewallProber,
        gateway: Option<Gateway>,
    ) -> io::Result<Arc<Self>> {
        let metrics =
            FirewallMetrics::new(&gate.metrics, gateway.is_some()).map_err(io::Error::other)?;
        Ok(Arc::new(Self {
            mode,
            gate,
            metrics,
            prober,
            gateway: gateway.map(|gateway| Arc::new(Mutex::new(gateway))),
            results: Mutex::default(),
            is_verified: watch::Sender::new(None),
            last_probed: AsyncMutex::default(),
            needs_probes: Notify::new(),
        }))
    }

    pub fn is_verified(&self) -> bool {
        *self.is_verified.borrow() == Some(true)
    }

    /// Returns a receiver that is notified whenever `is_verified` changes.
    pub fn subscribe(&self) -> watch::Receiver<Option<bool>> {
        self.is_verified.subscribe()
    }

    /// Returns the report of the last probes, with any failure to repair the firewall put first.
    pub fn latest_report(&self) -> FirewallReport {
        let results = self.results.lock();
        let mut report = results.probes.clone().unwrap_or_default();
        report.failures.splice(..0, results.repair_error.clone());
        report
    }

    /// Runs the firewall's part of a self-test. Failing probes take seconds, which would delay the
    /// next policy change, so a firewall that is known to be broken is left to `probe_when_needed`.
    pub async fn test(&self) -> FirewallReport {
        if *self.is_verified.borrow() != Some(false) {
            self.check().await;
        }
        self.latest_report()
    }

    /// Probes again after a change to the rules, and for as long as the probes fail.
    pub async fn probe_when_needed(self: Arc<Self>) {
        let mut changes = self.subscribe();
        loop {
            let is_broken = *changes.borrow_and_update() == Some(false);
            tokio::select! {
                () = self.needs_probes.notified() => sleep(MIN_PROBE_INTERVAL).await,
                () = sleep(RETRY_INTERVAL), if is_broken => {}
                _ = changes.changed() => continue,
            }
            self.check().await;
        }
    }

    /// Repairs a gateway whenever the kernel reports a change on one of these netlink sockets.
    pub async fn repair_on_change(self: Arc<Self>, rules: UdpSocket, links: UdpSocket) {
        loop {
            tokio::select! {
                // A change to any table, not only to ours, can divert a sandbox's traffic.
                () = next_notifications(&rules) => self.needs_probes.notify_one(),
                () = next_notifications(&links) => {}
            }
            self.repair().await;
            sleep(MIN_REPAIR_INTERVAL).await;
        }
    }

    async fn check(&self) {
        let mut last_probed = self.last_probed.lock().await;
        if last_probed.is_some_and(|time| time.elapsed() < MIN_PROBE_INTERVAL) {
            // The last result stays valid until `probe_when_needed` has probed again.
            self.needs_probes.notify_one();
            return;
        }
        let has_failed =
            self.results.lock().probes.as_ref().is_some_and(|report| !report.failures.is_empty());
        if has_failed && let Some(gateway) = self.gateway.clone() {
            // The error can be ignored, because the probes below then fail as well.
            let _ = blocking(move || gateway.lock().reconnect_probe_link()).await;
        }
        self.repair().await;
        let report = self.prober.run().await;
        *last_probed = Some(Instant::now());
        self.publish(|results| results.probes = Some(report));
    }

    async fn repair(&self) {
        let Some(gateway) = self.gateway.clone() else { return };
        let (repairs, result) = blocking(move || {
            let mut repairs = Vec::new();
            let result = gateway.lock().repair(&mut repairs);
            (repairs, result)
        })
        .await;
        for repair in repairs {
            console::warn(format_args!("the firewall has been restored: {repair}"));
            self.metrics.restores.inc();
            self.record(FirewallResult::Restored, Some(&repair));
        }
        self.publish(|results| results.repair_error = result.err().map(|error| error.to_string()));
    }

    /// Applies `update`, and logs the change if the firewall becomes verified or unverified.
    fn publish(&self, update: impl FnOnce(&mut LastResults)) {
        let mut results = self.results.lock();
        update(&mut results);
        let probe_failure = results.probes.as_ref().and_then(|report| report.failures.first());
        let failure = results.repair_error.as_ref().or(probe_failure);
        let is_verified = failure.is_none();
        let previous = *self.is_verified.borrow();
        if previous == Some(is_verified) || (is_verified && results.probes.is_none()) {
            return;
        }
        self.metrics.verified.set(is_verified.into());
        match failure {
            Some(failure) => {
                console::error(format_args!(
                    "the proxy is not ready, because sandboxes may be able to bypass it: \
                     {failure}. {}",
                    self.mode.advice()
                ));
                self.record(FirewallResult::Failed, Some(failure));
            }
            None => {
                if previous.is_some() {
                    console::note("the firewall passes its probes again");
                }
                self.record(FirewallResult::Verified, None);
            }
        }
        self.is_verified.send_replace(Some(is_verified));
    }

    fn record(&self, result: FirewallResult, detail: Option<&str>) {
        self.gate.audit.record(Event::Firewall { result, detail });
    }
}

impl FirewallMode {
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Sidecar => "sidecar",
            Self::Gateway(_) => "gateway",
        }
    }

    fn advice(&self) -> &'static str {
        match self {
            Self::Sidecar => {
                "Check that the pod's init step loads this version's sidecar.nft, and that the \
                 ports in it are those of --transparent and --dns"
            }
            Self::Gateway(_) => {
                "Look in `nft list ruleset` for another table that drops or redirects the \
                 sandboxes' traffic"
            }
        }
    }
}

/// Waits for notifications and discards them. Their content is not needed, because the state is
/// read again in full, so it does not matter if the kernel drops some.
async fn next_notifications(socket: &UdpSocket) {
    let _ = socket.recv(&mut [0]).await;
    // The bound keeps a flood of notifications from delaying the repair.
    for _ in 0..4096 {
        if socket.try_recv(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            break;
        }
    }
}
