//! Cross-checks a document and builds the policy from it.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::document::{At, Document, ProfileEntry, TestEntry, closest};
use super::finding::{Findings, Position, Problem, Severity, Source};
use super::index::RuleSet;
use super::inspection::SecretSource;
use super::prefix::PrefixMap;
use super::rule::Rule;
use super::test_cases::{PolicyTest, TestRequest};
use super::{DEFAULT_PROFILE, Policy, Profile, ProfileId, sort_key};

/// Finding an excerpt reads the source, and nobody reads past this many.
const MAX_FINDINGS: usize = 1000;

impl Policy {
    /// Compiles the files of one revision, or returns all that is wrong with them.
    pub fn compile(sources: Vec<Source>, revision: &str) -> Result<Self, Findings> {
        let (policy, findings) = Self::compile_valid_parts(sources, revision);
        Ok(Self { warnings: findings.into_warnings()?, ..policy })
    }

    /// The part of a policy that is sound, which must never be enforced unless it is all of it.
    pub fn compile_valid_parts(sources: Vec<Source>, revision: &str) -> (Self, Findings) {
        let Document { allow, deny, profiles, secrets, tests, errors, warnings } =
            Document::read(&sources);
        let mut linker = Linker { sources: &sources, entries: Vec::new(), errors };
        linker.define(profiles);
        linker.entries[0].allow.splice(0..0, allow);

        let secrets = linker.secrets(secrets);
        let clients = linker.clients();
        let tests = linker.tests(tests);
        let profiles = linker.profiles(Arc::new(RuleSet::new(None, deny)));

        let findings = locate(linker.errors, warnings, &sources);
        let (revision, warnings, without_overrides) = (revision.into(), Vec::new(), None);
        (
            Self {
                revision,
                sources,
                profiles,
                clients,
                tests,
                secrets,
                warnings,
                without_overrides,
            },
            findings,
        )
    }

    /// The policy that denies everything.
    pub fn empty() -> Self {
        Self {
            revision: "built-in".into(),
            sources: Vec::new(),
            profiles: vec![Profile::bare(DEFAULT_PROFILE)],
            clients: PrefixMap::default(),
            tests: Vec::new(),
            secrets: BTreeMap::new(),
            warnings: Vec::new(),
            without_overrides: None,
        }
    }
}

/// Joins problems with their sources.
pub fn locate(errors: Vec<Problem>, warnings: Vec<Problem>, sources: &[Source]) -> Findings {
    let locate = |mut problems: Vec<Problem>, severity| {
        problems.sort_by_key(|problem| problem.position);
        let left_out = problems.split_off(problems.len().min(MAX_FINDINGS));
        problems.extend(left_out.first().map(|first| {
            first.position.problem(format!("{} more {severity}s follow from here", left_out.len()))
        }));
        problems.into_iter().map(move |problem| problem.into_finding(severity, sources))
    };
    Findings(locate(errors, Severity::Error).chain(locate(warnings, Severity::Warning)).collect())
}

/// Tells each injection where its secret is.
pub fn link_secrets(
    rules: &mut [Rule],
    secrets: &BTreeMap<String, SecretSource>,
    errors: &mut Vec<Problem>,
) {
    for inject in rules.iter_mut().filter_map(|rule| rule.inspection.as_mut()?.inject.as_mut()) {
        inject.source = secrets.get(&*inject.secret).cloned();
        if inject.source.is_none() {
            errors.push(
                inject.position.problem("there is no such secret: define it under `secrets`"),
            );
        }
    }
}

/// Resolves the names by which profiles and tests refer to each other.
struct Linker<'a> {
    sources: &'a [Source],
    /// In the order of `Policy::profiles`.
    entries: Vec<ProfileEntry>,
    errors: Vec<Problem>,
}

