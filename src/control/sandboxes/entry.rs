//! One registered sandbox: its entry in the manager's table, and its status in the admin API.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use serde::Serialize;

use super::attachment::Attachment;
use super::registration::{Locator, Registration};
use super::state_file::Record;
use crate::authz::Sandbox;
use crate::netns::{Namespace, NamespaceError};
use crate::policy::Policy;

#[derive(Clone)]
pub struct Entry {
    pub registration: Registration,
    pub sandbox: Arc<Sandbox>,
    /// This is `None` for a sandbox that is registered by its address.
    pub namespace: Option<Arc<Namespace>>,
    pub key: LocatorKey,
    /// This is `None` for an address, and for a namespace that has no listeners.
    pub attachment: Option<Attachment>,
    pub state: State,
    /// Whether the last check of the namespace proved nothing, and is to be repeated soon.
    pub needs_retry: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub enum State {
    /// The namespace was restored or given another profile, and has not been probed yet.
    Attaching,
    Active,
    /// The namespace failed a check with this message, and has listeners only while it is probed.
    CutOff(String),
}

/// Identifies an address, or a namespace under any of its paths.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum LocatorKey {
    Address(IpAddr),
    Namespace { device: u64, inode: u64 },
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
        let (namespace, key) = match &registration.locator {
            Locator::Netns(path) => {
                let namespace = Namespace::open(path)?;
                let file = rustix::fs::fstat(&namespace).map_err(io::Error::from)?;
                let key = LocatorKey::Namespace { device: file.st_dev, inode: file.st_ino };
                (Some(Arc::new(namespace)), key)
            }
            Locator::Client(address) => (None, LocatorKey::Address(*address)),
        };
        Ok(Self {
            sandbox: Sandbox::new(registration.id.clone(), Some(registration.profile.clone())),
            registration,
            namespace,
            key,
            attachment: None,
            state: State::Active,
            needs_retry: false,
        })
    }

    pub fn id(&self) -> &Arc<str> {
        &self.registration.id
    }

    pub fn has_same_namespace(&self, other: &Self) -> bool {
        matches!((&self.namespace, &other.namespace), (Some(ours), Some(theirs)) if ours.is_same(theirs))
    }

    /// Returns whether `new` changes only the expiry time, so that connections can stay open.
    pub fn is_renewed_by(&self, new: &Self) -> bool {
        self.state == State::Active
            && !self.sandbox.has_ended()
            && self.registration.profile == new.registration.profile
            && self.key == new.key
    }

    pub fn is_cut_off(&self) -> bool {
        matches!(self.state, State::CutOff(_))
    }

    /// A sandbox that is cut off does not count, so that each sandbox is in only one state.
    pub fn lacks_profile(&self, policy: &Policy) -> bool {
        !self.is_cut_off() && policy.profile_named(&self.registration.profile).is_none()
    }

    pub fn status(&self, policy: &Policy) -> SandboxStatus {
        let (state, error) = match &self.state {
            State::Attaching => ("attaching", None),
            State::Active if self.lacks_profile(policy) => {
                let error = format!("profile {} is not in the policy", self.registration.profile);
                ("unknown_profile", Some(error))
            }
            State::Active => ("active", None),
            State::CutOff(error) => ("cut_off", Some(error.clone())),
        };
        let proxy = match &self.state {
            State::Active => self.attachment.as_ref().map(Attachment::proxy_url),
            State::Attaching | State::CutOff(_) => None,
        };
        SandboxStatus { registration: self.registration.clone(), state, proxy, error }
    }

    pub fn to_record(&self) -> Record {
        let cookie = self.namespace.as_ref().and_then(|namespace| namespace.cookie);
        Record { registration: self.registration.clone(), cookie }
    }
}
