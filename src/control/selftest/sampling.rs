//! Chooses the profiles that one self-test probes, so that its cost stays small with thousands.
//!
//! A few changed profiles are probed in full. Every other changed profile gets one probe before the
//! policy comes into force. Each run also probes the next few profiles of a rotation in full, which
//! covers all of them over time.

use std::collections::HashSet;
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::specs::{self, ProbeSpec};
use crate::model::{Target, Via};
use crate::policy::{ChangedProfile, Mode, Policy, Profile, ProfileId, RuleSet};
use crate::telemetry::Stage;

/// This many changed profiles are probed in full.
const CHANGED_IN_FULL: usize = 16;
/// The single probes request at most this many different revoked rules, because the reference
/// evaluator reads every rule again for each new host. Past that, they request an unlisted host.
const MAX_REVOKED_RULES: usize = 256;
/// The profiles that a run takes from the rotation. A reload takes few, because a revocation waits.
const ROTATION_STEP_IN_RELOAD: usize = 16;
const ROTATION_STEP_PERIODIC: usize = 128;

/// The part of a plan that depends on the number of profiles.
pub struct ProfileSample {
    unlisted: Vec<Target>,
    in_full: Vec<ProfileId>,
    /// One probe for each of the other changed profiles, or for each group of identical ones.
    single: Vec<ProbeSpec>,
}

/// The position in the list of profiles at which the next run continues. It is a name, so that
/// adding and removing profiles makes the rotation skip none.
#[derive(Default)]
pub struct Rotation {
    last_probed: Mutex<Option<Arc<str>>>,
}

/// Profiles with the same mode and the very same lists get the same verdicts from the same code.
#[derive(PartialEq, Eq, Hash)]
struct RuleIdentity {
    mode: Mode,
    allow: Vec<*const RuleSet>,
    deny: Vec<*const RuleSet>,
}

impl ProfileSample {
    pub fn new(mut changed: Vec<ChangedProfile<'_>>) -> Self {
        fastrand::shuffle(&mut changed);
        let mut sample = Self { unlisted: specs::unlisted(), in_full: vec![], single: vec![] };
        let mut probed = HashSet::new();
        let mut revoked_rules = HashSet::new();
        for ChangedProfile { profile, revocation } in changed {
            let is_new_group = probed.insert(RuleIdentity::of(profile));
            if sample.in_full.len() < CHANGED_IN_FULL {
                sample.in_full.push(profile.id);
            } else if is_new_group {
                if revoked_rules.len() < MAX_REVOKED_RULES {
                    revoked_rules.extend(revocation.map(ptr::from_ref));
                }
                let revoked =
                    revocation.filter(|&rule| revoked_rules.contains(&ptr::from_ref(rule)));
                let revoked = revoked.and_then(specs::example_target);
                let revoked = revoked.map(|target| ProbeSpec::new(profile, target));
                // Every listener set has CONNECT, so this ensures that the probe can be sent.
                let spec = revoked.filter(|spec| spec.applies_to(Via::Connect));
                sample.single.extend(spec.or_else(|| sample.unlisted_specs(profile).next()));
            }
        }
        sample
    }

    /// Returns the specs to send over every protocol in one run, and advances the rotation.
    pub fn full_specs(&self, policy: &Policy, rotation: &Rotation, stage: Stage) -> Vec<ProbeSpec> {
        let step = match stage {
            Stage::Candidate | Stage::Live => ROTATION_STEP_IN_RELOAD,
            Stage::Periodic => ROTATION_STEP_PERIODIC,
        };
        let changed = self.in_full.iter().map(|&id| policy.profile(id));
        let mut rotated = rotation.advance(policy, step);
        rotated.retain(|profile| !self.in_full.contains(&profile.id));
        changed.chain(rotated).flat_map(|profile| self.unlisted_specs(profile)).collect()
    }

    /// Returns the specs to send over one protocol each. Later stages test the same compiled
    /// policy, so they do not repeat these.
    pub fn single_specs(&self, stage: Stage) -> &[ProbeSpec] {
        match stage {
            Stage::Candidate => &self.single,
            Stage::Live | Stage::Periodic => &[],
        }
    }

    fn unlisted_specs(&self, profile: &Profile) -> impl Iterator<Item = ProbeSpec> {
        self.unlisted.iter().map(|target| ProbeSpec::new(profile, target.clone()))
    }
}

impl Rotation {
    /// Returns the next `count` profiles, or all of them if there are fewer.
    fn advance<'p>(&self, policy: &'p Policy, count: usize) -> Vec<&'p Profile> {
        let mut last_probed = self.last_probed.lock();
        let start = last_probed.as_deref().map_or(0, |name| policy.profiles_up_to(name));
        let (earlier, later) = policy.profiles().split_at(start);
        let next: Vec<_> = later.iter().chain(earlier).take(count).collect();
        *last_probed = next.last().map(|profile| profile.name.clone());
        next
    }
}