impl Linker<'_> {
    fn define(&mut self, mut entries: Vec<ProfileEntry>) {
        if !entries.iter().any(|entry| entry.name.value == DEFAULT_PROFILE) {
            let name = At { value: DEFAULT_PROFILE.into(), position: Position::new(0, 1, 1) };
            entries.push(ProfileEntry::named(name));
        }
        entries.sort_by(|a, b| sort_key(&a.name.value).cmp(&sort_key(&b.name.value)));
        for entry in entries {
            match self.entries.last().map(|last| &last.name) {
                Some(first) if first.value == entry.name.value => {
                    self.errors.push(entry.name.position.problem(format!(
                        "profile `{}` is defined twice, first at {}:{}: join the two, or rename one",
                        first.value,
                        self.sources[first.position.file()].name,
                        first.position.line(),
                    )));
                }
                _ => self.entries.push(entry),
            }
        }
    }

    fn find(&mut self, name: &At<String>) -> Option<ProfileId> {
        let wanted = sort_key(&name.value);
        let found = self.entries.binary_search_by_key(&wanted, |e| sort_key(&e.name.value));
        if found.is_err() {
            let names = self.entries.iter().map(|entry| entry.name.value.as_str());
            let fix = match closest(&name.value, names) {
                Some(meant) => format!("did you mean `{meant}`?"),
                None => "define it under `profiles`".into(),
            };
            let message = format!("there is no profile `{}`: {fix}", name.value);
            self.errors.push(name.position.problem(message));
        }
        found.ok().map(ProfileId)
    }

    fn secrets(
        &mut self,
        defined: Vec<(At<String>, SecretSource)>,
    ) -> BTreeMap<String, SecretSource> {
        let mut secrets = BTreeMap::new();
        for (At { value: name, position }, source) in defined {
            if secrets.insert(name.clone(), source).is_some() {
                self.errors
                    .push(position.problem(format!("secret `{name}` is defined twice: keep one")));
            }
        }
        for entry in &mut self.entries {
            link_secrets(&mut entry.allow, &secrets, &mut self.errors);
        }
        secrets
    }

    fn clients(&mut self) -> PrefixMap<ProfileId> {
        let mut clients = PrefixMap::default();
        for (place, entry) in self.entries.iter().enumerate() {
            for range in &entry.clients {
                match clients.entry(range.value) {
                    Entry::Vacant(slot) => drop(slot.insert(ProfileId(place))),
                    Entry::Occupied(same) if same.get().0 == place => {}
                    Entry::Occupied(other) => self.errors.push(range.position.problem(format!(
                        "{} is also in the `clients` of profile `{}`: keep it in one",
                        range.value,
                        self.entries[other.get().0].name.value,
                    ))),
                }
            }
        }
        clients
    }

    fn tests(&mut self, entries: Vec<TestEntry>) -> Vec<PolicyTest> {
        let mut tests = Vec::new();
        for TestEntry { profile, allow, deny } in entries {
            let Some(profile) = self.find(&profile) else { continue };
            for (targets, is_allowed) in [(allow, true), (deny, false)] {
                tests.extend(targets.into_iter().map(
                    |At { value: TestRequest { target, request }, position }| PolicyTest {
                        profile,
                        target,
                        request,
                        is_allowed,
                        position,
                    },
                ));
            }
        }
        tests
    }

    fn profiles(&mut self, denied_to_all: Arc<RuleSet>) -> Vec<Profile> {
        let (mut parents, mut allow, mut deny) = (Vec::new(), Vec::new(), Vec::new());
        for place in 0..self.entries.len() {
            let entry = &mut self.entries[place];
            let owner = Some(entry.name.value.as_str());
            allow.push(Arc::new(RuleSet::new(owner, std::mem::take(&mut entry.allow))));
            deny.push(Arc::new(RuleSet::new(owner, std::mem::take(&mut entry.deny))));
            let names = std::mem::take(&mut entry.extends);
            let found = names.iter().filter_map(|name| Some((self.find(name)?.0, name.position)));
            parents.push(found.collect());
        }
        let profiles = (0..self.entries.len()).map(|place| {
            let lineage = self.lineage(place, &parents);
            let inherited = |sets: &[Arc<RuleSet>]| -> Vec<_> {
                let sets = lineage.iter().map(|&ancestor| &sets[ancestor]);
                sets.filter(|set| !set.rules().is_empty()).cloned().collect()
            };
            let (allow, deny) =
                (inherited(&allow), [vec![denied_to_all.clone()], inherited(&deny)].concat());
            Profile {
                id: ProfileId(place),
                has_inspection: allow.iter().chain(&deny).any(|set| set.has_inspection),
                name: self.entries[place].name.value.as_str().into(),
                mode: self.entries[place].mode,
                mode_at: self.entries[place].mode_at,
                limits: self.entries[place].limits,
                allow,
                deny,
            }
        });
        profiles.collect()
    }

    /// A profile, and all that it extends, each once.
    fn lineage(&mut self, profile: usize, parents: &[Vec<(usize, Position)>]) -> Vec<usize> {
        let mut lineage = vec![profile];
        let mut seen = std::collections::HashSet::new();
        let mut next = 0;
        while let Some(&child) = lineage.get(next) {
            for &(parent, position) in &parents[child] {
                if parent == profile {
                    let name = &self.entries[profile].name.value;
                    self.errors.push(position.problem(format!(
                        "profile `{name}` comes to extend itself: break the cycle here"
                    )));
                } else if seen.insert(parent) {
                    lineage.push(parent);
                }
            }
            next += 1;
        }
        lineage
    }
}
