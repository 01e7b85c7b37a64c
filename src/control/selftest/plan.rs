//! Chooses the probes for one policy.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use super::case::ProbeCase;
use super::specs;
use super::specs::ProbeSpec;
use crate::authz::fake_ip::PROBE_ADDRESS;
use crate::control::blocking;
use crate::model::{Target, Via};
use crate::policy::{Policy, Source};

/// How many rules that came, rules that went, and hosts in `tests` are probed, of each.
const SAMPLE_SIZE: usize = 8;
const CONTROL_HOST: &str = "canary.sandgate.invalid";

pub struct Plan {
    pub policy: Arc<Policy>,
    pub(super) now: SystemTime,
    pub(super) trials: Vec<ProbeCase>,
    /// The policy itself may allow nothing, so the controls bring their own.
    pub(super) control_policy: Arc<Policy>,
    pub(super) controls: Vec<ProbeCase>,
}

impl Plan {
    /// Probes for `policy`, with most weight on how it differs from `previous`.
    pub async fn make(
        policy: Arc<Policy>,
        previous: Arc<Policy>,
        suspects: Vec<ProbeCase>,
        ways: Vec<Via>,
    ) -> Self {
        blocking(move || Self::of_change(policy, &previous, suspects, &ways)).await
    }

    /// Probes for the wiring of one sandbox, under a policy that has been tested already.
    pub async fn for_profile(policy: Arc<Policy>, profile: &str, ways: Vec<Via>) -> Self {
        let asked = policy.profile_named(profile).map(specs::unlisted).unwrap_or_default();
        blocking(move || Self::new(policy, asked, &ways)).await
    }

    /// The firewall is probed under the built-in policy, so the result does not depend on the user's.
    pub(super) fn for_firewall() -> Self {
        let policy = control_policy();
        let (trials, controls) = (Vec::new(), Vec::new());
        Self { control_policy: policy.clone(), policy, now: SystemTime::now(), trials, controls }
    }

    /// What a sandbox means by `destination`: the allowed name for DNS and for the synthetic
    /// address, and otherwise a bare address, which must be denied.
    pub(super) fn firewall_trial(&self, via: Via, destination: SocketAddr) -> Option<ProbeCase> {
        let host = match destination.ip() {
            ip if via == Via::Dns || ip == PROBE_ADDRESS => CONTROL_HOST.parse().ok()?,
            ip => ip.into(),
        };
        let profile = self.control_policy.profiles().first()?;
        let question = ProbeSpec::new(profile, Target { host, port: destination.port() });
        Some(ProbeCase::new(question, via, profile, self.now))
    }

    fn of_change(
        policy: Arc<Policy>,
        previous: &Policy,
        suspects: Vec<ProbeCase>,
        ways: &[Via],
    ) -> Self {
        let mut asked: Vec<_> = suspects.into_iter().map(|trial| trial.question).collect();
        asked.extend(policy.profiles().iter().flat_map(specs::unlisted));
        for changed in [policy.rules_missing_from(previous), previous.rules_missing_from(&policy)] {
            let sample = fastrand::choose_multiple(changed, SAMPLE_SIZE).into_iter();
            asked.extend(sample.flat_map(|(profile, rule)| specs::look_alikes(profile, rule)));
        }
        let tests = fastrand::choose_multiple(policy.tests(), SAMPLE_SIZE).into_iter();
        asked.extend(tests.map(|test| ProbeSpec {
            request: test.request.clone(),
            ..ProbeSpec::new(policy.profile(test.profile), test.target.clone())
        }));

        Self::new(policy, asked, ways)
    }

    /// It blocks, since the naive evaluator reads every rule for every probe.
    fn new(policy: Arc<Policy>, asked: Vec<ProbeSpec>, ways: &[Via]) -> Self {
        let (now, control_policy) = (SystemTime::now(), control_policy());
        let profile = &control_policy.profiles()[0];
        let mut controls = specs::controls(profile, CONTROL_HOST);
        let ports = [(80, policy.has_inspection()), (443, policy.rule_needing_ca().is_some())];
        for rule in profile.allow_rules() {
            let (Some(host), Some(inspection)) = (rule.pattern.example(), &rule.inspection) else {
                continue;
            };
            for (port, _) in ports.into_iter().filter(|(_, is_needed)| *is_needed) {
                controls.extend(specs::requests(
                    &ProbeSpec::new(profile, Target { host: host.clone(), port }),
                    inspection,
                ));
            }
        }
        let controls = trials(&control_policy, controls, ways, now);
        Self { trials: trials(&policy, asked, ways, now), policy, now, control_policy, controls }
    }
}

/// Each question over each protocol, unless its profile has left the policy.
fn trials(
    policy: &Policy,
    questions: Vec<ProbeSpec>,
    ways: &[Via],
    now: SystemTime,
) -> Vec<ProbeCase> {
    let mut trials = Vec::new();
    for question in questions {
        let Some(profile) = policy.profile_named(&question.profile) else { continue };
        let ways = ways.iter().copied().filter(|&via| question.suits(via));
        trials.extend(ways.map(|via| ProbeCase::new(question.clone(), via, profile, now)));
    }
    trials
}

#[expect(clippy::expect_used, reason = "the text is a constant, and every start compiles it")]
fn control_policy() -> Arc<Policy> {
    let inspected = "{host: inspected.sandgate.invalid, methods: GET, paths: /open/**}";
    let source = Source::new("control", &format!("allow: [{CONTROL_HOST}, {inspected}]"));
    Arc::new(Policy::compile(vec![source], "control").expect("a valid policy"))
}
