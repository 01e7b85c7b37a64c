//! Builds a `Policy` from its sources.
//!
//! `document` reads each file by itself. This file resolves what refers across files: the profiles
//! that `extends` and `tests` name, the secrets that rules inject, client ranges and scopes.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use super::certificates::CertificateMap;
use super::compiled::{DEFAULT_PROFILE, Policy, PolicyTest, Profile, ProfileId, sort_key};
use super::document::{Document, ProfileEntry, SecretEntry, TestEntry};
use super::finding::{
    Findings, Located, Position, Problem, Source, SourceKind, closest_match, locate,
};
use super::inspection::SecretSource;
use super::namespaces::Namespaces;
use super::prefix_map::PrefixMap;
use super::rule::Rule;
use super::rule_set::RuleSet;
use super::scope_check::ScopeCheck;
use super::scope_paths::ScopePaths;
use super::scopes::{NameList, Scopes};
use super::test_request::TestRequest;

impl Policy {
    /// Compiles the files of one revision, or returns every error in them.
    pub fn compile(sources: Vec<Source>, revision: &str) -> Result<Self, Findings> {
        let (policy, findings) = Self::compile_valid_parts(sources, revision);
        Ok(Self { warnings: findings.into_warnings()?, ..policy })
    }

    /// Compiles whatever is valid, so that `check` can lint it even when other parts have errors.
    /// The result must never be enforced if there is an error, because a deny rule may be missing.
    pub fn compile_valid_parts(sources: Vec<Source>, revision: &str) -> (Self, Findings) {
        let Document {
            allow,
            deny,
            blocked,
            profiles,
            secrets,
            tests,
            scopes,
            allow_layouts,
            top_level_keys,
            mut errors,
            mut warnings,
        } = Document::read(&sources, 0);
        let scopes = ScopePaths { sources: &sources, errors: &mut errors, warnings: &mut warnings }
            .link(scopes, &top_level_keys);
        let mut linker = Linker { sources: &sources, entries: Vec::new(), errors };
        linker.define_profiles(profiles);
        // The top-level `allow` belongs to the default profile, which sorts first.
        linker.entries[0].allow.splice(0..0, allow);

        let placeholders = (secrets.iter())
            .filter_map(|secret| Some((secret.source.clone(), secret.placeholder.clone()?)))
            .collect();
        let secrets = linker.link_secrets(secrets);
        let clients = linker.link_clients();
        let certificates = linker.link_certificates();
        let profiles = linker.build_profiles(Arc::new(RuleSet::new(None, deny)));
        let scope_check = ScopeCheck {
            sources: &sources,
            scopes: &scopes,
            entries: &linker.entries,
            profiles: &profiles,
            clients: &clients,
            errors: &mut linker.errors,
        };
        scope_check.run(&top_level_keys, &tests);
        let tests = linker.link_tests(tests);

        let findings = locate(linker.errors, warnings, &sources);
        let policy = Self {
            revision: revision.into(),
            sources,
            profiles,
            clients,
            certificates,
            blocked: blocked.into_iter().map(|id| id.value).collect(),
            scopes,
            allow_layouts,
            tests,
            secrets,
            placeholders,
            warnings: Vec::new(),
            without_overrides: None,
        };
        (policy, findings)
    }

    /// Returns the built-in policy, which denies everything.
    pub fn empty() -> Self {
        Self {
            revision: "built-in".into(),
            sources: Vec::new(),
            profiles: vec![Profile::bare(DEFAULT_PROFILE)],
            clients: PrefixMap::default(),
            certificates: CertificateMap::default(),
            blocked: BTreeSet::new(),
            allow_layouts: BTreeMap::new(),
            scopes: Scopes::default(),
            tests: Vec::new(),
            secrets: BTreeMap::new(),
            placeholders: BTreeMap::new(),
            warnings: Vec::new(),
            without_overrides: None,
        }
    }
}

