//! What `--allow` and `--observe` add to one profile.

use std::sync::Arc;

use super::compile::{link_secrets, locate};
use super::document::Document;
use super::finding::{Findings, Source};
use super::index::RuleSet;
use super::{Mode, Policy};

#[derive(Clone, Default)]
pub struct Amendment {
    pub profile: String,
    /// Each is a host, or a rule's long form as a YAML map in braces.
    pub allow: Vec<String>,
    pub is_observing: bool,
}

impl Amendment {
    pub fn is_empty(&self) -> bool {
        self.allow.is_empty() && !self.is_observing
    }
}

impl Policy {
    /// If the profile has left the policy, it stays gone.
    pub fn amend(base: Arc<Self>, amendment: &Amendment, revision: &str) -> Result<Self, Findings> {
        let flags =
            amendment.allow.iter().map(|rule| match rule.trim().replace(['\n', '\r'], " ") {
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
            profiles.iter_mut().find(|profile| *profile.name == amendment.profile)
        {
            profile.has_inspection |= allow.iter().any(|rule| rule.inspection.is_some());
            profile.allow.push(Arc::new(RuleSet::new(Some(&amendment.profile), allow)));
            if amendment.is_observing {
                profile.mode = Mode::Observe;
            }
        }
        let (clients, expectations) = (base.clients.clone(), base.expectations.clone());
        let (revision, secrets, unamended) = (revision.into(), base.secrets.clone(), Some(base));
        Ok(Self {
            revision,
            sources,
            profiles,
            clients,
            expectations,
            secrets,
            warnings,
            unamended,
        })
    }
}
