//! An attempt as the audit log remembers it.

use std::net::IpAddr;
use std::time::SystemTime;

use crate::model::{Address, Content, Decision, Host, Reason, RequestLine, Target};
use crate::policy::{Facts, Profile, Verdict};

/// Only the sandbox's name can hold arbitrary text.
pub struct AuditRecord<'a> {
    pub decision: Decision,
    pub reason: Option<Reason>,
    pub sandbox: &'a str,
    /// Its address, if that is what picked its profile.
    pub known_by: Option<IpAddr>,
    pub profile: &'a str,
    pub host: Host,
    /// A DNS question has none.
    pub port: Option<u16>,
    pub address: Option<IpAddr>,
    /// The method and the path.
    pub request: Option<(&'a str, &'a str)>,
}

impl AuditRecord<'_> {
    pub(super) fn verdict<'p>(
        &self,
        profile: &'p Profile,
        content: Option<&Content>,
        now: SystemTime,
    ) -> Verdict<'p> {
        let port = self.port.unwrap_or_else(|| profile.best_port(&self.host, now));
        let target = Target { host: self.host.clone(), port };
        let request = self.request.filter(|_| profile.has_inspection);
        let request = request.and_then(|(method, path)| RequestLine::parse(method, path));
        let address = self.address.map(Address::new);
        profile.decide(Facts { target: &target, address, content, request: request.as_ref() }, now)
    }
}

/// `HOST[:PORT]`, as a rule spells it.
pub(super) fn destination(host: &Host, port: Option<u16>) -> String {
    port.map_or_else(|| host.to_string(), |port| Target { host: host.clone(), port }.to_string())
}
