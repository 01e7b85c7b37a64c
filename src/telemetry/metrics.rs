//! Defines and updates the Prometheus metrics, which the admin listener serves at `/metrics`.
//!
//! Their names and labels are a stable interface, which `docs/observability.md` lists.

mod denied_hosts;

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

use self::denied_hosts::DeniedHosts;
use super::audit_log::event::{PolicyResult, SelftestRun, Stage, TestResult};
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
    pub state_saved: IntGauge,
    #[allow(dead_code)]
    pub policy_last_check: Gauge,
    registry: Registry,
    requests: IntCounterVec,
    denied: IntCounterVec,
    denied_hosts: IntCounterVec,
    /// The bounded table from which `denied_hosts` is rebuilt for each scrape.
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
    /// This lock is held while series are replaced or read, so that no scrape sees half a change.
    relabelling: Mutex<()>,
}

/// One profile's series. They are looked up once for each policy, to keep that off the request path.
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

/// These series exist only if the policy comes from Git.
pub struct GitMetrics {
    fetches: IntCounterVec,
    last_fetch: Gauge,
}

/// The `result` label of `sandgate_policy_fetches_total`.
#[derive(Clone, Copy, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum FetchResult {
    Ok,
    Failed,
    Timeout,
    /// The last good commit is no longer in the remote's history.
    Rewritten,
}

