//! Proves that the proxy still blocks, by sending real requests through its real listeners.

mod canary;
mod case;
mod endpoint;
mod firewall;
mod plan;
mod prober;
mod specs;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use case::ProbeResult;
pub use case::{Grade, ProbeCase};
pub use endpoint::{ProbeEndpoint, ProbePath, Transport};
pub use firewall::{FirewallProber, FirewallReport, Side};
use futures_util::{StreamExt, stream};
pub use plan::Plan;

use super::proxy::Proxy;
use crate::authz::{Gate, ProbeOverrides};
use crate::inbound::Listener;
use crate::inbound::descriptors::DescriptorBudget;
use crate::policy::Policy;
use crate::secrets::CertificateAuthority;
use crate::telemetry::Stage;

const TRIES: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Once this many probes could not tell, the rest would only take time.
const MAX_INCONCLUSIVE: usize = 16;

#[derive(Clone)]
pub struct SelfTester {
    gate: Arc<Gate>,
    canary: SocketAddr,
    ca: Option<Arc<CertificateAuthority>>,
}

pub struct Report {
    /// The worst of all the probes.
    pub grade: Grade,
    pub probes: usize,
    /// The worst first.
    failed: Vec<ProbeResult>,
}

impl SelfTester {
    /// Gives the proxy a canary to host.
    pub fn new(proxy: &mut Proxy) -> io::Result<Self> {
        let listener = Listener::on_loopback()?;
        let (gate, canary) = (proxy.gate().clone(), listener.address);
        gate.protect_listener(canary);
        proxy.spawn(canary::serve(listener));
        Ok(Self { gate, canary, ca: proxy.host().context.ca.clone() })
    }

    pub async fn run(&self, endpoints: &[ProbeEndpoint], plan: &Plan, stage: Stage) -> Report {
        let policy = (stage == Stage::Candidate).then_some(&plan.policy);
        // Every listener gets the controls, and those of one protocol share the other trials.
        let mut probes = Vec::new();
        for via in ProbeEndpoint::ways(endpoints) {
            let endpoints = endpoints.iter().filter(|endpoint| endpoint.via == via);
            for trial in plan.controls.iter().filter(|trial| trial.via == via) {
                probes.extend(
                    endpoints.clone().map(|endpoint| {
                        self.probe(endpoint, plan, Some(&plan.control_policy), trial)
                    }),
                );
            }
            let trials = endpoints.cycle().zip(plan.trials.iter().filter(|trial| trial.via == via));
            probes
                .extend(trials.map(|(endpoint, trial)| self.probe(endpoint, plan, policy, trial)));
        }

        let mut marks = stream::iter(probes)
            .buffer_unordered(DescriptorBudget::available().concurrent_probes());
        let mut report = Report { grade: Grade::Pass, probes: 0, failed: Vec::new() };
        let mut inconclusive = 0;
        while inconclusive < MAX_INCONCLUSIVE
            && let Some(mark) = marks.next().await
        {
            report.probes += 1;
            report.grade = report.grade.max(mark.grade);
            inconclusive += usize::from(mark.grade == Grade::Inconclusive);
            report.failed.extend((mark.grade != Grade::Pass).then_some(mark));
        }
        report.failed.sort_by_key(|mark| std::cmp::Reverse(mark.grade));
        report
    }

    fn overrides(
        &self,
        plan: &Plan,
        policy: Option<&Arc<Policy>>,
        trial: &ProbeCase,
    ) -> ProbeOverrides {
        ProbeOverrides {
            policy: policy.cloned(),
            profile: trial.question.profile.clone(),
            target: trial.question.target.clone(),
            now: plan.now,
            resolves_to: trial.question.resolves_to,
            canary: self.canary,
        }
    }

    async fn probe(
        &self,
        endpoint: &ProbeEndpoint,
        plan: &Plan,
        policy: Option<&Arc<Policy>>,
        trial: &ProbeCase,
    ) -> ProbeResult {
        let overrides = self.overrides(plan, policy, trial);
        let mut tries = 1;
        loop {
            let evidence = Box::pin(endpoint.probe(self, overrides.clone(), trial)).await;
            let mark = trial.mark(&evidence, endpoint);
            if mark.grade != Grade::Inconclusive || tries == TRIES {
                return mark;
            }
            tokio::time::sleep(RETRY_PAUSE * tries).await;
            tries += 1;
        }
    }
}

impl Report {
    pub fn failures(&self) -> impl Iterator<Item = String> {
        self.failed.iter().map(|mark| mark.account.clone())
    }

    pub fn breaches(&self) -> impl Iterator<Item = ProbeCase> {
        self.failed.iter().filter(|mark| mark.grade == Grade::Breach).map(|mark| mark.trial.clone())
    }

    pub fn summary(&self) -> String {
        let worst = self.failures().next().unwrap_or_default();
        format!("{worst} ({} of {} probes failed)", self.failed.len(), self.probes)
    }
}
