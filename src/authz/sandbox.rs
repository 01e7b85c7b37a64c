//! The state that the gate keeps for one sandbox, across all of its connections.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use rustls::client::{ClientSessionMemoryCache, ClientSessionStore};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::access::Access;
use super::contacts::{Contact, Contacts, Totals};
use super::fake_ip::FakeIps;
use super::quota::{LimitUsage, Usage};
use crate::model::{CertificateNames, Host, Reason, Via, parse_any_sandbox_id};
use crate::policy::{Grant, Limits, Policy, Profile, ProfileId};
use crate::telemetry::{EventId, Time};

const MAX_RECENT_DENIALS: usize = 20;
/// rustls keeps eight sessions for each origin.
const MAX_TLS_SESSIONS: usize = 64;

pub struct Sandbox {
    /// The sandbox's id, or its address if it was given no id.
    pub id: Arc<str>,
    /// The id as a block has it. It differs only if the id spells an address in an unusual way.
    pub canonical_id: Arc<str>,
    pub kind: SandboxKind,
    pub(super) access: watch::Sender<Arc<Access>>,
    pub(super) usage: Arc<Usage>,
    pub(super) contacts: Arc<Contacts>,
    pub(super) fake_ips: Arc<FakeIps>,
    /// The rules of the last token that named the sandbox. They are only for display, because each
    /// connection is judged by its own token's.
    pub(super) token_rules: Mutex<Vec<Grant>>,
    /// Whether an audit line has named the sandbox. An address that only carries tokens has none.
    pub(super) is_in_log: AtomicBool,
    /// The sandbox is an address that is reserved for pods, so it is denied whatever it presents.
    pub(super) is_reserved: bool,
    has_ended: AtomicBool,
    /// Whether the process that took over has been asked for the sandbox's access and usage.
    pub(super) is_followed: AtomicBool,
    /// Whether that process has yet to answer. The sandbox's requests wait meanwhile.
    pub(super) awaits_successor: AtomicBool,
    /// The newest denial comes first.
    denials: Mutex<VecDeque<Denial>>,
    tls_sessions: OnceLock<Arc<ClientSessionMemoryCache>>,
}

/// How the proxy came to know a sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SandboxKind {
    /// The admin API, `--sandbox` or `run` created it.
    Registered,
    Token,
    Certificate(CertificateNames),
    Address(IpAddr),
    /// A Kubernetes pod in this namespace.
    Pod(Arc<str>),
}

/// The body of the response to `GET http://sandgate.internal/denials`.
#[derive(Serialize)]
pub struct RecentDenials {
    sandbox: Arc<str>,
    profile: Arc<str>,
    denials: Vec<Denial>,
}

/// What a sandbox has done lately, as the admin API shows it.
#[derive(Serialize)]
pub struct Activity {
    open_connections: u64,
    usage: UsageReport,
    contacted: Vec<Contact>,
    denials: Vec<Denial>,
}

#[derive(Serialize)]
struct UsageReport {
    connections: u64,
    bytes_up: u64,
    bytes_down: u64,
    limits: Vec<LimitUsage>,
}

/// The part of a denial that the sandbox itself may read.
#[derive(Clone, Serialize)]
pub(super) struct Denial {
    pub time: Time,
    pub id: EventId,
    pub via: Via,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Host>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    pub reason: Reason,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

impl Sandbox {
    pub fn new(id: Arc<str>, profile: Option<Arc<str>>) -> Arc<Self> {
        Self::of_kind(SandboxKind::Registered, id, profile)
    }

    pub fn of_pod(id: Arc<str>, namespace: Arc<str>) -> Arc<Self> {
        Self::of_kind(SandboxKind::Pod(namespace), id, None)
    }

    pub(super) fn of_kind(kind: SandboxKind, id: Arc<str>, profile: Option<Arc<str>>) -> Arc<Self> {
        Arc::new(Self::unshared(kind, id, profile))
    }

    pub(super) fn of_address(address: IpAddr, is_reserved: bool) -> Arc<Self> {
        let id = address.to_string().into();
        Arc::new(Self { is_reserved, ..Self::unshared(SandboxKind::Address(address), id, None) })
    }

    fn unshared(kind: SandboxKind, id: Arc<str>, profile: Option<Arc<str>>) -> Self {
        Self {
            is_reserved: false,
            canonical_id: parse_any_sandbox_id(&id).unwrap_or_else(|_| id.clone()),
            id,
            kind,
            access: watch::Sender::new(Arc::new(Access::with_profile(profile))),
            usage: Arc::default(),
            contacts: Arc::default(),
            fake_ips: Arc::default(),
            token_rules: Mutex::default(),
            is_in_log: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
            is_followed: AtomicBool::new(false),
            awaits_successor: AtomicBool::new(false),
            denials: Mutex::default(),
            tls_sessions: OnceLock::new(),
        }
    }

