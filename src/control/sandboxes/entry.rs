//! One registered sandbox: its entry in the manager's table, and its status in the admin API.

use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;

use super::attachment::Attachment;
use super::registration::{Locator, Registration};
use super::store::Record;
use crate::authz::Sandbox;
use crate::netns::{Namespace, NamespaceError};
use crate::policy::Policy;
use crate::telemetry::SandboxResult;

#[derive(Clone)]
pub struct Entry {
    pub registration: Registration,
    pub sandbox: Arc<Sandbox>,
    /// This is `None` for a sandbox that is registered by its address.
    pub namespace: Option<Arc<Namespace>>,
    pub state: State,
}

#[derive(Clone)]
pub enum State {
    Attaching,
    /// A sandbox that is registered by its address has no attachment.
    Active(Option<Attachment>),
    /// The namespace failed a check with this message, and has no listeners until it passes one.
    CutOff(String),
}

/// A sandbox as the admin API shows it.
#[derive(Serialize)]
pub struct SandboxStatus {
    #[serde(flatten)]
    registration: Registration,
    state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    proxy: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl Entry {
    /// Opens the registration's namespace, if it has one. This may block.
    pub fn open(registration: Registration) -> Result<Self, NamespaceError> {
        let namespace = match &registration.locator {
            Locator::Netns(path) => Some(Arc::new(Namespace::open(path)?)),
            Locator::Client(_) => None,
        };
        let sandbox = Sandbox::new(registration.id.clone(), Some(registration.profile.clone()));
        Ok(Self { registration, sandbox, namespace, state: State::Attaching })
    }

    /// Returns whether both have the same address, or the same namespace under any path.
    pub fn has_same_locator(&self, other: &Self) -> bool {
        match (&self.namespace, &other.namespace) {
            (Some(ours), Some(theirs)) => ours.is_same(theirs),
            _ => self.registration.locator == other.registration.locator,
        }
    }

    /// Returns whether `new` changes only the expiry time, so that connections can stay open.
    pub fn is_renewed_by(&self, new: &Self) -> bool {
        matches!(self.state, State::Active(_))
            && self.registration.profile == new.registration.profile
            && self.has_same_locator(new)
    }

    pub fn is_cut_off(&self) -> bool {
        matches!(self.state, State::CutOff(_))
    }

    /// A sandbox that is cut off does not count, so that each sandbox is in only one state.
    pub fn lacks_profile(&self, policy: &Policy) -> bool {
        !self.is_cut_off() && policy.profile_named(&self.registration.profile).is_none()
    }

    /// Returns why the sandbox should now be removed, if it should. This may block.
    pub fn removal_reason(&self) -> Option<SandboxResult> {
        if self.registration.has_expired(SystemTime::now()) {
            Some(SandboxResult::Expired)
        } else if self.namespace.as_deref().is_some_and(Namespace::is_orphaned) {
            Some(SandboxResult::Gone)
        } else {
            None
        }
    }

    pub fn status(&self, policy: &Policy) -> SandboxStatus {
        let (state, error) = match &self.state {
            State::Attaching => ("attaching", None),
            State::Active(_) if self.lacks_profile(policy) => {
                let error = format!("profile {} is not in the policy", self.registration.profile);
                ("unknown_profile", Some(error))
            }
            State::Active(_) => ("active", None),
            State::CutOff(error) => ("cut_off", Some(error.clone())),
        };
        let proxy = match &self.state {
            State::Active(attachment) => attachment.as_ref().map(Attachment::proxy_url),
            State::Attaching | State::CutOff(_) => None,
        };
        SandboxStatus { registration: self.registration.clone(), state, proxy, error }
    }

    pub fn to_record(&self) -> Record {
        let cookie = self.namespace.as_ref().and_then(|namespace| namespace.cookie);
        Record { registration: self.registration.clone(), cookie }
    }
}
