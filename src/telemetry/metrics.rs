//! The Prometheus metrics. Their names and labels are a promise to users.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;
use prometheus::{
    Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, TextEncoder,
};
use strum::VariantArray;

use super::denied_hosts::DeniedHosts;
use super::event::{PolicyResult, Selftest, Stage, TestResult};
use crate::model::{Decision, Host, Reason, Via};
use crate::policy::{Mode, Policy, Profile};

const DIRECTIONS: [&str; 2] = ["up", "down"];
const LATENCY_BUCKETS: [f64; 12] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];

pub struct Metrics {
    pub connect_duration: Histogram,
    pub dns_duration: Histogram,
    pub audit_dropped: IntCounter,
    pub dns_searches: IntCounter,
    pub(super) registry: Registry,
    requests: IntCounterVec,
    denied: IntCounterVec,
    denied_hosts: IntCounterVec,
    denied_hosts_table: Mutex<DeniedHosts>,
    open_connections: IntGaugeVec,
    bytes: IntCounterVec,
    policy_info: IntGaugeVec,
    profile_enforcing: IntGaugeVec,
    reloads: IntCounterVec,
    last_reload_successful: IntGauge,
    selftest_passing: IntGauge,
    selftest_runs: IntCounterVec,
    selftest_last_success: Gauge,
    sandboxes: IntGaugeVec,
    /// Held while series are replaced or read, so that no scrape sees half a change.
    relabelling: Mutex<()>,
}

/// One profile's series, looked up once for each policy and not for each request.
pub struct ProfileMetrics {
    requests: [[IntCounter; Decision::VARIANTS.len()]; Via::VARIANTS.len()],
    denied: [IntCounter; Reason::VARIANTS.len()],
    pub open_connections: IntGauge,
    pub bytes_up: IntCounter,
    pub bytes_down: IntCounter,
}

/// These series exist only if the proxy tests a firewall.
pub struct FirewallMetrics {
    pub verified: IntGauge,
    pub restores: IntCounter,
}

/// Makes metrics in one registry, under the common prefix.
struct Builder(Registry);

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let new = Builder(Registry::new());
        new.0.register(Box::new(ProcessCollector::for_self()))?;
        let build = new.gauges("build_info", "The running version.", &["version"])?;
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        let metrics = Self {
            connect_duration: new
                .latency("connect_duration_seconds", "Time to reach an origin.")?,
            dns_duration: new.latency("dns_duration_seconds", "Time of look-ups not cached.")?,
            audit_dropped: new
                .add(IntCounter::with_opts(opts("audit_dropped_total", "Audit lines lost.")))?,
            dns_searches: new.add(IntCounter::with_opts(opts(
                "dns_searches_total",
                "Refused DNS queries that were a resolver trying its search domains.",
            )))?,
            requests: new.counters(
                "requests_total",
                "Requests and tunnels, by what became of them.",
                &["profile", "via", "decision"],
            )?,
            denied: new.counters("denied_total", "Denied attempts.", &["profile", "reason"])?,
            denied_hosts: new.counters(
                "denied_hosts_total",
                "Denied attempts by host, in at most 500 series.",
                &["profile", "host"],
            )?,
            denied_hosts_table: Mutex::default(),
            open_connections: new.gauges(
                "open_connections",
                "Connections open to origins.",
                &["profile"],
            )?,
            bytes: new.counters(
                "bytes_total",
                "Bytes sent to origins (up) and received from them (down).",
                &["profile", "direction"],
            )?,
            policy_info: new.gauges("policy_info", "The policy in force.", &["revision"])?,
            profile_enforcing: new.gauges(
                "profile_enforcing",
                "0 if the profile is in observe mode.",
                &["profile"],
            )?,
            reloads: new.counters("policy_reloads_total", "Policy changes.", &["result"])?,
            last_reload_successful: new.add(IntGauge::with_opts(opts(
                "policy_last_reload_successful",
                "0 if the latest policy was rejected.",
            )))?,
            selftest_passing: new.add(IntGauge::with_opts(opts(
                "selftest_passing",
                "1 if the policy in force passed its latest self-test.",
            )))?,
            selftest_runs: new.counters("selftest_runs_total", "Self-tests.", &["result"])?,
            selftest_last_success: new.add(Gauge::with_opts(opts(
                "selftest_last_success_timestamp_seconds",
                "When the policy in force last passed a self-test.",
            )))?,
            sandboxes: new.gauges("sandboxes", "Registered sandboxes.", &["state"])?,
            relabelling: Mutex::default(),
            registry: new.0,
        };
        // Series that exist at zero let `increase()` see the first event.
        for result in PolicyResult::VARIANTS {
            metrics.reloads.with_label_values(&[result.into_str()]);
        }
        for result in TestResult::VARIANTS {
            metrics.selftest_runs.with_label_values(&[result.into_str()]);
        }
        metrics.set_sandboxes(0, 0, 0);
        Ok(metrics)
    }

    /// Replaces one policy's series with another's, and returns the meters of its profiles.
    pub fn adopt(&self, old: &Policy, new: &Policy) -> Vec<Arc<ProfileMetrics>> {
        let _relabelling = self.relabelling.lock();
        for gone in old.profiles().iter().filter(|old| new.profile_named(&old.name).is_none()) {
            self.forget(&gone.name);
        }
        self.policy_info.reset();
        self.policy_info.with_label_values(&[&**new.revision()]).set(1);
        new.profiles().iter().map(|profile| Arc::new(self.meters(profile))).collect()
    }

    pub fn count_denied_host(&self, profile: &Arc<str>, host: &Host) {
        self.denied_hosts_table.lock().count(profile, host, Instant::now());
    }

    pub fn count_reload(&self, result: PolicyResult) {
        self.reloads.with_label_values(&[result.into_str()]).inc();
    }

    pub fn set_last_reload(&self, result: PolicyResult) {
        self.last_reload_successful.set((result == PolicyResult::Applied).into());
    }

    pub fn count_selftest(&self, test: &Selftest) {
        self.selftest_runs.with_label_values(&[test.result.into_str()]).inc();
        // A candidate that fails says nothing about the policy in force.
        if test.stage != Stage::Candidate {
            let has_passed = test.result == TestResult::Pass;
            self.selftest_passing.set(has_passed.into());
            if has_passed && let Ok(now) = SystemTime::UNIX_EPOCH.elapsed() {
                self.selftest_last_success.set(now.as_secs_f64());
            }
        }
    }

    pub fn set_sandboxes(&self, active: usize, cut_off: usize, unknown_profile: usize) {
        self.sandboxes.with_label_values(&["active"]).set(active as i64);
        self.sandboxes.with_label_values(&["cut_off"]).set(cut_off as i64);
        self.sandboxes.with_label_values(&["unknown_profile"]).set(unknown_profile as i64);
    }

    /// All that has been sent to origins, for the profiles of the policy in force.
    pub fn bytes_up(&self, policy: &Policy) -> u64 {
        let of = |profile: &Profile| self.bytes.with_label_values(&[&*profile.name, "up"]).get();
        policy.profiles().iter().map(of).sum()
    }

    /// All metrics, in Prometheus's text format.
    pub fn render(&self) -> prometheus::Result<String> {
        let _relabelling = self.relabelling.lock();
        self.denied_hosts.reset();
        for (profile, host, count) in self.denied_hosts_table.lock().series(Instant::now()) {
            self.denied_hosts.with_label_values(&[profile, &host]).inc_by(count);
        }
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }

    fn meters(&self, profile: &Profile) -> ProfileMetrics {
        let name = &*profile.name;
        let is_enforcing = profile.mode == Mode::Enforce;
        self.profile_enforcing.with_label_values(&[name]).set(is_enforcing.into());
        let [bytes_up, bytes_down] =
            DIRECTIONS.map(|way| self.bytes.with_label_values(&[name, way]));
        ProfileMetrics {
            requests: per_variant(|via: Via| {
                let labels = |decision: Decision| [name, via.into_str(), decision.into_str()];
                per_variant(|decision| self.requests.with_label_values(&labels(decision)))
            }),
            denied: per_variant(|why: Reason| {
                self.denied.with_label_values(&[name, why.into_str()])
            }),
            open_connections: self.open_connections.with_label_values(&[name]),
            bytes_up,
            bytes_down,
        }
    }

    /// Removing a series fails only if it is gone already.
    fn forget(&self, profile: &str) {
        for (via, decision) in Via::VARIANTS
            .iter()
            .copied()
            .flat_map(|v| Decision::VARIANTS.iter().map(move |d| (v, d)))
        {
            let _ =
                self.requests.remove_label_values(&[profile, via.into_str(), decision.into_str()]);
        }
        for reason in Reason::VARIANTS {
            let _ = self.denied.remove_label_values(&[profile, reason.into_str()]);
        }
        for direction in DIRECTIONS {
            let _ = self.bytes.remove_label_values(&[profile, direction]);
        }
        let _ = self.open_connections.remove_label_values(&[profile]);
        let _ = self.profile_enforcing.remove_label_values(&[profile]);
    }
}