    /// Returns a replacement for a sandbox that has ended. It shares the profile, the grants, the
    /// synthetic addresses and what was used of the limits.
    pub fn restarted(&self) -> Arc<Self> {
        Arc::new(Self {
            id: self.id.clone(),
            canonical_id: self.canonical_id.clone(),
            kind: self.kind.clone(),
            is_reserved: self.is_reserved,
            access: self.access.clone(),
            usage: self.usage.clone(),
            contacts: self.contacts.clone(),
            fake_ips: self.fake_ips.clone(),
            token_rules: Mutex::default(),
            is_in_log: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
            is_followed: AtomicBool::new(false),
            awaits_successor: AtomicBool::new(false),
            denials: Mutex::default(),
            tls_sessions: OnceLock::new(),
        })
    }

    /// Returns whether the two are one sandbox, or one was restarted from the other.
    pub fn is_same(&self, other: &Self) -> bool {
        self.access.same_channel(&other.access)
    }

    pub fn access(&self) -> Arc<Access> {
        self.access.borrow().clone()
    }

    /// Reports each later change to the access, and the sandbox's end.
    pub fn access_changes(&self) -> watch::Receiver<Arc<Access>> {
        self.access.subscribe()
    }

    pub fn token_rules(&self) -> Vec<Grant> {
        self.token_rules.lock().clone()
    }

    /// Changes the sandbox's profile, labels or grants. Its open connections are judged again.
    pub fn change_access(&self, change: impl FnOnce(&mut Access)) {
        self.access.send_modify(|access| {
            let mut changed = access.copy();
            change(&mut changed);
            *access = Arc::new(changed);
        });
    }

    /// Returns whether the sandbox is known only by its address, and a credential could rename it.
    pub(super) fn is_anonymous(&self) -> bool {
        matches!(self.kind, SandboxKind::Address(_)) && !self.is_reserved
    }

    /// Returns the profile that lists the sandbox's address or certificate, if it is known by one.
    pub(super) fn listed_profile(&self, policy: &Policy) -> Option<ProfileId> {
        match &self.kind {
            SandboxKind::Address(_) if self.is_reserved => None,
            SandboxKind::Address(address) => policy.profile_of(*address),
            SandboxKind::Certificate(names) => policy.profile_of_certificate(names),
            SandboxKind::Pod(_) => {
                let pod = self.access.borrow().pod.clone()?;
                pod.addresses.iter().find_map(|address| policy.profile_of(*address))
            }
            SandboxKind::Registered | SandboxKind::Token => None,
        }
    }

    /// Returns false if the sandbox is a pod whose label may not name this profile. Any pod may name
    /// the profile that it would get with no label.
    pub fn may_use(&self, policy: &Policy, profile: &Profile) -> bool {
        let SandboxKind::Pod(namespace) = &self.kind else { return true };
        profile.lists_namespace(namespace)
            || profile.id == self.listed_profile(policy).unwrap_or_default()
    }

    /// Returns the name of the sandbox's profile, which the policy may lack.
    pub fn profile_name(&self, policy: &Policy) -> Arc<str> {
        let own = self.access.borrow().profile.clone();
        own.unwrap_or_else(|| {
            policy.profile(self.listed_profile(policy).unwrap_or_default()).name.clone()
        })
    }

    /// Returns the TLS sessions that the proxy may resume with origins, for this sandbox's requests.
    /// A shared store would let an origin link one sandbox's connections to another's.
    pub fn tls_sessions(&self) -> Arc<dyn ClientSessionStore> {
        let create = || Arc::new(ClientSessionMemoryCache::new(MAX_TLS_SESSIONS));
        self.tls_sessions.get_or_init(create).clone()
    }

    /// Closes the sandbox's connections and listeners.
    pub fn end(&self) {
        if !self.has_ended.swap(true, SeqCst) {
            self.access.send_modify(|_| {});
        }
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    pub(super) async fn until_ended(&self) {
        let mut changes = self.access.subscribe();
        while !self.has_ended() && changes.changed().await.is_ok() {}
    }

    pub fn activity(&self, limits: &Limits) -> Activity {
        let (contacted, totals) = self.contacts.list();
        let Totals { connections, open_connections, bytes_up, bytes_down } = totals;
        let limits = self.usage.of_limits(limits, Instant::now());
        Activity {
            open_connections,
            usage: UsageReport { connections, bytes_up, bytes_down, limits },
            contacted,
            denials: self.denials.lock().iter().cloned().collect(),
        }
    }

    pub(super) fn add_denial(&self, denial: Denial) {
        let mut denials = self.denials.lock();
        denials.truncate(MAX_RECENT_DENIALS - 1);
        denials.push_front(denial);
    }

    pub(super) fn recent_denials(&self, profile: &Arc<str>) -> RecentDenials {
        let denials = self.denials.lock().iter().cloned().collect();
        RecentDenials { sandbox: self.id.clone(), profile: profile.clone(), denials }
    }
}
