//! What a pool manager says of a sandbox.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::authz::Sandbox;
use crate::model::parse_interval;
use crate::telemetry::{SandboxChange, SandboxResult, Time};

#[derive(Clone, Serialize, Deserialize)]
pub struct Registration {
    pub id: Arc<str>,
    pub profile: Arc<str>,
    #[serde(flatten)]
    pub place: Place,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<Time>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    Netns(PathBuf),
    Client(IpAddr),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    profile: Arc<str>,
    netns: Option<PathBuf>,
    client: Option<String>,
    ttl: Option<String>,
}

impl Registration {
    /// Reads the body of `PUT /v1/sandboxes/ID`.
    pub fn parse(id: &str, body: &[u8], now: SystemTime) -> Result<Self, String> {
        const FORM: &str =
            r#"send {"profile": NAME} with either "netns": PATH or "client": ADDRESS"#;
        let id = Sandbox::parse_id(id)?;
        // serde would also fill the fields from an array.
        if !body.trim_ascii_start().starts_with(b"{") {
            return Err(format!("the body is no JSON object: {FORM}"));
        }
        let Request { profile, netns, client, ttl } =
            serde_json::from_slice(body).map_err(|error| format!("{error}: {FORM}"))?;
        let place = match (netns, client) {
            (Some(path), None) if path.is_absolute() => Place::Netns(path),
            (Some(_), None) => return Err("`netns` is an absolute path: /run/netns/NAME".into()),
            (None, Some(address)) => match address.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
                Ok(ip) if !ip.is_unspecified() && !ip.is_multicast() => Place::Client(ip),
                _ => return Err("`client` is one host's address, with no port or prefix".into()),
            },
            _ => return Err(format!("a sandbox is in exactly one place: {FORM}")),
        };
        let ttl = ttl.as_deref().map(parse_interval).transpose();
        let ttl = ttl.map_err(|fix| format!("`ttl` is not valid: {fix}"))?;
        Ok(Self { id, profile, place, expires: ttl.map(|ttl| Time(now + ttl)) })
    }

    pub(super) fn has_expired(&self, now: SystemTime) -> bool {
        self.expires.is_some_and(|Time(end)| end <= now)
    }

    pub(super) fn change<'a>(
        &'a self,
        result: SandboxResult,
        error: Option<&'a str>,
    ) -> SandboxChange<'a> {
        let (netns, client) = match &self.place {
            Place::Netns(path) => (Some(&**path), None),
            Place::Client(address) => (None, Some(*address)),
        };
        SandboxChange { sandbox: &self.id, profile: &self.profile, result, netns, client, error }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Netns(path) => path.display().fmt(f),
            Self::Client(address) => address.fmt(f),
        }
    }
}