impl FirewallMetrics {
    pub fn new(metrics: &Metrics, can_restore: bool) -> prometheus::Result<Self> {
        let new = Builder(metrics.registry.clone());
        let verified = opts("firewall_verified", "1 while probes through the firewall pass.");
        let restores = opts("firewall_restores_total", "Repairs of the gateway's firewall.");
        let restores = IntCounter::with_opts(restores);
        Ok(Self {
            verified: new.add(IntGauge::with_opts(verified))?,
            restores: if can_restore { new.add(restores)? } else { restores? },
        })
    }
}

impl ProfileMetrics {
    pub fn count(&self, via: Via, decision: Decision) {
        self.requests[via as usize][decision as usize].inc();
    }

    pub fn count_denial(&self, via: Via, reason: Reason) {
        self.count(via, Decision::Deny);
        self.denied[reason as usize].inc();
    }
}

impl Builder {
    fn counters(&self, name: &str, help: &str, by: &[&str]) -> prometheus::Result<IntCounterVec> {
        self.add(IntCounterVec::new(opts(name, help), by))
    }

    fn gauges(&self, name: &str, help: &str, by: &[&str]) -> prometheus::Result<IntGaugeVec> {
        self.add(IntGaugeVec::new(opts(name, help), by))
    }

    fn latency(&self, name: &str, help: &str) -> prometheus::Result<Histogram> {
        let options = HistogramOpts::from(opts(name, help)).buckets(LATENCY_BUCKETS.into());
        self.add(Histogram::with_opts(options))
    }

    fn add<M>(&self, metric: prometheus::Result<M>) -> prometheus::Result<M>
    where
        M: Collector + Clone + 'static,
    {
        let metric = metric?;
        self.0.register(Box::new(metric.clone()))?;
        Ok(metric)
    }
}

pub(super) fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("sandgate")
}

/// Builds an array that `variant as usize` indexes.
fn per_variant<E: VariantArray + Copy, T, const N: usize>(make: impl Fn(E) -> T) -> [T; N] {
    std::array::from_fn(|index| make(E::VARIANTS[index]))
}
