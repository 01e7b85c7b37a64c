//! The one task that decides which policy is in force.
//!
//! Each policy from the policy source is self-tested as a candidate, installed in the gate, and
//! tested again there. It is rolled back if that fails. The policy in force is also tested
//! periodically, and all traffic is refused for as long as a probe that should be denied gets through.

mod requirements;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::OptionFuture;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use self::requirements::{CheckedUpdates, check_requirements, folder_warnings};
use super::firewall_monitor::FirewallMonitor;
use super::proxy::Proxy;
use super::runtime::release_memory;
use super::selftest::{
    AccessChange, AccessChanges, FirewallReport, Grade, Plan, ProbeCase, ProbeEndpoint, Report,
    SelfTester,
};
use super::source::{LastGoodRef, LoadError, LoadResult, Update, Updates};
use super::{Error, blocking};
use crate::authz::{Gate, Readiness};
use crate::policy::{Findings, Mode, Policy, Severity};
use crate::proxy::ProxyContext;
use crate::telemetry::{
    Event, PolicyChange, PolicyResult, SelftestRun, Stage, TestResult, Time, console,
};

/// The delay before a self-test that did not pass is run again.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// The most failures or warnings that one audit log entry lists.
const MAX_LISTED: usize = 10;

pub struct Supervisor {
    context: Arc<ProxyContext>,
    gate: Arc<Gate>,
    tester: SelfTester,
    endpoints: Vec<ProbeEndpoint>,
    interval: Duration,
    history: Arc<Mutex<History>>,
    /// Whether no client exists until `start` has succeeded, as under `run`.
    pub starts_before_clients: bool,
    pub last_good_ref: Option<LastGoodRef>,
    pub firewall: Option<Arc<FirewallMonitor>>,
    pub access_changes: Arc<AccessChanges>,
    /// This is called when a policy has come into force, and returns warnings about its effects.
    pub on_applied: Box<dyn Fn() -> Vec<String> + Send + Sync>,
    /// A candidate whose self-test was inconclusive, and which is therefore tested again.
    inconclusive_candidate: Option<Arc<Policy>>,
    /// Probes that should have been denied and got through. Each test repeats them until one passes.
    breaches: Vec<ProbeCase>,
    is_passing: bool,
}

/// The latest results, for `/v1/status`.
#[derive(Default)]
pub struct History {
    pub last_reload: Option<Timestamped<PolicyChange>>,
    pub last_selftest: Option<Timestamped<SelftestRun>>,
}

#[derive(Serialize)]
pub struct Timestamped<T> {
    time: Time,
    #[serde(flatten)]
    event: T,
}

/// Why a policy that compiled is not in force.
enum Rejection {
    /// The policy's own `tests` failed.
    Tests(Findings),
    /// The self-test did not pass.
    Probes(Report),
}

impl Supervisor {
    /// Creates a supervisor that probes the listeners which `proxy` has at this moment.
    pub fn new(proxy: &Proxy, tester: SelfTester, interval: Duration) -> Self {
        Self {
            context: proxy.shared().context.clone(),
            gate: proxy.gate().clone(),
            tester,
            endpoints: proxy.endpoints().to_vec(),
            interval,
            history: Arc::default(),
            starts_before_clients: false,
            last_good_ref: None,
            firewall: None,
            access_changes: Arc::default(),
            on_applied: Box::new(Vec::new),
            inconclusive_candidate: None,
            breaches: Vec::new(),
            is_passing: false,
        }
    }

    pub fn history(&self) -> Arc<Mutex<History>> {
        self.history.clone()
    }

    /// Puts the first policy in force. There is none to fall back on, so a failure is fatal.
    pub async fn start(&mut self, policy: Arc<Policy>) -> Result<(), Error> {
        let revision = policy.revision().clone();
        check_requirements(&self.context, &policy).await.map_err(Error::setup)?;
        match self.promote(&policy).await {
            Ok(warnings) => {
                for warning in &warnings.0 {
                    console::print(warning.render());
                }
                self.record_change(Some(revision), Ok(warnings)).await;
                Ok(())
            }
            Err(Rejection::Tests(findings)) => {
                Err(LoadError::Invalid { revision, findings }.into())
            }
            Err(Rejection::Probes(report)) => Err(Error::Selftest(report.summary())),
        }
    }

    /// Tests the policy that an upgrade has passed on. Clients already use it, so a breach halts them.
    pub async fn take_over(&mut self) {
        self.test_in_force(Stage::Live).await;
        let policy = self.gate.policy();
        if self.is_passing {
            self.save_as_last_good(&policy).await;
        }
        let warnings = policy.check(SystemTime::now());
        for warning in &warnings.0 {
            console::print(warning.render());
        }
        self.record_change(Some(policy.revision().clone()), Ok(warnings)).await;
    }

