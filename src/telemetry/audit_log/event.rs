//! Defines the lines of the audit log.
//!
//! The names of the events, their fields and their values are a stable interface, which
//! `docs/observability.md` describes. Renaming one here or in `json` changes the log's format.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use serde::{Deserialize, Deserializer, Serialize, de};

use super::git_fields::GitFields;
use crate::model::{
    CloseReason, Failure, Host, Labels, Limit, Note, Reason, RecordKind, RequestError, Target, Via,
    serialize_as_text,
};
use crate::policy::{Advice, GrantId, GrantRule, Rule, RuleSource};

pub(super) const FORMAT_VERSION: u8 = 1;

static INSTANCE: OnceLock<Box<str>> = OnceLock::new();

/// Sets the name that tells this proxy's lines from those of other replicas. It is the machine's host
/// name unless this is called before the first line.
pub fn set_instance(name: &str) {
    INSTANCE.get_or_init(|| name.into());
}

fn instance() -> &'static str {
    INSTANCE.get_or_init(|| rustix::system::uname().nodename().to_string_lossy().into())
}

/// The id of one line. It is random, so that the ids in refusals reveal nothing about other traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventId(u64);

/// A time that is written in RFC 3339 format, in UTC, with milliseconds.
#[derive(Clone, Copy, Debug)]
pub struct Time(pub SystemTime);

pub struct LogLine<'a> {
    pub time: Time,
    pub id: EventId,
    pub event: Event<'a>,
    pub instance: &'static str,
}

/// `json` writes the fields of the events about traffic, so `Serialize` skips those.
#[derive(Serialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Event<'a> {
    /// A rule allowed the attempt.
    #[serde(skip)]
    Allow {
        subject: Subject<'a>,
        rule: &'a Rule,
        source: RuleSource<'a>,
        grant: Option<GrantId>,
    },
    /// The policy would deny the attempt, but the profile is in `observe` mode.
    #[serde(skip)]
    Observe {
        subject: Subject<'a>,
        reason: Reason,
    },
    #[serde(skip)]
    Deny {
        subject: Subject<'a>,
        reason: Reason,
        rule: Option<&'a Rule>,
        source: Option<RuleSource<'a>>,
        server_name: Option<&'a Host>,
        detail: Option<RequestError>,
        limit: Option<Limit>,
        /// This is for the notices of `run`, and is not logged.
        advice: Option<&'a Advice<'a>>,
    },
    /// A refused DNS query that was only a resolver trying one of its search domains.
    #[serde(skip)]
    DnsSearch {
        subject: Subject<'a>,
        reason: Reason,
    },
    /// The attempt failed for a reason other than a denial, such as an unreachable origin.
    #[serde(skip)]
    Error {
        subject: Subject<'a>,
        reason: Failure,
        detail: Option<&'a str>,
    },
    /// An allowed connection has ended.
    #[serde(skip)]
    Close {
        subject: Subject<'a>,
        reason: CloseReason,
        bytes_up: u64,
        bytes_down: u64,
        duration_ms: u128,
    },
    #[serde(rename = "deny_summary")]
    DenySummary(&'a DenySummary<'a>),
    Policy(&'a PolicyChange),
    Selftest(&'a SelftestRun),
    Sandbox(SandboxChange<'a>),
    Grant(GrantChange<'a>),
    Firewall {
        result: FirewallResult,
        #[serde(skip_serializing_if = "Option::is_none")]
        detail: Option<&'a str>,
    },
    /// The process `pid` has tried to hand over to a new binary.
    Upgrade {
        result: UpgradeResult,
        pid: u32,
        #[serde(skip_serializing_if = "Option::is_none")]
        successor: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<&'a str>,
    },
    /// This many lines were lost. They were one sandbox's if they did not fit its share of the queue.
    Dropped {
        lines: u64,
        #[serde(skip_serializing_if = "Option::is_none")]
        sandbox: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        profile: Option<&'a str>,
    },
}

/// The refusals of one sandbox that got no line of their own, since its previous summary.
#[derive(Default, Serialize)]
pub struct DenySummary<'a> {
    pub sandbox: &'a str,
    pub profile: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub labels: Option<&'a Labels>,
    /// The number of denials.
    pub count: u64,
    pub reasons: BTreeMap<Reason, u64>,
    /// The most frequent destinations of the denials, in descending order.
    pub hosts: Vec<HostCount<'a>>,
    pub dns_searches: u64,
    /// The DNS queries that `observe` mode let through.
    pub dns_observed: u64,
    pub errors: u64,
}

#[derive(Serialize)]
pub struct HostCount<'a> {
    #[serde(flatten)]
    pub destination: &'a Destination,
    /// The destination was denied at least this often.
    pub count: u64,
}

/// What a summary keeps of a denial.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Destination {
    pub host: Host,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transport: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub record_type: Option<RecordKind>,
    pub reason: Reason,
}

/// The fields that all events about traffic share: the client, and what it asked for. A malformed
/// request may have no host.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub via: Via,
    pub client: SocketAddr,
    pub sandbox: &'a str,
    pub profile: &'a str,
    pub labels: Option<&'a Labels>,
    pub host: Option<&'a Host>,
    pub port: Option<u16>,
    /// The value is `udp`, or absent for TCP.
    pub transport: Option<&'a str>,
    /// The type of a DNS query that needs a lookup.
    pub record_type: Option<RecordKind>,
    pub method: Option<&'a str>,
    pub path: Option<&'a str>,
    pub git: Option<GitFields<'a>>,
    pub address: Option<IpAddr>,
    /// The id of the earlier line that allowed the same attempt.
    pub follows: Option<EventId>,
    pub revision: &'a str,
}