/// Fills in the source of the secret that each rule injects, and reports those that are undefined.
pub fn resolve_secrets(
    rules: &mut [Rule],
    kind: SourceKind,
    secrets: &BTreeMap<String, SecretSource>,
    errors: &mut Vec<Problem>,
) {
    // The message does not quote the name, in case the secret's value was written in its index.
    let fix = match kind {
        SourceKind::File => "define it under `secrets`",
        SourceKind::Flag => {
            "define it under `secrets` in a policy file, and pass that with --policy"
        }
    };
    for inject in rules.iter_mut().filter_map(|rule| rule.inspection.as_mut()?.inject.as_mut()) {
        let inject = Arc::make_mut(inject);
        inject.source = secrets.get(&*inject.secret).cloned();
        if inject.source.is_none() {
            errors.push(inject.position.problem(format!("the policy has no such secret: {fix}")));
        } else if inject.placement.signing_scope().is_some()
            && !matches!(inject.source, Some(SecretSource::Provider(_)))
        {
            errors.push(inject.position.problem(
                "`sigv4` needs AWS keys, and this secret is one value: define it as \
                 `{provider: NAME}`, with an `aws` provider in --secret-providers",
            ));
        }
    }
}

/// One name in a profile's `extends`.
struct Parent {
    index: usize,
    position: Position,
}

/// Resolves the names by which profiles and tests refer to each other.
struct Linker<'a> {
    sources: &'a [Source],
    /// The profiles, in the order of `Policy::profiles`.
    entries: Vec<ProfileEntry>,
    errors: Vec<Problem>,
}