    /// Applies updates and repeats the self-test until the drain, which closes the listeners.
    pub async fn run(mut self, updates: Option<Updates>) {
        let mut watcher = self.gate.watch();
        tokio::select! {
            biased;
            () = watcher.until_draining() => {}
            () = self.supervise(updates) => {}
        }
    }

    async fn supervise(&mut self, updates: Option<Updates>) {
        // Checking an update reads secret files, which can be slow. That happens inside the stream, so
        // that the timers below still fire meanwhile.
        let updates = CheckedUpdates::new(self.context.clone(), updates);
        let mut updates = pin!(stream::unfold(updates, |mut updates| async move {
            Some((updates.next().await?, updates))
        }));
        let mut schedule = every(self.interval);
        let mut retries = every(RETRY_INTERVAL.min(self.interval));
        let mut firewall = self.firewall.as_deref().map(FirewallMonitor::subscribe);
        let access_changes = self.access_changes.clone();
        loop {
            let is_settled = self.is_passing && self.inconclusive_candidate.is_none();
            let firewall_changed =
                OptionFuture::from(firewall.as_mut().map(|changes| changes.changed()));
            // The choice among ready branches is random, so that none can starve another.
            tokio::select! {
                _ = schedule.tick() => self.test_in_force(Stage::Periodic).await,
                _ = retries.tick(), if !is_settled => self.retest().await,
                Some(_) = firewall_changed => self.test_in_force(Stage::Periodic).await,
                changes = access_changes.next() => self.test_access(changes).await,
                update = updates.next() => {
                    let Some(Update { loaded, requests }) = update else { return };
                    let change = self.reload(loaded).await;
                    for waiter in requests {
                        let _ = waiter.send(change.clone());
                    }
                    release_memory().await;
                }
            }
            if is_settled {
                retries.reset();
            }
        }
    }

    async fn reload(&mut self, update: LoadResult) -> PolicyChange {
        self.inconclusive_candidate = None;
        let (revision, outcome) = match update {
            Ok(policy) => {
                let outcome = self.promote(&policy).await.map_err(|rejection| match rejection {
                    Rejection::Tests(findings) => findings.summary().unwrap_or_default(),
                    Rejection::Probes(report) => {
                        format!("the self-test failed: {}", report.summary())
                    }
                });
                (Some(policy.revision().clone()), outcome)
            }
            Err(error) => (error.revision(), Err(error.to_string())),
        };
        if let Err(error) = &outcome {
            console::error(format_args!(
                "the new policy was rejected, so the last good one stays in force: {error}"
            ));
        }
        let change = self.record_change(revision, outcome).await;
        self.gate.metrics.count_reload(change.result);
        change
    }

    async fn retest(&mut self) {
        match self.inconclusive_candidate.take() {
            Some(policy) => {
                self.reload(Ok(policy)).await;
            }
            None => self.test_in_force(Stage::Periodic).await,
        }
    }

    /// Tests a policy, puts it in force, and tests it again. Returns its warnings.
    async fn promote(&mut self, policy: &Arc<Policy>) -> Result<Findings, Rejection> {
        let findings = policy.check(SystemTime::now());
        if findings.count(Severity::Error) > 0 {
            let failed = findings.of(Severity::Error).map(ToString::to_string);
            self.record_test(Stage::Candidate, policy, 0, failed);
            return Err(Rejection::Tests(findings));
        }
        let last_good = self.gate.policy();
        let is_first = self.gate.readiness() == Readiness::Starting;
        let mut plan = self.plan(policy.clone(), last_good.clone(), Vec::new()).await;
        // With no client to protect yet, each probe is sent only once. The policy's own probes go
        // through the installed policy, which is the stronger test.
        let controls = (is_first && self.starts_before_clients).then(|| plan.take_controls());
        let report = self.test(controls.as_ref().unwrap_or(&plan), Stage::Candidate).await;
        if report.grade != Grade::Pass {
            self.inconclusive_candidate =
                (report.grade == Grade::Inconclusive).then(|| policy.clone());
            if report.grade == Grade::Breach {
                // The same fault may affect the policy in force, so that is tested again soon.
                self.is_passing = false;
            }
            return Err(Rejection::Probes(report));
        }

        self.gate.install(policy.clone());
        let report = self.test(&plan, Stage::Live).await;
        // If these probes have already passed in the candidate stage, rolling back after a test that
        // is merely inconclusive could restore access that the new policy revokes.
        let worst_accepted = if controls.is_some() { Grade::Pass } else { Grade::Inconclusive };
        if report.grade <= worst_accepted {
            self.apply_report(report);
            self.save_as_last_good(policy).await;
            return Ok(findings);
        }
        self.gate.install(last_good);
        if !is_first {
            self.test_in_force(Stage::Live).await;
        }
        Err(Rejection::Probes(report))
    }

