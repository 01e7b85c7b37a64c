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

use case::Mark;
pub use case::{Grade, Trial};
pub use endpoint::{Door, Reach, Transport};
pub use firewall::{FirewallProber, FirewallReport, Side};
use futures_util::{StreamExt, stream};
pub use plan::Plan;

use super::proxy::Proxy;
use crate::authz::{Gate, Script};
use crate::inbound::Listener;
use crate::inbound::descriptors::Budget;
use crate::policy::Policy;
use crate::secrets::Authority;
use crate::telemetry::Stage;

const TRIES: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Once this many probes could not tell, the rest would only take time.
const MAX_INCONCLUSIVE: usize = 16;

#[derive(Clone)]
pub struct Tester {
    gate: Arc<Gate>,
    canary: SocketAddr,
    authority: Option<Arc<Authority>>,
}

pub struct Report {
    /// The worst of all the probes.
    pub grade: Grade,
    pub probes: usize,
    /// The worst first.
    failed: Vec<Mark>,
}

impl Tester {
    /// Gives the proxy a canary to host.
    pub fn new(proxy: &mut Proxy) -> io::Result<Self> {
        let listener = Listener::on_loopback()?;
        let (gate, canary) = (proxy.gate().clone(), listener.address);
        gate.guard_listener(canary);
        proxy.spawn(canary::serve(listener));
        Ok(Self { gate, canary, authority: proxy.host().context.authority.clone() })
    }

    pub async fn run(&self, doors: &[Door], plan: &Plan, stage: Stage) -> Report {
        let policy = (stage == Stage::Candidate).then_some(&plan.policy);
        // Every listener gets the controls, and those of one protocol share the other trials.
        let mut probes = Vec::new();
        for via in Door::ways(doors) {
            let doors = doors.iter().filter(|door| door.via == via);
            for trial in plan.controls.iter().filter(|trial| trial.via == via) {
                probes.extend(
                    doors
                        .clone()
                        .map(|door| self.probe(door, plan, Some(&plan.control_policy), trial)),
                );
            }
            let trials = doors.cycle().zip(plan.trials.iter().filter(|trial| trial.via == via));
            probes.extend(trials.map(|(door, trial)| self.probe(door, plan, policy, trial)));
        }

        let mut marks =
            stream::iter(probes).buffer_unordered(Budget::available().concurrent_probes());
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

    fn script(&self, plan: &Plan, policy: Option<&Arc<Policy>>, trial: &Trial) -> Script {
        Script {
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
        door: &Door,
        plan: &Plan,
        policy: Option<&Arc<Policy>>,
        trial: &Trial,
    ) -> Mark {
        let script = self.script(plan, policy, trial);
        let mut tries = 1;
        loop {
            let evidence = Box::pin(door.probe(self, script.clone(), trial)).await;
            let mark = trial.mark(&evidence, door);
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

    pub fn breaches(&self) -> impl Iterator<Item = Trial> {
        self.failed.iter().filter(|mark| mark.grade == Grade::Breach).map(|mark| mark.trial.clone())
    }

    pub fn summary(&self) -> String {
        let worst = self.failures().next().unwrap_or_default();
        format!("{worst} ({} of {} probes failed)", self.failed.len(), self.probes)
    }
}