/// The outcome of loading a policy, at startup or in a reload.
#[derive(Clone, Debug, Serialize)]
pub struct PolicyChange {
    pub result: PolicyResult,
    /// The revision that was loaded. A policy that could not be read has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<Arc<str>>,
    /// The revision that is in force afterwards.
    pub in_force: Arc<str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// The outcome of one run of the self-test.
#[derive(Clone, Debug, Serialize)]
pub struct SelftestRun {
    pub result: TestResult,
    pub stage: Stage,
    pub revision: Arc<str>,
    pub probes: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failed: Vec<String>,
    /// The profiles in `observe` mode.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub not_enforcing: Vec<Arc<str>>,
}

#[derive(Clone, Copy, Serialize)]
pub struct SandboxChange<'a> {
    pub sandbox: &'a str,
    /// An id can be blocked before any sandbox has it, and then has no profile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub labels: Option<&'a Labels>,
    pub result: SandboxResult,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub netns: Option<&'a Path>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'a str>,
}

/// The change in a sandbox's registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[derive(strum::Display, strum::IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum SandboxResult {
    Registered,
    Refused,
    /// A probe of the sandbox failed, so its traffic is refused.
    CutOff,
    Removed,
    Expired,
    /// The sandbox's network namespace has lost its owner, or the machine has restarted.
    Gone,
    Blocked,
    Unblocked,
    /// Another pod has taken this pod's address.
    Displaced,
}

/// A change to a grant, or to a sandbox's request for one.
#[derive(Clone, Copy, Serialize)]
pub struct GrantChange<'a> {
    pub result: GrantResult,
    pub sandbox: &'a str,
    pub profile: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub labels: Option<&'a Labels>,
    pub rule: &'a GrantRule,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<&'a Note>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grant: Option<GrantId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<GrantId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<Time>,
    /// Why a grant was revoked or a request rejected, if no operator did it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<&'a str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[derive(strum::Display, strum::IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum GrantResult {
    Added,
    Revoked,
    Expired,
    Requested,
    Rejected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[derive(strum::Display, strum::IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum FirewallResult {
    Verified,
    Failed,
    /// Something had changed the gateway's firewall, and the proxy has changed it back.
    Restored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[derive(strum::IntoStaticStr, strum::VariantArray)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum UpgradeResult {
    Completed,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum PolicyResult {
    Applied,
    Rejected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum TestResult {
    Pass,
    Fail,
}

/// The occasion on which a self-test runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[derive(strum::Display, strum::IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Stage {
    /// The policy is new, and does not apply to clients yet.
    Candidate,
    /// The policy has just come into force.
    Live,
    /// The policy in force is tested again.
    Periodic,
}

impl<'a> LogLine<'a> {
    pub fn new(event: Event<'a>) -> Self {
        Self { time: Time(SystemTime::now()), id: EventId::random(), event, instance: instance() }
    }
}

impl<'a> Event<'a> {
    /// Returns the sandbox and the profile whose share of the log's queue the line uses, or `None` if
    /// no sandbox can cause this event.
    pub fn caused_by(&self) -> Option<(&'a str, &'a str)> {
        match self {
            Self::Grant(change) if change.result == GrantResult::Requested => {
                Some((change.sandbox, change.profile))
            }
            _ => self.subject().map(|subject| (subject.sandbox, subject.profile)),
        }
    }

    /// Returns the subject of an event about traffic.
    pub fn subject(&self) -> Option<&Subject<'a>> {
        match self {
            Self::Allow { subject, .. }
            | Self::Observe { subject, .. }
            | Self::Deny { subject, .. }
            | Self::DnsSearch { subject, .. }
            | Self::Error { subject, .. }
            | Self::Close { subject, .. } => Some(subject),
            Self::DenySummary(_)
            | Self::Policy(_)
            | Self::Selftest(_)
            | Self::Sandbox(_)
            | Self::Grant(_)
            | Self::Firewall { .. }
            | Self::Upgrade { .. }
            | Self::Dropped { .. } => None,
        }
    }

    /// Returns whether this is one of the events that a `deny_summary` line can stand for.
    ///
    /// An observed DNS query is one, because unlike a connection it does not count against `rate`.
    /// One that causes a lookup does.
    pub fn is_refusal(&self) -> bool {
        match self {
            Self::Observe { subject, .. } => {
                subject.via == Via::Dns && subject.record_type.is_none()
            }
            _ => matches!(self, Self::Deny { .. } | Self::DnsSearch { .. } | Self::Error { .. }),
        }
    }
}

impl Subject<'_> {
    /// Returns `HOST:PORT`, or for a DNS query the host and any type that needs a lookup.
    pub fn destination(&self) -> Option<String> {
        let host = self.host?.clone();
        if let Some(kind) = self.record_type {
            return Some(format!("{host} ({kind})"));
        }
        Some(match self.port {
            Some(port) => Target { host, port }.to_string(),
            None => host.to_string(),
        })
    }
}

impl EventId {
    pub fn random() -> Self {
        Self(fastrand::u64(..))
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_millis(self.0.max(SystemTime::UNIX_EPOCH)).fmt(f)
    }
}

serialize_as_text!(EventId, Time);

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        humantime::parse_rfc3339(&text).map(Self).map_err(de::Error::custom)
    }
}
