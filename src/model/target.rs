//! The destination that a client asks for: a host and a port.
//!
//! Every inbound protocol turns its request into a `Target` before the policy sees it.

use std::fmt;
use std::net::IpAddr;

use super::host::{Host, HostError};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TargetError {
    #[error(transparent)]
    Host(#[from] HostError),
    #[error("the port is missing: write HOST:PORT")]
    MissingPort,
    #[error("the port must be a number from 1 to 65535")]
    Port,
}

impl Target {
    /// Parses `HOST[:PORT]`. Without a default, the port is required.
    pub fn parse(authority: &str, default_port: Option<u16>) -> Result<Self, TargetError> {
        let (host, port) = split_port(authority);
        let host = host.parse()?;
        let port = port.map(parse_port).transpose()?.or(default_port);
        Ok(Self { host, port: port.ok_or(TargetError::MissingPort)? })
    }

    /// Returns whether `HOST[:PORT]` names this target, in any spelling.
    pub fn is_named_by(&self, authority: &str, default_port: u16) -> bool {
        match &self.host {
            Host::Name(name) if name.as_str() == authority => self.port == default_port,
            _ => Self::parse(authority, Some(default_port)).as_ref() == Ok(self),
        }
    }

    /// Formats the target for a `Host` header, leaving out the port if the scheme implies it.
    pub fn authority(&self, implied_port: u16) -> String {
        let mut text = self.to_string();
        if self.port == implied_port
            && let Some(colon) = text.rfind(':')
        {
            text.truncate(colon);
        }
        text
    }
}

/// Splits `HOST[:PORT]`. An IPv6 address has a port only if it is in brackets.
pub fn split_port(authority: &str) -> (&str, Option<&str>) {
    match authority.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, Some(port)),
        _ => (authority, None),
    }
}

pub fn parse_port(text: &str) -> Result<u16, TargetError> {
    // `u16::from_str` alone would accept a leading `+`.
    let is_all_digits = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|&port| is_all_digits && port != 0).ok_or(TargetError::Port)
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Ip(IpAddr::V6(ip)) => write!(f, "[{ip}]:{}", self.port),
            host => write!(f, "{host}:{}", self.port),
        }
    }
}

super::serialize_as_text!(Target);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_port_never_falls_back_to_the_default() {
        for text in ["a.test:0", "a.test:70000", "a.test:", "a.test:+80", "[::1]:x"] {
            assert_eq!(Target::parse(text, Some(443)), Err(TargetError::Port), "{text}");
        }
        assert_eq!(Target::parse("a.test", None), Err(TargetError::MissingPort));
        assert_eq!(Target::parse("2001:db8::7:443", None), Err(TargetError::MissingPort));
    }

    #[test]
    fn an_authority_leaves_out_the_implied_port() {
        let authority = |text| Target::parse(text, Some(80)).unwrap().authority(80);
        assert_eq!(authority("A.test.:80"), "a.test");
        assert_eq!(authority("a.test:81"), "a.test:81");
        assert_eq!(authority("[2001:db8::7]"), "[2001:db8::7]");
    }
}
