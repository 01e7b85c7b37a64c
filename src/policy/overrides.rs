//! What `--allow` and `--observe` add to one profile.

use std::sync::Arc;

use super::compile::{link_secrets, locate};
use super::document::Document;
use super::finding::{Findings, Source};
use super::index::RuleSet;
use super::{Mode, Policy};

#[derive(Clone, Default)]
pub struct FlagOverrides {
    pub profile: String,
    /// Each is a host, or a rule's long form as a YAML map in braces.
    pub allow: Vec<String>,
    pub is_observing: bool,
}

impl FlagOverrides {
    pub fn is_empty(&self) -> bool {
        self.allow.is_empty() && !self.is_observing
    }
}

impl Policy {
    /// If the profile has left the policy, it stays gone.
    pub fn with_overrides(
        base: Arc<Self>,
        overrides: &FlagOverrides,
        revision: &str,
    ) -> Result<Self, Findings> {
        let flags =
            overrides.allow.iter().map(|rule| match rule.trim().replace(['\n', '\r'], " ") {
                map if map.starts_with('{') => format!("allow:\n- {map}"),
                host => format!("allow:\n- '{}'", host.replace('\'', "''")),
            });
        let mut sources = base.sources.clone();
        sources.extend(flags.map(|text| Source::new("--allow", &text)));
        let Document { mut allow, mut errors, warnings, .. } =
            Document::read_from(&sources, base.sources.len());
        link_secrets(&mut allow, &base.secrets, &mut errors);
        let warnings =
            [base.warnings.clone(), locate(errors, warnings, &sources).into_warnings()?].concat();

        let mut profiles = base.profiles.clone();
        if let Some(profile) =
            profiles.iter_mut().find(|profile| *profile.name == overrides.profile)
        {
            profile.has_inspection |= allow.iter().any(|rule| rule.inspection.is_some());
            profile.allow.push(Arc::new(RuleSet::new(Some(&overrides.profile), allow)));
            if overrides.is_observing {
                profile.mode = Mode::Observe;
            }
        }
        let (clients, tests) = (base.clients.clone(), base.tests.clone());
        let (revision, secrets, without_overrides) =
            (revision.into(), base.secrets.clone(), Some(base));
        Ok(Self {
            revision,
            sources,
            profiles,
            clients,
            tests,
            secrets,
            warnings,
            without_overrides,
        })
    }
}
