//! Reads audit logs back, one line at a time.

use std::borrow::Cow;
use std::io::{
    BufRead, Read, {self},
};
use std::net::{IpAddr, SocketAddr};

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::event::{Event, FORMAT_VERSION};
use crate::model::{Decision, Learning};
use crate::policy::is_profile_name;
use crate::review::AuditRecord;

/// No line about traffic comes near it.
const MAX_LINE_LEN: u64 = 1 << 20;
const MAX_SANDBOX_LEN: usize = 256;

#[derive(Default)]
pub struct LineCounts {
    pub read: u64,
    /// Torn, or no line of ours.
    pub skipped: u64,
}

#[derive(Deserialize)]
struct LogLine<'a> {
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

/// Hands on each attempt that had a destination.
pub fn read_log(
    mut log: impl BufRead,
    counts: &mut LineCounts,
    mut take: impl FnMut(&AuditRecord<'_>),
) -> io::Result<()> {
    let mut bytes = Vec::new();
    while log.by_ref().take(MAX_LINE_LEN).read_until(b'\n', &mut bytes)? > 0 {
        if bytes.len() as u64 == MAX_LINE_LEN && !bytes.ends_with(b"\n") {
            log.skip_until(b'\n')?;
        }
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
        let line = serde_json::from_slice::<LogLine<'_>>(text)
            .ok()
            .filter(|line| line.v == FORMAT_VERSION);
        match line.as_ref().and_then(LogLine::audit_record) {
            _ if text.is_empty() => {}
            Some(audit_record) => {
                counts.read += 1;
                audit_record.iter().for_each(&mut take);
            }
            None => counts.skipped += 1,
        }
        bytes.clear();
    }
    Ok(())
}

impl LogLine<'_> {
    /// `None` if the line is not one that we could have written.
    fn audit_record(&self) -> Option<Option<AuditRecord<'_>>> {
        let (Some(decision), Some(host)) = (self.event.parse().ok(), self.host) else {
            return Some(None);
        };
        let sandbox = self.sandbox.as_deref().unwrap_or("-");
        let client = self
            .client
            .and_then(|client| client.parse::<SocketAddr>().ok())
            .map(|client| client.ip());
        let audit_record = AuditRecord {
            decision,
            reason: self.reason.and_then(|reason| reason.parse().ok()),
            sandbox: Some(sandbox).filter(|name| name.len() <= MAX_SANDBOX_LEN)?,
            known_by: client.filter(|&ip| sandbox.parse() == Ok(ip)),
            profile: self.profile.filter(|name| is_profile_name(name))?,
            host: host.parse().ok()?,
            port: if self.port == Some(0) { return None } else { self.port },
            address: self.address,
            request: self.method.as_deref().zip(self.path.as_deref()),
        };
        Some(
            (self.transport.is_none() && self.follows.is_none())
                .then_some(audit_record)
                .filter(is_for_the_lists),
        )
    }
}

impl<'a> Event<'a> {
    /// What `read_log` would make of the event's line.
    pub fn audit_record(&self) -> Option<AuditRecord<'a>> {
        let (decision, reason, subject) = match *self {
            Self::Allow { subject, .. } => (Decision::Allow, None, subject),
            Self::Observe { subject, reason } => (Decision::Observe, Some(reason), subject),
            Self::Deny { subject, reason, .. } => (Decision::Deny, Some(reason), subject),
            _ => return None,
        };
        let (sandbox, profile, port, address) =
            (subject.sandbox, subject.profile, subject.port, subject.address);
        let host = subject
            .host
            .filter(|_| subject.transport.is_none() && subject.follows.is_none())?
            .clone();
        Some(AuditRecord {
            decision,
            reason,
            sandbox,
            known_by: None,
            profile,
            host,
            port,
            address,
            request: subject.method.zip(subject.path),
        })
        .filter(is_for_the_lists)
    }
}

/// Whether another policy could have made a difference.
fn is_for_the_lists(seen: &AuditRecord<'_>) -> bool {
    seen.reason.is_none_or(|reason| reason.info().learning != Learning::Ignore)
}
