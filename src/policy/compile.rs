//! Cross-checks a document and builds the policy from it.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::document::{At, Document, ProfileEntry, TestEntry, closest};
use super::finding::{Position, Problem};
use super::index::RuleSet;
use super::prefix::PrefixMap;
use super::{
    DEFAULT_PROFILE, Expectation, Finding, Findings, Policy, Profile, ProfileId, Severity, Source,
    sort_key,
};

/// Finding an excerpt reads the source, and nobody reads past this many.
const MAX_FINDINGS: usize = 200;

impl Policy {
    /// Compiles the files of one revision, or returns all that is wrong with them.
    pub fn compile(sources: Vec<Source>, revision: &str) -> Result<Self, Findings> {
        let Document { allow, deny, profiles, tests, errors, warnings } = Document::read(&sources);
        let mut linker = Linker { sources: &sources, entries: Vec::new(), errors };
        linker.define(profiles);
        linker.entries[0].allow.splice(0..0, allow);

        let clients = linker.clients();
        let expectations = linker.expectations(tests);
        let profiles = linker.profiles(Arc::new(RuleSet::new(deny)));

        let warnings = locate(linker.errors, warnings, &sources)?;
        let (revision, unamended) = (revision.into(), None);
        Ok(Self { revision, sources, profiles, clients, expectations, warnings, unamended })
    }

    /// The policy that denies everything.
    pub fn empty() -> Self {
        let (id, name, mode) = (ProfileId(0), DEFAULT_PROFILE.into(), super::Mode::Enforce);
        let (limits, allow, deny) = Default::default();
        Self {
            revision: "built-in".into(),
            sources: Vec::new(),
            profiles: vec![Profile { id, name, mode, limits, allow, deny }],
            clients: PrefixMap::default(),
            expectations: Vec::new(),
            warnings: Vec::new(),
            unamended: None,
        }
    }
}

/// Joins problems with their sources. Returns the warnings if there is no error, and else all.
pub(super) fn locate(
    errors: Vec<Problem>,
    warnings: Vec<Problem>,
    sources: &[Source],
) -> Result<Vec<Finding>, Findings> {
    let locate = |mut problems: Vec<Problem>, severity| -> Vec<_> {
        problems.sort_by_key(|problem| problem.position);
        let shown = problems.into_iter().take(MAX_FINDINGS);
        shown.map(|problem| problem.into_finding(severity, sources)).collect()
    };
    let (errors, warnings) = (locate(errors, Severity::Error), locate(warnings, Severity::Warning));
    if errors.is_empty() { Ok(warnings) } else { Err(Findings([errors, warnings].concat())) }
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

    fn expectations(&mut self, tests: Vec<TestEntry>) -> Vec<Expectation> {
        let mut expectations = Vec::new();
        for TestEntry { profile, allow, deny } in tests {
            let Some(profile) = self.find(&profile) else { continue };
            for (targets, is_allowed) in [(allow, true), (deny, false)] {
                expectations.extend(targets.into_iter().map(|At { value: target, position }| {
                    Expectation { profile, target, is_allowed, position }
                }));
            }
        }
        expectations
    }

    fn profiles(&mut self, denied_to_all: Arc<RuleSet>) -> Vec<Profile> {
        let (mut parents, mut allow, mut deny) = (Vec::new(), Vec::new(), Vec::new());
        for place in 0..self.entries.len() {
            let entry = &mut self.entries[place];
            allow.push(Arc::new(RuleSet::new(std::mem::take(&mut entry.allow))));
            deny.push(Arc::new(RuleSet::new(std::mem::take(&mut entry.deny))));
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
            Profile {
                id: ProfileId(place),
                name: self.entries[place].name.value.as_str().into(),
                mode: self.entries[place].mode,
                limits: self.entries[place].limits,
                allow: inherited(&allow),
                deny: [vec![denied_to_all.clone()], inherited(&deny)].concat(),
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
