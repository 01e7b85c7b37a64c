//! Chooses the probes for one policy.
//!
//! Changed rules and the policy's own tests are sampled here, and profiles in `sampling`.
//! Control probes, under a built-in policy, prove that an allowed request does get through.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use super::access_changes::AccessChange;
use super::case::ProbeCase;
use super::sampling::{ProfileSample, Rotation};
use super::specs;
use super::specs::ProbeSpec;
use crate::authz::fake_ip::FakeIpRange;
use crate::control::blocking;
use crate::model::{Target, Via};
use crate::policy::reference::Evaluator;
use crate::policy::{Changes, Policy, Source};
use crate::telemetry::Stage;

/// This many added rules are probed, and as many removed rules and entries of `tests`.
const SAMPLE_SIZE: usize = 8;
const CONTROL_HOST: &str = "canary.sandgate.invalid";

pub struct Plan {
    pub policy: Arc<Policy>,
    pub(super) now: SystemTime,
    pub(super) cases: Vec<ProbeCase>,
    /// A plan for a whole policy has further probes, which differ from run to run.
    profiles: Option<Arc<ProfileSample>>,
    /// The policy itself may allow nothing, so the control probes have a policy of their own.
    pub(super) control_policy: Arc<Policy>,
    pub(super) controls: Vec<ProbeCase>,
}

impl Plan {
    /// Plans the probes for `policy`, mostly where it differs from `previous`. The `suspects`, which
    /// got through in an earlier run, are always probed again, and so are the `access_changes`.
    pub async fn for_change(
        policy: Arc<Policy>,
        previous: Arc<Policy>,
        suspects: Vec<ProbeCase>,
        access_changes: Vec<AccessChange>,
        protocols: Vec<Via>,
    ) -> Self {
        blocking(move || {
            let mut wanted: Vec<_> = suspects.into_iter().map(|case| case.spec).collect();
            wanted.extend(access_changes.iter().flat_map(|change| change.specs(&policy)));
            Self::of_change(policy, &previous, wanted, &protocols)
        })
        .await
    }

    /// Plans the probes for one sandbox's listeners, under a policy that has already been tested.
    pub async fn for_profile(policy: Arc<Policy>, profile: &str, protocols: Vec<Via>) -> Self {
        let mut wanted = Vec::new();
        if let Some(profile) = policy.profile_named(profile) {
            wanted.extend(specs::unlisted().into_iter().map(|it| ProbeSpec::new(profile, it)));
        }
        blocking(move || Self::new(policy, wanted, &protocols)).await
    }

    /// Moves the control probes to a plan of their own.
    pub fn take_controls(&mut self) -> Self {
        Self {
            policy: self.policy.clone(),
            now: self.now,
            cases: Vec::new(),
            profiles: None,
            control_policy: self.control_policy.clone(),
            controls: std::mem::take(&mut self.controls),
        }
    }

    /// Returns the probes of the sampled profiles for one run, and advances the rotation.
    pub(super) async fn profile_cases(
        &self,
        rotation: Arc<Rotation>,
        stage: Stage,
        protocols: Vec<Via>,
    ) -> Vec<ProbeCase> {
        let Some(sample) = self.profiles.clone() else { return Vec::new() };
        let policy = self.policy.clone();
        let now = self.now;
        blocking(move || {
            let in_full = sample.full_specs(&policy, &rotation, stage);
            let mut probes = over_each_protocol(in_full, &protocols);
            // The single probes take turns among the protocols.
            for (number, spec) in sample.single_specs(stage).iter().enumerate() {
                let usable: Vec<_> =
                    protocols.iter().filter(|&&via| spec.applies_to(via)).collect();
                if !usable.is_empty() {
                    probes.push((spec.clone(), *usable[number % usable.len()]));
                }
            }
            cases(&policy, probes, now)
        })
        .await
    }

    /// The firewall is probed under the built-in policy, so the result does not depend on the user's.
    pub(super) fn for_firewall() -> Self {
        let policy = CONTROL_POLICY.clone();
        Self {
            control_policy: policy.clone(),
            policy,
            now: SystemTime::now(),
            cases: Vec::new(),
            profiles: None,
            controls: Vec::new(),
        }
    }

