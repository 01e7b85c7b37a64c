//! The reasons for a denial, and the one table that says what each means.
//!
//! To add a reason, add a variant and its row in [`Reason::info`], and return it from the check that
//! denies. Responses, notices, metrics, `learn` and `diff --replay` all read the table.

use super::{Host, Protocol};

/// Why an attempt was denied. If several reasons apply, the first in this list is reported.
///
/// The order of the reasons that rules give also matters to `policy::decide`: of several allow
/// rules that fail, it reports the one that failed latest in this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[derive(strum::Display, strum::IntoStaticStr, strum::EnumString, strum::VariantArray)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Reason {
    DenyRule,
    NotListed,
    PortNotAllowed,
    Expired,
    PrivateAddress,
    SniMismatch,
    HostMismatch,
    ProtocolMismatch,
    MethodNotAllowed,
    PathNotAllowed,
    CredentialRequired,
    CredentialInvalid,
    LimitExceeded,
    SandboxEnded,
    UnknownProfile,
    BadRequest,
    AuditUnavailable,
    SelftestFailed,
}

/// One row of the table.
pub struct ReasonInfo {
    /// The HTTP status of the refusal.
    pub status: u16,
    /// Writes one line for the sandbox. It must not reveal an address that a name resolved to.
    pub message: fn(&MessageArgs<'_>) -> String,
    pub remedy: Remedy,
    pub learning: Learning,
}

/// The details that a message may mention.
#[derive(Clone, Copy, Default)]
pub struct MessageArgs<'a> {
    /// The destination as `HOST:PORT`, or only the host for a DNS query.
    pub destination: &'a str,
    pub host: Option<&'a Host>,
    pub port: u16,
    pub profile: &'a str,
    /// The protocol that the nearest rule allows on this port, if there is such a rule.
    pub protocol: Option<Protocol>,
    /// Whether that rule has `methods`, `paths` or `inject`.
    pub is_request_rule: bool,
}

/// The kind of change that would let an attempt through. `policy::Advice` puts it into words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    AddRule,
    AddNetwork,
    AllowTcp,
    AddMethodOrPath,
    ExtendExpiry,
    NarrowDenyRule,
    UseSameHost,
    SendToken,
    None,
}

/// What `learn` and `diff --replay` do with a denial in the audit log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Learning {
    /// `learn` proposes a rule, and the attempt is replayed.
    ProposeRule,
    /// `learn` lists the host in a comment, for a person to decide, and the attempt is replayed.
    ListForReview,
    /// The attempt is only replayed.
    ReplayOnly,
    /// No change to the rules would have made a difference.
    Ignore,
}

impl Reason {
    pub fn info(self) -> ReasonInfo {
        use Learning::{Ignore, ListForReview, ProposeRule, ReplayOnly};
        let row = |status, remedy, learning, message: fn(&MessageArgs<'_>) -> String| ReasonInfo {
            status,
            message,
            remedy,
            learning,
        };
        match self {
            Self::DenyRule => row(403, Remedy::NarrowDenyRule, ListForReview, |m| {
                let prefix = if m.is_request_rule { "this request to " } else { "" };
                format!("{prefix}{} is on the deny list of profile {}", m.destination, m.profile)
            }),
            Self::NotListed => row(403, Remedy::AddRule, ProposeRule, |m| {
                format!("{} is not on the allowlist of profile {}", m.destination, m.profile)
            }),
            Self::PortNotAllowed => row(403, Remedy::AddRule, ProposeRule, |m| {
                format!("profile {} allows {}, but not on port {}", m.profile, m.host(), m.port)
            }),
            Self::Expired => row(403, Remedy::ExtendExpiry, ProposeRule, |m| {
                format!("the rule for {} in profile {} has expired", m.destination, m.profile)
            }),
            // RFC 9209 suggests 502 here, but npm retries a 502 for over a minute.
            Self::PrivateAddress => row(403, Remedy::AddNetwork, ListForReview, |m| {
                let MessageArgs { destination, profile, .. } = m;
                format!(
                    "{destination} has a non-public address that profile {profile} does not allow"
                )
            }),
            Self::SniMismatch => row(403, Remedy::UseSameHost, Ignore, |m| {
                format!("the TLS server name sent to {} is not {}", m.destination, m.host())
            }),
            Self::HostMismatch => row(403, Remedy::UseSameHost, Ignore, |m| {
                format!("the Host header sent to {} is not {}", m.destination, m.host())
            }),
            Self::ProtocolMismatch => row(403, Remedy::AllowTcp, ReplayOnly, |m| {
                let MessageArgs { destination, profile, .. } = m;
                match m.protocol {
                    Some(protocol) => {
                        format!("profile {profile} allows only {protocol} to {destination}")
                    }
                    None => format!(
                        "the traffic sent to {destination} is not in the protocol allowed on that port"
                    ),
                }
            }),
            Self::MethodNotAllowed => row(403, Remedy::AddMethodOrPath, ReplayOnly, |m| {
                format!("profile {} does not allow this method on {}", m.profile, m.destination)
            }),
            Self::PathNotAllowed => row(403, Remedy::AddMethodOrPath, ReplayOnly, |m| {
                format!("profile {} does not allow this path on {}", m.profile, m.destination)
            }),
            Self::CredentialRequired => row(407, Remedy::SendToken, Ignore, |_| {
                "this proxy needs a token, as the password in its URL".into()
            }),
            Self::CredentialInvalid => row(407, Remedy::SendToken, Ignore, |_| {
                "the token in the proxy's URL is wrong or has expired".into()
            }),
            Self::LimitExceeded => row(429, Remedy::None, ReplayOnly, |m| {
                format!("the sandbox has reached a limit of profile {}", m.profile)
            }),
            Self::SandboxEnded => {
                row(403, Remedy::None, Ignore, |_| "the sandbox's registration has ended".into())
            }
            Self::UnknownProfile => row(403, Remedy::None, ReplayOnly, |m| {
                format!("profile {} is not in the policy", m.profile)
            }),
            Self::BadRequest => {
                row(400, Remedy::None, Ignore, |_| "the request is malformed".into())
            }
            Self::AuditUnavailable => row(503, Remedy::None, Ignore, |_| {
                "the proxy cannot write its audit log, so it refuses every request".into()
            }),
            Self::SelftestFailed => row(503, Remedy::None, Ignore, |_| {
                "the proxy failed its self-test, so it refuses every request".into()
            }),
        }
    }

    /// Returns the message for a denial that does not depend on the destination.
    pub fn message_for_profile(self, profile: &str) -> String {
        (self.info().message)(&MessageArgs { profile, ..MessageArgs::default() })
    }
}

impl MessageArgs<'_> {
    fn host(&self) -> String {
        self.host.map(Host::to_string).unwrap_or_default()
    }
}
