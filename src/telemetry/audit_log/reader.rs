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
/// Reports escape a sandbox's name, which can make it several times longer.
const MAX_ESCAPED_SANDBOX_LEN: usize = 512;

#[derive(Default)]
pub struct LineCounts {
    pub read: u64,
    /// The number of lines that were incomplete or not audit lines.
    pub skipped: u64,
    /// The denials in `deny_summary` lines that did not become records.
    pub summarized: u64,
    /// The lines that `dropped` lines report as lost.
    pub dropped: u64,
}

enum ParsedLine<'a> {
    Attempt(AuditRecord<'a>),
    /// The denials that a summary describes well enough, and the number of its others.
    Summary(Vec<AuditRecord<'a>>, u64),
    Dropped(u64),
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
    count: Option<u64>,
    #[serde(borrow, default)]
    hosts: Vec<RawHostCount<'a>>,
    lines: Option<u64>,
}

#[derive(Deserialize)]
struct RawHostCount<'a> {
    host: &'a str,
    port: Option<u16>,
    transport: Option<IgnoredAny>,
    reason: Option<&'a str>,
    count: u64,
}

impl LineCounts {
    pub fn add(&mut self, other: &Self) {
        self.read += other.read;
        self.skipped += other.skipped;
        self.summarized = self.summarized.saturating_add(other.summarized);
        self.dropped = self.dropped.saturating_add(other.dropped);
    }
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
                ParsedLine::Summary(records, summarized) => {
                    counts.add(&LineCounts { read: 1, summarized, ..LineCounts::default() });
                    records.iter().for_each(&mut on_record);
                }
                ParsedLine::Dropped(dropped) => {
                    counts.add(&LineCounts { read: 1, dropped, ..LineCounts::default() });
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
        match &*self.event {
            "deny_summary" => return self.parse_summary().unwrap_or(ParsedLine::Invalid),
            "dropped" => return self.lines.map_or(ParsedLine::Invalid, ParsedLine::Dropped),
            _ => {}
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

    /// A summary has no method, path or content, so only denials of the host itself become records.
    fn parse_summary(&self) -> Option<ParsedLine<'_>> {
        let mut others = self.count?;
        let mut records = Vec::new();
        for host in self.hosts.iter().filter(|host| host.transport.is_none()) {
            let reason = host.reason.and_then(|reason| reason.parse::<Reason>().ok());
            let learning = reason.map(|reason| reason.info().learning);
            if !matches!(learning, Some(Learning::ProposeRule | Learning::ListForReview)) {
                continue;
            }
            if host.port == Some(0) || host.count == 0 {
                return None;
            }
            others = others.checked_sub(host.count)?;
            let record = self.to_record(Decision::Deny, host.host)?;
            records.push(AuditRecord {
                count: host.count,
                reason,
                port: host.port,
                // No summary has a `client` to compare the name with.
                identified_by_address: record.sandbox.parse().ok(),
                ..record
            });
        }
        Some(ParsedLine::Summary(records, others))
    }

    /// Returns `None` if a field is invalid.
    fn to_record(&self, decision: Decision, host: &str) -> Option<AuditRecord<'_>> {
        let sandbox = self.sandbox.as_deref().unwrap_or("-");
        let is_too_long = sandbox.len() > MAX_SANDBOX_LEN
            || sandbox.escape_default().count() > MAX_ESCAPED_SANDBOX_LEN;
        if is_too_long || self.port == Some(0) {
            return None;
        }
        let client = self.client.and_then(|client| client.parse::<SocketAddr>().ok());
        Some(AuditRecord {
            count: 1,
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
            count: 1,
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