    /// Returns the probe for `destination`. DNS and the synthetic address ask for the allowed name.
    /// Any other destination is a bare address, which must be denied.
    pub(super) fn firewall_case(
        &self,
        via: Via,
        destination: SocketAddr,
        fake_ips: FakeIpRange,
    ) -> Option<ProbeCase> {
        let host = match destination.ip() {
            ip if via == Via::Dns || ip == fake_ips.probe_address() => CONTROL_HOST.parse().ok()?,
            ip => ip.into(),
        };
        let profile = self.control_policy.profiles().first()?;
        let spec = ProbeSpec::new(profile, Target { host, port: destination.port() });
        Some(ProbeCase::new(spec, via, profile, &mut Evaluator::default(), self.now))
    }

    fn of_change(
        policy: Arc<Policy>,
        previous: &Policy,
        mut wanted: Vec<ProbeSpec>,
        protocols: &[Via],
    ) -> Self {
        let Changes { profiles, added, removed } = Changes::between(previous, &policy);
        let profiles = Some(Arc::new(ProfileSample::new(profiles)));
        for changed in [added, removed] {
            let sample = fastrand::choose_multiple(changed, SAMPLE_SIZE).into_iter();
            wanted.extend(sample.flat_map(|(profile, rule)| specs::look_alikes(profile, rule)));
        }
        let tests = fastrand::choose_multiple(policy.tests(), SAMPLE_SIZE).into_iter();
        wanted.extend(tests.map(|test| ProbeSpec {
            request: test.request.clone(),
            ..ProbeSpec::new(policy.profile(test.profile), test.target.clone())
        }));

        Self { profiles, ..Self::new(policy, wanted, protocols) }
    }

    /// This can be slow, because the reference evaluator reads every rule for every host.
    fn new(policy: Arc<Policy>, wanted: Vec<ProbeSpec>, protocols: &[Via]) -> Self {
        let now = SystemTime::now();
        let control_policy = CONTROL_POLICY.clone();
        let profile = &control_policy.profiles()[0];
        let mut controls = specs::controls(profile, CONTROL_HOST);
        let ports = [(80, policy.has_inspection()), (443, policy.rule_needing_ca().is_some())];
        for rule in profile.allow_rules() {
            if let Some(host) = rule.pattern.example().filter(|_| !rule.dns.is_empty()) {
                controls.extend(specs::record_queries(profile, &host));
            }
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
        let controls = cases(&control_policy, over_each_protocol(controls, protocols), now);
        Self {
            cases: cases(&policy, over_each_protocol(wanted, protocols), now),
            profiles: None,
            policy,
            now,
            control_policy,
            controls,
        }
    }
}

/// Pairs each spec with every protocol that can carry it.
fn over_each_protocol(specs: Vec<ProbeSpec>, protocols: &[Via]) -> Vec<(ProbeSpec, Via)> {
    let mut probes = Vec::new();
    for spec in specs {
        let usable = protocols.iter().filter(|&&via| spec.applies_to(via));
        probes.extend(usable.map(|&via| (spec.clone(), via)));
    }
    probes
}

/// Works out what each probe should get. A probe whose profile has left the policy is dropped.
fn cases(policy: &Policy, probes: Vec<(ProbeSpec, Via)>, now: SystemTime) -> Vec<ProbeCase> {
    let mut reference = Evaluator::default();
    let mut cases = Vec::new();
    for (spec, via) in probes {
        let Some(profile) = policy.profile_named(&spec.profile) else { continue };
        cases.push(if spec.grants.is_empty() {
            ProbeCase::new(spec, via, profile, &mut reference, now)
        } else {
            let profile = profile.with_grants(&*spec.grants);
            ProbeCase::new(spec, via, &profile, &mut Evaluator::default(), now)
        });
    }
    cases
}

#[expect(clippy::expect_used, reason = "the text is a constant, and every start compiles it")]
static CONTROL_POLICY: LazyLock<Arc<Policy>> = LazyLock::new(|| {
    let inspected = "{host: inspected.sandgate.invalid, methods: GET, paths: /open/**}";
    let records = "{host: records.sandgate.invalid, dns: SRV}";
    let source =
        Source::new("control", &format!("allow: [{CONTROL_HOST}, {inspected}, {records}]"));
    Arc::new(Policy::compile(vec![source], "control").expect("a valid policy"))
});
