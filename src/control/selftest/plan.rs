//! Chooses the probes for one policy.
//!
//! Every profile is probed with unlisted hosts. Changed rules and the policy's own tests are sampled.
//! Control probes, under a built-in policy, prove that an allowed request does get through.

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

/// This many added rules are probed, and as many removed rules and entries of `tests`.
const SAMPLE_SIZE: usize = 8;
const CONTROL_HOST: &str = "canary.sandgate.invalid";

pub struct Plan {
    pub policy: Arc<Policy>,
    pub(super) now: SystemTime,
    pub(super) cases: Vec<ProbeCase>,
    /// The policy itself may allow nothing, so the control probes have a policy of their own.
    pub(super) control_policy: Arc<Policy>,
    pub(super) controls: Vec<ProbeCase>,
}

impl Plan {
    /// Plans the probes for `policy`, mostly where it differs from `previous`. The `suspects`, which
    /// got through in an earlier run, are always probed again.
    pub async fn for_change(
        policy: Arc<Policy>,
        previous: Arc<Policy>,
        suspects: Vec<ProbeCase>,
        protocols: Vec<Via>,
    ) -> Self {
        blocking(move || Self::of_change(policy, &previous, suspects, &protocols)).await
    }

    /// Plans the probes for one sandbox's listeners, under a policy that has already been tested.
    pub async fn for_profile(policy: Arc<Policy>, profile: &str, protocols: Vec<Via>) -> Self {
        let wanted = policy.profile_named(profile).map(specs::unlisted).unwrap_or_default();
        blocking(move || Self::new(policy, wanted, &protocols)).await
    }

    /// The firewall is probed under the built-in policy, so the result does not depend on the user's.
    pub(super) fn for_firewall() -> Self {
        let policy = control_policy();
        Self {
            control_policy: policy.clone(),
            policy,
            now: SystemTime::now(),
            cases: Vec::new(),
            controls: Vec::new(),
        }
    }

    /// Returns the probe for `destination`. DNS and the synthetic address ask for the allowed name.
    /// Any other destination is a bare address, which must be denied.
    pub(super) fn firewall_case(&self, via: Via, destination: SocketAddr) -> Option<ProbeCase> {
        let host = match destination.ip() {
            ip if via == Via::Dns || ip == PROBE_ADDRESS => CONTROL_HOST.parse().ok()?,
            ip => ip.into(),
        };
        let profile = self.control_policy.profiles().first()?;
        let spec = ProbeSpec::new(profile, Target { host, port: destination.port() });
        Some(ProbeCase::new(spec, via, profile, self.now))
    }

    fn of_change(
        policy: Arc<Policy>,
        previous: &Policy,
        suspects: Vec<ProbeCase>,
        protocols: &[Via],
    ) -> Self {
        let mut wanted: Vec<_> = suspects.into_iter().map(|case| case.spec).collect();
        wanted.extend(policy.profiles().iter().flat_map(specs::unlisted));
        for changed in [policy.rules_missing_from(previous), previous.rules_missing_from(&policy)] {
            let sample = fastrand::choose_multiple(changed, SAMPLE_SIZE).into_iter();
            wanted.extend(sample.flat_map(|(profile, rule)| specs::look_alikes(profile, rule)));
        }
        let tests = fastrand::choose_multiple(policy.tests(), SAMPLE_SIZE).into_iter();
        wanted.extend(tests.map(|test| ProbeSpec {
            request: test.request.clone(),
            ..ProbeSpec::new(policy.profile(test.profile), test.target.clone())
        }));

        Self::new(policy, wanted, protocols)
    }

    /// This is slow, because the reference evaluator reads every rule for every probe.
    fn new(policy: Arc<Policy>, wanted: Vec<ProbeSpec>, protocols: &[Via]) -> Self {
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
        let controls = cases(&control_policy, controls, protocols, now);
        Self {
            cases: cases(&policy, wanted, protocols, now),
            policy,
            now,
            control_policy,
            controls,
        }
    }
}

/// Returns a probe for each spec and protocol, unless the spec's profile has left the policy.
fn cases(
    policy: &Policy,
    wanted: Vec<ProbeSpec>,
    protocols: &[Via],
    now: SystemTime,
) -> Vec<ProbeCase> {
    let mut cases = Vec::new();
    for spec in wanted {
        let Some(profile) = policy.profile_named(&spec.profile) else { continue };
        let protocols = protocols.iter().copied().filter(|&via| spec.applies_to(via));
        cases.extend(protocols.map(|via| ProbeCase::new(spec.clone(), via, profile, now)));
    }
    cases
}

#[expect(clippy::expect_used, reason = "the text is a constant, and every start compiles it")]
fn control_policy() -> Arc<Policy> {
    let inspected = "{host: inspected.sandgate.invalid, methods: GET, paths: /open/**}";
    let source = Source::new("control", &format!("allow: [{CONTROL_HOST}, {inspected}]"));
    Arc::new(Policy::compile(vec![source], "control").expect("a valid policy"))
}
