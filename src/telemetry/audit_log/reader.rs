//! Parses a JSON audit log into the `AuditRecord`s from which `review` learns and replays.
//!
//! The log is read one line at a time, so it can be of any size. A line that is incomplete or not an
//! audit line is counted and skipped.

use std::borrow::Cow;
use std::io::{self, BufRead, Read};
use std::net::{IpAddr, SocketAddr};

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::event::{Event, FORMAT_VERSION};
use crate::model::{Decision, Learning, Reason};
use crate::policy::is_profile_name;
use crate::review::AuditRecord;

/// Every line about traffic is far shorter than this.
const MAX_LINE_LEN: u64 = 1 << 20;
const MAX_SANDBOX_LEN: usize = 256;

#[derive(Default)]
pub struct LineCounts {
    pub read: u64,
    /// The number of lines that were incomplete or not audit lines.
    pub skipped: u64,
}

enum ParsedLine<'a> {
    Attempt(AuditRecord<'a>),
    /// The line is valid, but is not about an attempt that a policy could decide differently.
    Irrelevant,
    /// sandgate could not have written the line.
    Invalid,
}

/// The fields of a line that the reader needs, before they are validated.
#[derive(Deserialize)]
struct RawLine<'a> {
    v: u8,
    #[serde(borrow)]
    event: Cow<'a, str>,
    client: Option<&'a str>,
    sandbox: Option<Cow<'a, str>>,
    profile: Option<&'a str>,
    host: Option<&'a str>,
    port: Option<u16>,
    address: Option<IpAddr>,
    reason: Option<&'a str>,
    #[serde(borrow)]
    method: Option<Cow<'a, str>>,
    #[serde(borrow)]
    path: Option<Cow<'a, str>>,
    transport: Option<IgnoredAny>,
    follows: Option<IgnoredAny>,
}

/// Calls `on_record` for each attempt that a different policy could decide differently.
pub fn read_log(
    mut log: impl BufRead,
    counts: &mut LineCounts,
    mut on_record: impl FnMut(&AuditRecord<'_>),
) -> io::Result<()> {
    let mut bytes = Vec::new();
    while log.by_ref().take(MAX_LINE_LEN).read_until(b'\n', &mut bytes)? > 0 {
        if bytes.len() as u64 == MAX_LINE_LEN && !bytes.ends_with(b"\n") {
            log.skip_until(b'\n')?;
        }
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
        if !text.is_empty() {
            let line = serde_json::from_slice::<RawLine<'_>>(text);
            match line.as_ref().map_or(ParsedLine::Invalid, RawLine::parse) {
                ParsedLine::Attempt(record) => {
                    counts.read += 1;
                    on_record(&record);
                }
                ParsedLine::Irrelevant => counts.read += 1,
                ParsedLine::Invalid => counts.skipped += 1,
            }
        }
        bytes.clear();
    }
    Ok(())
}

impl RawLine<'_> {
    fn parse(&self) -> ParsedLine<'_> {
        if self.v != FORMAT_VERSION {
            return ParsedLine::Invalid;
        }
        let (Ok(decision), Some(host)) = (self.event.parse(), self.host) else {
            return ParsedLine::Irrelevant;
        };
        let Some(record) = self.to_record(decision, host) else { return ParsedLine::Invalid };
        // A policy cannot allow UDP, and a line with `follows` repeats an earlier attempt.
        if self.transport.is_some() || self.follows.is_some() || !depends_on_policy(record.reason) {
            return ParsedLine::Irrelevant;
        }
        ParsedLine::Attempt(record)
    }

    /// Returns `None` if a field is invalid.
    fn to_record(&self, decision: Decision, host: &str) -> Option<AuditRecord<'_>> {
        let sandbox = self.sandbox.as_deref().unwrap_or("-");
        if sandbox.len() > MAX_SANDBOX_LEN || self.port == Some(0) {
            return None;
        }
        let client = self.client.and_then(|client| client.parse::<SocketAddr>().ok());
        Some(AuditRecord {
            decision,
            reason: self.reason.and_then(|reason| reason.parse().ok()),
            sandbox,
            // A sandbox that was identified by its address has that address as its name.
            identified_by_address: client
                .map(|client| client.ip())
                .filter(|&ip| sandbox.parse() == Ok(ip)),
            profile: self.profile.filter(|name| is_profile_name(name))?,
            host: host.parse().ok()?,
            port: self.port,
            address: self.address,
            request: self.method.as_deref().zip(self.path.as_deref()),
        })
    }
}

impl<'a> Event<'a> {
    /// Converts an event directly into a record, and leaves out the same events as `read_log`.
    pub fn audit_record(&self) -> Option<AuditRecord<'a>> {
        let (decision, reason, subject) = match *self {
            Self::Allow { subject, .. } => (Decision::Allow, None, subject),
            Self::Observe { subject, reason } => (Decision::Observe, Some(reason), subject),
            Self::Deny { subject, reason, .. } => (Decision::Deny, Some(reason), subject),
            Self::DnsSearch { .. }
            | Self::Error { .. }
            | Self::Close { .. }
            | Self::DenySummary(_)
            | Self::Policy(_)
            | Self::Selftest(_)
            | Self::Sandbox(_)
            | Self::Firewall { .. }
            | Self::Dropped { .. } => return None,
        };
        if subject.transport.is_some() || subject.follows.is_some() || !depends_on_policy(reason) {
            return None;
        }
        Some(AuditRecord {
            decision,
            reason,
            sandbox: subject.sandbox,
            identified_by_address: None,
            profile: subject.profile,
            host: subject.host?.clone(),
            port: subject.port,
            address: subject.address,
            request: subject.method.zip(subject.path),
        })
    }
}

/// Returns whether different rules could change a decision that had this reason.
fn depends_on_policy(reason: Option<Reason>) -> bool {
    reason.is_none_or(|reason| reason.info().learning != Learning::Ignore)
}
