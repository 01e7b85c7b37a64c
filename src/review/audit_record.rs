//! One connection, request or DNS query from the audit log.
//!
//! `telemetry` parses log lines into these records, and `learn` and `replay` consume them.

use std::net::IpAddr;
use std::time::SystemTime;

use crate::model::{Address, Content, Decision, Host, Reason, RequestLine, Target};
use crate::policy::{Facts, Profile, Verdict};

pub struct AuditRecord<'a> {
    /// The number of identical attempts. It is 1 unless the record comes from a summary.
    pub count: u64,
    pub decision: Decision,
    pub reason: Option<Reason>,
    /// The sandbox's name. It can hold arbitrary text, so it must be escaped when it is printed.
    pub sandbox: &'a str,
    /// The client's address, if that address is what selected the profile.
    pub identified_by_address: Option<IpAddr>,
    pub profile: &'a str,
    pub host: Host,
    /// The destination port, or `None` for a DNS query.
    pub port: Option<u16>,
    /// The address that the host resolved to.
    pub address: Option<IpAddr>,
    /// The method and the path of an HTTP request.
    pub request: Option<(&'a str, &'a str)>,
}

impl AuditRecord<'_> {
    /// Returns what `profile` would decide about the same attempt.
    pub(super) fn verdict<'p>(
        &self,
        profile: &'p Profile,
        content: Option<&Content>,
        now: SystemTime,
    ) -> Verdict<'p> {
        let port = self.port.unwrap_or_else(|| profile.best_port(&self.host, now));
        let target = Target { host: self.host.clone(), port };
        let request = match self.request {
            Some((method, path)) if profile.has_inspection => RequestLine::parse(method, path),
            _ => None,
        };
        let address = self.address.map(Address::new);
        profile.decide(Facts { target: &target, address, content, request: request.as_ref() }, now)
    }
}

/// Returns `HOST` or `HOST:PORT`, as it would be written in a rule.
pub(super) fn format_destination(host: &Host, port: Option<u16>) -> String {
    match port {
        Some(port) => Target { host: host.clone(), port }.to_string(),
        None => host.to_string(),
    }
}