    async fn save_as_last_good(&self, policy: &Policy) {
        if let Some(last_good_ref) = self.last_good_ref.clone() {
            let commit = policy.revision().clone();
            blocking(move || last_good_ref.set(&commit)).await;
        }
    }

    async fn test_in_force(&mut self, stage: Stage) {
        let plan = self.plan(self.gate.policy(), Arc::new(Policy::empty()), Vec::new()).await;
        let report = self.test(&plan, stage).await;
        self.apply_report(report);
    }

    /// Probes the sandboxes whose grants or profile have changed.
    async fn test_access(&mut self, changes: Vec<AccessChange>) {
        let policy = self.gate.policy();
        // A pass ends an earlier failure, so in that case the whole policy is probed too.
        let tested = if self.is_passing { policy.clone() } else { Arc::new(Policy::empty()) };
        let plan = self.plan(policy, tested, changes).await;
        let report = self.test(&plan, Stage::Live).await;
        self.apply_report(report);
    }

    /// Acts on a test of the policy in force. Only a breach halts traffic, and only a pass resumes it.
    fn apply_report(&mut self, report: Report) {
        self.is_passing = report.grade == Grade::Pass;
        match report.grade {
            Grade::Pass => {
                self.breaches.clear();
                self.gate.set_halted(false);
            }
            Grade::Breach => {
                self.gate.set_halted(true);
                console::error(format_args!(
                    "refusing all traffic until the self-test passes again: {}",
                    report.summary()
                ));
                self.breaches = report.breaches().take(MAX_LISTED).collect();
            }
            Grade::Inconclusive | Grade::Wrong => {
                console::warn(format_args!("the self-test failed: {}", report.summary()));
            }
        }
    }

    async fn plan(
        &self,
        policy: Arc<Policy>,
        previous: Arc<Policy>,
        access_changes: Vec<AccessChange>,
    ) -> Plan {
        Plan::for_change(
            policy,
            previous,
            self.breaches.clone(),
            access_changes,
            ProbeEndpoint::protocols(&self.endpoints),
        )
        .await
    }

    async fn test(&self, plan: &Plan, stage: Stage) -> Report {
        let report = self.tester.run(&self.endpoints, plan, stage).await;
        // A broken firewall is recorded as a failed self-test, but is left out of the returned
        // report. The policy is not at fault, and a revocation must still come into force.
        let firewall = match &self.firewall {
            Some(firewall) if stage != Stage::Candidate => firewall.test().await,
            _ => FirewallReport::default(),
        };
        let failures = report.failures().chain(firewall.failures);
        self.record_test(stage, &plan.policy, report.probes + firewall.probes, failures);
        report
    }

    fn record_test(
        &self,
        stage: Stage,
        policy: &Policy,
        probes: usize,
        failed: impl Iterator<Item = String>,
    ) {
        let failed: Vec<_> = failed.take(MAX_LISTED).collect();
        let observing = policy.profiles().iter().filter(|profile| profile.mode == Mode::Observe);
        let test = SelftestRun {
            result: if failed.is_empty() { TestResult::Pass } else { TestResult::Fail },
            stage,
            revision: policy.revision().clone(),
            probes,
            failed,
            not_enforcing: observing.map(|profile| profile.name.clone()).collect(),
        };
        self.gate.metrics.count_selftest(&test);
        self.gate.audit.record(Event::Selftest(&test));
        self.history.lock().last_selftest = Some(Timestamped::now(test));
    }

    async fn record_change(
        &self,
        revision: Option<Arc<str>>,
        outcome: Result<Findings, String>,
    ) -> PolicyChange {
        let result = if outcome.is_ok() { PolicyResult::Applied } else { PolicyResult::Rejected };
        let mut effects = Vec::new();
        if outcome.is_ok() {
            effects = (self.on_applied)();
            effects.extend(folder_warnings(&self.context).await);
        }
        effects.iter().take(MAX_LISTED).for_each(console::warn);
        let findings = outcome.iter().flat_map(|findings| &findings.0).map(ToString::to_string);
        let change = PolicyChange {
            result,
            revision,
            in_force: self.gate.policy().revision().clone(),
            warnings: effects.into_iter().chain(findings).take(MAX_LISTED).collect(),
            error: outcome.err(),
        };
        self.gate.metrics.set_last_reload(result);
        self.gate.audit.record(Event::Policy(&change));
        self.history.lock().last_reload = Some(Timestamped::now(change.clone()));
        change
    }
}

/// Returns a timer whose first tick is one period from now.
fn every(period: Duration) -> Interval {
    let mut timer = tokio::time::interval_at(Instant::now() + period, period);
    timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
    timer
}

impl<T> Timestamped<T> {
    fn now(event: T) -> Self {
        Self { time: Time(SystemTime::now()), event }
    }
}

#[cfg(test)]
mod tests;