/// Creates metrics with the `sandgate_` prefix, and adds them to a registry.
struct Builder(Registry);

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let builder = Builder(Registry::new());
        builder.0.register(Box::new(ProcessCollector::for_self()))?;
        let build_info = builder.gauges(
            "build_info",
            "Always 1. The label is sandgate's version.",
            &["version"],
        )?;
        build_info.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        let metrics = Self {
            connect_duration: builder
                .latency("connect_duration_seconds", "Time taken to connect to an origin.")?,
            dns_duration: builder.latency(
                "dns_duration_seconds",
                "Time taken by DNS lookups that were not answered from the cache.",
            )?,
            audit_dropped: builder
                .counter("audit_dropped_total", "Audit log lines that could not be written.")?,
            dns_searches: builder.counter(
                "dns_searches_total",
                "Refused DNS queries that came from a resolver trying its search domains.",
            )?,
            state_saved: builder.gauge(
                "state_saved",
                "0 if the latest attempt to save the registrations failed, otherwise 1.",
            )?,
            policy_last_check: builder.add(Gauge::with_opts(opts(
                "policy_last_check_timestamp_seconds",
                "Unix time at which the proxy last finished checking the policy source for changes.",
            )))?,
            requests: builder.counters(
                "requests_total",
                "Requests and tunnels, by profile, client protocol and decision.",
                &["profile", "via", "decision"],
            )?,
            denied: builder.counters(
                "denied_total",
                "Denied attempts, by profile and reason.",
                &["profile", "reason"],
            )?,
            denied_hosts: builder.counters(
                "denied_hosts_total",
                "Denied attempts by host. Hosts beyond 500 series are counted as (other).",
                &["profile", "host"],
            )?,
            denied_hosts_table: Mutex::default(),
            open_connections: builder.gauges(
                "open_connections",
                "Open connections to origins.",
                &["profile"],
            )?,
            bytes: builder.counters(
                "bytes_total",
                "Bytes sent to origins (up) and received from them (down).",
                &["profile", "direction"],
            )?,
            policy_info: builder.gauges(
                "policy_info",
                "Always 1. The label is the revision of the policy in force.",
                &["revision"],
            )?,
            profile_enforcing: builder.gauges(
                "profile_enforcing",
                "1 if the profile enforces its rules, 0 if it is in observe mode.",
                &["profile"],
            )?,
            reloads: builder.counters(
                "policy_reloads_total",
                "Policy reloads, by whether the policy was applied or rejected.",
                &["result"],
            )?,
            last_reload_successful: builder.gauge(
                "policy_last_reload_successful",
                "1 if the latest policy was applied, 0 if it was rejected.",
            )?,
            selftest_passing: builder.gauge(
                "selftest_passing",
                "1 if the policy in force passed its latest self-test, otherwise 0.",
            )?,
            selftest_runs: builder.counters(
                "selftest_runs_total",
                "Runs of the self-test, by result.",
                &["result"],
            )?,
            selftest_last_success: builder.add(Gauge::with_opts(opts(
                "selftest_last_success_timestamp_seconds",
                "Unix time at which the policy in force last passed a self-test.",
            )))?,
            sandboxes: builder.gauges(
                "sandboxes",
                "Registered sandboxes, by state.",
                &["state"],
            )?,
            relabelling: Mutex::default(),
            registry: builder.0,
        };
        // Series that exist at zero let `increase()` see the first event.
        for result in PolicyResult::VARIANTS {
            metrics.reloads.with_label_values(&[result.into_str()]);
        }
        for result in TestResult::VARIANTS {
            metrics.selftest_runs.with_label_values(&[result.into_str()]);
        }
        metrics.set_sandboxes(0, 0, 0);
        metrics.state_saved.set(1);
        Ok(metrics)
    }

    /// Adds a gauge that exists only with some flags. `name` gets the prefix `sandgate_`.
    #[allow(dead_code)]
    pub fn add_gauge(&self, name: &str, help: &str) -> prometheus::Result<Gauge> {
        Builder(self.registry.clone()).add(Gauge::with_opts(opts(name, help)))
    }

    /// Replaces one policy's series with another's, and returns those of each new profile, in order.
    pub fn switch_policy(&self, old: &Policy, new: &Policy) -> Vec<Arc<ProfileMetrics>> {
        let _relabelling = self.relabelling.lock();
        for removed in old.profiles().iter().filter(|old| new.profile_named(&old.name).is_none()) {
            self.remove_profile(&removed.name);
        }
        self.policy_info.reset();
        self.policy_info.with_label_values(&[&**new.revision()]).set(1);
        new.profiles().iter().map(|profile| Arc::new(self.add_profile(profile))).collect()
    }

    pub fn count_denied_host(&self, profile: &Arc<str>, host: Option<&Host>, count: u64) {
        self.denied_hosts_table.lock().count(profile, host, count, Instant::now());
    }

    pub fn count_reload(&self, result: PolicyResult) {
        self.reloads.with_label_values(&[result.into_str()]).inc();
    }

    pub fn set_last_reload(&self, result: PolicyResult) {
        self.last_reload_successful.set((result == PolicyResult::Applied).into());
    }

    pub fn count_selftest(&self, test: &SelftestRun) {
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

    /// Returns the total bytes sent to origins by the profiles of the policy in force.
    pub fn bytes_up(&self, policy: &Policy) -> u64 {
        let sent = |profile: &Profile| self.bytes.with_label_values(&[&*profile.name, "up"]).get();
        policy.profiles().iter().map(sent).sum()
    }

    /// Returns all metrics in Prometheus's text format.
    pub fn render(&self) -> prometheus::Result<String> {
        let _relabelling = self.relabelling.lock();
        self.denied_hosts.reset();
        for (profile, host, count) in self.denied_hosts_table.lock().series(Instant::now()) {
            self.denied_hosts.with_label_values(&[profile, &host]).inc_by(count);
        }
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }

    fn add_profile(&self, profile: &Profile) -> ProfileMetrics {
        let name = &*profile.name;
        let is_enforcing = profile.mode == Mode::Enforce;
        self.profile_enforcing.with_label_values(&[name]).set(is_enforcing.into());
        let [bytes_up, bytes_down] =
            DIRECTIONS.map(|direction| self.bytes.with_label_values(&[name, direction]));
        ProfileMetrics {
            requests: per_variant(|via: Via| {
                let labels = |decision: Decision| [name, via.into_str(), decision.into_str()];
                per_variant(|decision| self.requests.with_label_values(&labels(decision)))
            }),
            denied: per_variant(|reason: Reason| {
                self.denied.with_label_values(&[name, reason.into_str()])
            }),
            open_connections: self.open_connections.with_label_values(&[name]),
            bytes_up,
            bytes_down,
        }
    }

    /// Errors are ignored, because removing a series fails only if it does not exist.
    fn remove_profile(&self, profile: &str) {
        for via in Via::VARIANTS {
            for decision in Decision::VARIANTS {
                let labels = [profile, via.into_str(), decision.into_str()];
                let _ = self.requests.remove_label_values(&labels);
            }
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
    /// Only a gateway can restore its firewall, so `restores` is exported only if `can_restore`.
    pub fn new(metrics: &Metrics, can_restore: bool) -> prometheus::Result<Self> {
        let builder = Builder(metrics.registry.clone());
        let verified = builder.gauge(
            "firewall_verified",
            "1 if the firewall passed its latest probes, otherwise 0.",
        )?;
        let restores = IntCounter::with_opts(opts(
            "firewall_restores_total",
            "Times that the proxy restored the gateway's firewall after something changed it.",
        ))?;
        if can_restore {
            metrics.registry.register(Box::new(restores.clone()))?;
        }
        Ok(Self { verified, restores })
    }
}

impl GitMetrics {
    /// Creates the series without registering them, since the first fetch precedes the registry.
    pub fn new() -> prometheus::Result<Self> {
        let fetches = opts("policy_fetches_total", "Fetches of the policy from Git, by result.");
        let fetches = IntCounterVec::new(fetches, &["result"])?;
        for result in FetchResult::VARIANTS {
            fetches.with_label_values(&[result.into_str()]);
        }
        let last_fetch = Gauge::with_opts(opts(
            "policy_last_fetch_timestamp_seconds",
            "Unix time of the last fetch that the Git remote answered, or 0 if there was none.",
        ))?;
        Ok(Self { fetches, last_fetch })
    }

    pub fn register(&self, metrics: &Metrics) -> prometheus::Result<()> {
        metrics.registry.register(Box::new(self.fetches.clone()))?;
        metrics.registry.register(Box::new(self.last_fetch.clone()))
    }

    pub fn count(&self, result: FetchResult) {
        self.fetches.with_label_values(&[result.into_str()]).inc();
        let has_answered = match result {
            FetchResult::Ok | FetchResult::Rewritten => true,
            FetchResult::Failed | FetchResult::Timeout => false,
        };
        if has_answered && let Ok(now) = SystemTime::UNIX_EPOCH.elapsed() {
            self.last_fetch.set(now.as_secs_f64());
        }
    }
}

impl ProfileMetrics {
    pub fn count(&self, via: Via, decision: Decision) {
        self.requests[via as usize][decision as usize].inc();
    }

    pub fn count_denials(&self, via: Via, reason: Reason, count: u64) {
        self.requests[via as usize][Decision::Deny as usize].inc_by(count);
        self.denied[reason as usize].inc_by(count);
    }
}

impl Builder {
    fn counter(&self, name: &str, help: &str) -> prometheus::Result<IntCounter> {
        self.add(IntCounter::with_opts(opts(name, help)))
    }

    fn gauge(&self, name: &str, help: &str) -> prometheus::Result<IntGauge> {
        self.add(IntGauge::with_opts(opts(name, help)))
    }

    fn counters(
        &self,
        name: &str,
        help: &str,
        labels: &[&str],
    ) -> prometheus::Result<IntCounterVec> {
        self.add(IntCounterVec::new(opts(name, help), labels))
    }

    fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> prometheus::Result<IntGaugeVec> {
        self.add(IntGaugeVec::new(opts(name, help), labels))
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

fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("sandgate")
}

/// Builds an array that `variant as usize` indexes.
fn per_variant<E: VariantArray + Copy, T, const N: usize>(make: impl Fn(E) -> T) -> [T; N] {
    std::array::from_fn(|index| make(E::VARIANTS[index]))
}