impl Linker<'_> {
    fn define_profiles(&mut self, mut entries: Vec<ProfileEntry>) {
        if !entries.iter().any(|entry| entry.name.value == DEFAULT_PROFILE) {
            entries.push(ProfileEntry::implicit_default());
        }
        entries.sort_by(|a, b| sort_key(&a.name.value).cmp(&sort_key(&b.name.value)));
        for entry in entries {
            match self.entries.last().map(|last| &last.name) {
                Some(first) if first.value == entry.name.value => {
                    self.errors.push(entry.name.position.problem(format!(
                        "profile `{}` is defined twice, first at {}:{}: merge the two, or rename one",
                        first.value,
                        self.sources[first.position.file()].name,
                        first.position.line(),
                    )));
                }
                _ => self.entries.push(entry),
            }
        }
    }

    fn find_profile(&mut self, name: &Located<String>) -> Option<ProfileId> {
        let wanted = sort_key(&name.value);
        let found = self.entries.binary_search_by_key(&wanted, |e| sort_key(&e.name.value));
        if found.is_err() {
            let names = self.entries.iter().map(|entry| entry.name.value.as_str());
            let fix = match closest_match(&name.value, names) {
                Some(suggestion) => format!("did you mean `{suggestion}`?"),
                None => "define it under `profiles`".into(),
            };
            let message = format!("there is no profile `{}`: {fix}", name.value);
            self.errors.push(name.position.problem(message));
        }
        found.ok().map(ProfileId)
    }

    fn link_secrets(&mut self, defined: Vec<SecretEntry>) -> BTreeMap<String, SecretSource> {
        let mut secrets = BTreeMap::new();
        for SecretEntry { name: Located { value: name, position }, source, .. } in defined {
            if secrets.insert(name.clone(), source).is_some() {
                self.errors
                    .push(position.problem(format!(
                        "secret `{name}` is defined twice: remove or rename one"
                    )));
            }
        }
        for entry in &mut self.entries {
            resolve_secrets(&mut entry.allow, SourceKind::File, &secrets, &mut self.errors);
        }
        secrets
    }

    fn link_clients(&mut self) -> PrefixMap<ProfileId> {
        let mut clients = PrefixMap::default();
        for (index, entry) in self.entries.iter().enumerate() {
            for range in &entry.clients {
                match clients.entry(range.value) {
                    Entry::Vacant(slot) => { slot.insert(ProfileId(index)); }
                    Entry::Occupied(same) if same.get().0 == index => {}
                    Entry::Occupied(other) => self.errors.push(range.position.problem(format!(
                        "{} is also in the `clients` of profile `{}`: a client can have only one profile, so remove the range from one of them",
                        range.value,
                        self.entries[other.get().0].name.value,
                    ))),
                }
            }
        }
        clients
    }

    fn link_certificates(&mut self) -> CertificateMap<ProfileId> {
        let mut certificates = CertificateMap::default();
        for (index, entry) in self.entries.iter().enumerate() {
            for Located { value: name, position } in &entry.certificates {
                let ProfileId(owner) = *certificates.get_or_insert(name, ProfileId(index));
                if owner != index {
                    self.errors.push(position.problem(format!(
                        "`{name}` is also in the `certificates` of profile `{}`: a certificate can \
                         have only one profile, so remove the name from one of them",
                        self.entries[owner].name.value,
                    )));
                }
            }
        }
        certificates
    }

    fn link_tests(&mut self, entries: Vec<TestEntry>) -> Vec<PolicyTest> {
        let mut tests = Vec::new();
        for TestEntry { profile, allow, deny } in entries {
            let Some(profile) = self.find_profile(&profile) else { continue };
            for (requests, expects_allow) in [(allow, true), (deny, false)] {
                for Located { value: TestRequest { target, request }, position } in requests {
                    tests.push(PolicyTest { profile, target, request, expects_allow, position });
                }
            }
        }
        tests
    }

    fn build_profiles(&mut self, top_level_deny: Arc<RuleSet>) -> Vec<Profile> {
        // Each profile's own lists are indexed once, and shared with the profiles that extend it.
        let mut own_allow = Vec::new();
        let mut own_deny = Vec::new();
        for entry in &mut self.entries {
            let owner = Some(entry.name.value.as_str());
            own_allow.push(Arc::new(RuleSet::new(owner, std::mem::take(&mut entry.allow))));
            own_deny.push(Arc::new(RuleSet::new(owner, std::mem::take(&mut entry.deny))));
        }
        let parents: Vec<_> = (0..self.entries.len()).map(|index| self.parents_of(index)).collect();

        let mut profiles = Vec::new();
        for index in 0..self.entries.len() {
            let ancestors = self.self_and_ancestors(index, &parents);
            let inherited = |sets: &[Arc<RuleSet>]| -> Vec<_> {
                let sets = ancestors.iter().map(|&ancestor| &sets[ancestor]);
                sets.filter(|set| !set.rules().is_empty()).cloned().collect()
            };
            let allow = inherited(&own_allow);
            let deny = [vec![top_level_deny.clone()], inherited(&own_deny)].concat();
            let entry = &self.entries[index];
            let namespaces = entry.namespaces.first().map(|first| {
                let names = entry.namespaces.iter().map(|name| name.value.clone()).collect();
                Arc::new(Namespaces { names: NameList::new(names, None), position: first.position })
            });
            profiles.push(Profile {
                id: ProfileId(index),
                name: entry.name.value.as_str().into(),
                mode: entry.mode,
                mode_position: entry.mode_position,
                limits: entry.limits,
                grants: entry.grants.clone(),
                namespaces,
                has_inspection: allow.iter().chain(&deny).any(|set| set.has_inspection),
                allow,
                deny,
            });
        }
        profiles
    }

    fn parents_of(&mut self, profile: usize) -> Vec<Parent> {
        let mut parents = Vec::new();
        for name in self.entries[profile].extends.clone() {
            if let Some(ProfileId(index)) = self.find_profile(&name) {
                parents.push(Parent { index, position: name.position });
            }
        }
        parents
    }

    /// Returns the profile and every profile that it extends, directly or not, nearest first.
    fn self_and_ancestors(&mut self, profile: usize, parents: &[Vec<Parent>]) -> Vec<usize> {
        let mut found = vec![profile];
        let mut seen = HashSet::new();
        let mut next = 0;
        while let Some(&child) = found.get(next) {
            for parent in &parents[child] {
                if parent.index == profile {
                    let name = &self.entries[profile].name.value;
                    self.errors.push(parent.position.problem(format!(
                        "profile `{name}` extends itself through a cycle: remove it from this `extends`"
                    )));
                } else if seen.insert(parent.index) {
                    found.push(parent.index);
                }
            }
            next += 1;
        }
        found
    }
}