impl RuleIdentity {
    fn of(profile: &Profile) -> Self {
        Self {
            mode: profile.mode,
            allow: profile.allow.iter().map(Arc::as_ptr).collect(),
            deny: profile.deny.iter().map(Arc::as_ptr).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::policy::{Changes, Source};

    const PROFILES: usize = 300;

    /// Returns a policy with the profiles `p0` to `p299`. `body` gives the keys of each.
    fn policy(top_level: &str, body: impl Fn(usize) -> String) -> Policy {
        let profiles: String =
            (0..PROFILES).map(|n| format!("  p{n}: {{{}}}\n", body(n))).collect();
        let text = format!("{top_level}\nprofiles:\n{profiles}");
        Policy::compile(vec![Source::new("p.yaml", &text)], "test").unwrap()
    }

    fn own_rule(number: usize) -> String {
        format!("allow: [h{number}.test]")
    }

    fn sample(old: &Policy, new: &Policy) -> ProfileSample {
        ProfileSample::new(Changes::between(old, new).profiles)
    }

    fn names(specs: &[ProbeSpec]) -> BTreeSet<String> {
        specs.iter().map(|spec| spec.profile.to_string()).collect()
    }

    #[test]
    fn a_changed_profile_is_probed_in_full_in_both_stages() {
        let old = policy("", own_rule);
        for change in ["allow: []", "allow: [h250.test], mode: observe"] {
            let new = policy("", |n| if n == 250 { change.into() } else { own_rule(n) });
            let sample = sample(&old, &new);
            for stage in [Stage::Candidate, Stage::Live] {
                let specs = sample.full_specs(&new, &Rotation::default(), stage);
                assert_eq!(specs.iter().filter(|spec| &*spec.profile == "p250").count(), 3);
                assert_eq!(names(&specs).len(), 1 + ROTATION_STEP_IN_RELOAD);
            }
        }
    }

    #[test]
    fn a_top_level_deny_rule_is_probed_in_every_profile() {
        let new = policy("deny: [revoked.test]", own_rule);
        let sample = sample(&policy("", own_rule), &new);
        let single = sample.single_specs(Stage::Candidate);
        assert!(single.iter().all(|spec| spec.target.to_string().starts_with("revoked.test:")));
        let mut probed = names(single);
        probed.extend(names(&sample.full_specs(&new, &Rotation::default(), Stage::Candidate)));
        assert_eq!(probed.len(), new.profiles().len());
    }

    #[test]
    fn many_different_revocations_probe_every_profile_with_a_bounded_number_of_hosts() {
        let new = policy("", |n| format!("allow: [other{n}.test]"));
        let sample = sample(&policy("", own_rule), &new);
        let single = sample.single_specs(Stage::Candidate);
        assert_eq!(names(single).len() + sample.in_full.len(), PROFILES);
        let hosts: BTreeSet<_> = single.iter().map(|spec| &spec.target.host).collect();
        assert_eq!(hosts.len(), MAX_REVOKED_RULES + 1);
    }

    #[test]
    fn profiles_with_the_same_lists_and_mode_share_one_probe() {
        let body = |n| format!("extends: default, mode: {}", ["enforce", "observe"][n % 2]);
        let new = policy("allow: [a.test]", body);
        let sample = sample(&policy("allow: [a.test, b.test]", body), &new);
        let single = sample.single_specs(Stage::Candidate);
        assert!(single.len() < 2);
        let single = single.iter().map(|spec| new.profile_named(&spec.profile).unwrap());
        let probed = single.chain(sample.in_full.iter().map(|&id| new.profile(id)));
        assert_eq!(probed.map(|profile| profile.mode).collect::<BTreeSet<_>>().len(), 2);
    }

    #[test]
    fn the_rotation_covers_every_profile_even_if_the_policy_changes_meanwhile() {
        let full = policy("", own_rule);
        let rotation = Rotation::default();
        let unchanged = sample(&full, &full);
        let mut probed = BTreeSet::new();
        for _ in 0..full.profiles().len().div_ceil(ROTATION_STEP_PERIODIC) {
            probed.extend(names(&unchanged.full_specs(&full, &rotation, Stage::Periodic)));
        }
        assert_eq!(probed.len(), full.profiles().len());

        let compile = |text| Policy::compile(vec![Source::new("p.yaml", text)], "test").unwrap();
        let rotation = Rotation::default();
        rotation.advance(&compile("profiles: {a: , b: , c: , d: }"), 3);
        let smaller = compile("profiles: {c: , d: }");
        let next: Vec<_> = rotation.advance(&smaller, 9).iter().map(|p| &*p.name).collect();
        assert_eq!(next, ["c", "d", "default"]);
    }
}
