//! Parses a host name or IP address into its canonical form.
//!
//! Rules, targets, TLS server names and DNS queries all use this parser, so two spellings of one
//! host always compare equal.

use std::borrow::Cow;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::sync::Arc;

// These limits come from RFC 1035 §2.3.4.
const MAX_NAME_LEN: usize = 253;
const MAX_LABEL_LEN: usize = 63;

/// A DNS name in lower-case ASCII, with no final dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Host {
    Name(Name),
    /// An IP address. An IPv4-mapped IPv6 address is always stored as its IPv4 address.
    Ip(IpAddr),
}

/// Why a text is not a valid host. No message quotes the text, so each is safe to put in a response
/// or a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostError {
    #[error("the host is empty")]
    Empty,
    #[error("the host has an empty label: remove the extra dot")]
    EmptyLabel,
    #[error("the host is too long: the limit is 253 characters in all, and 63 between two dots")]
    TooLong,
    #[error("a host name may contain only letters, digits, hyphens, underscores and dots")]
    Character,
    #[error("the host is not a valid international name")]
    Unicode,
    #[error("a host that ends in a number must be a plain IPv4 address, such as 192.0.2.7")]
    Numeric,
    #[error(
        "the IPv6 address is not valid: write it in brackets with no zone, as in [2001:db8::7]"
    )]
    Ipv6,
}

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Makes a name without validating it. `review` uses a character that no real host contains to
    /// represent everything that a wildcard matches.
    pub fn symbolic(text: &str) -> Self {
        Self(text.into())
    }

    /// Returns the name and each of its parent domains: `a.b.c`, `b.c`, `c`.
    pub fn suffixes(&self) -> impl Iterator<Item = &str> {
        std::iter::successors(Some(self.as_str()), |name| {
            name.get(name.bytes().position(|byte| byte == b'.')? + 1..)
        })
    }

    /// Returns whether this is `localhost` or a name below it, which mean loopback (RFC 6761 §6.3).
    pub fn is_localhost(&self) -> bool {
        self.as_str() == "localhost" || self.as_str().ends_with(".localhost")
    }
}

impl Host {
    pub fn is_localhost(&self) -> bool {
        matches!(self, Self::Name(name) if name.is_localhost())
    }
}

impl FromStr for Host {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        if text.starts_with('[') || text.contains(':') {
            return parse_ipv6(text).map(|ip| Self::from(IpAddr::V6(ip)));
        }
        let ascii = to_lower_ascii(text)?;
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        check_labels(name)?;
        // Resolvers treat `127.1` and `0x7f.0.0.1` as addresses, and disagree about which. So a
        // host that ends in a number is accepted only as a plain dotted IPv4 address.
        if labels(name).next_back().is_some_and(is_number) {
            let ip: Ipv4Addr = name.parse().map_err(|_| HostError::Numeric)?;
            return Ok(Self::Ip(ip.into()));
        }
        Ok(Self::Name(Name(name.into())))
    }
}

impl From<IpAddr> for Host {
    fn from(ip: IpAddr) -> Self {
        Self::Ip(ip.to_canonical())
    }
}

fn parse_ipv6(text: &str) -> Result<Ipv6Addr, HostError> {
    let bracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    bracketed.unwrap_or(text).parse().map_err(|_| HostError::Ipv6)
}

fn to_lower_ascii(text: &str) -> Result<Cow<'_, str>, HostError> {
    if !text.is_ascii() {
        idna::domain_to_ascii_cow(text.as_bytes(), idna::AsciiDenyList::EMPTY)
            .map_err(|_| HostError::Unicode)
    } else if text.bytes().any(|byte| byte.is_ascii_uppercase()) {
        Ok(text.to_ascii_lowercase().into())
    } else {
        Ok(text.into())
    }
}

fn check_labels(name: &str) -> Result<(), HostError> {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.');
    if name.is_empty() {
        Err(HostError::Empty)
    } else if !name.bytes().all(is_legal) {
        Err(HostError::Character)
    } else if labels(name).any(<[u8]>::is_empty) {
        Err(HostError::EmptyLabel)
    } else if name.len() > MAX_NAME_LEN || labels(name).any(|label| label.len() > MAX_LABEL_LEN) {
        Err(HostError::TooLong)
    } else {
        Ok(())
    }
}

fn labels(name: &str) -> impl DoubleEndedIterator<Item = &[u8]> {
    name.as_bytes().split(|&byte| byte == b'.')
}

fn is_number(label: &[u8]) -> bool {
    match label.strip_prefix(b"0x") {
        Some(hex) => hex.iter().all(u8::is_ascii_hexdigit),
        None => label.iter().all(u8::is_ascii_digit),
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Ip(ip) => ip.fmt(f),
        }
    }
}

impl serde::Serialize for Host {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Name(name) => serializer.serialize_str(name.as_str()),
            Self::Ip(ip) => serializer.collect_str(ip),
        }
    }
}

super::serialize_as_text!(Name);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_host_has_the_same_canonical_form() {
        for (text, canonical) in [
            ("BAD.Example.com.", "bad.example.com"),
            ("Bücher.example", "xn--bcher-kva.example"),
            ("bücher。example。", "xn--bcher-kva.example"),
            ("_dmarc.a_b.test", "_dmarc.a_b.test"),
            ("192.0.2.7.", "192.0.2.7"),
            ("[::ffff:192.0.2.7]", "192.0.2.7"),
            ("[2001:DB8:0::7]", "2001:db8::7"),
            ("1.2.3.4x", "1.2.3.4x"),
        ] {
            assert_eq!(text.parse::<Host>().unwrap().to_string(), canonical, "{text}");
        }
    }

    #[test]
    fn ambiguous_hosts_are_refused() {
        use HostError::*;
        let long_label = format!("{}.test", "a".repeat(64));
        let long_name = format!("{}test", "a.".repeat(125));
        for (text, error) in [
            ("2130706433", Numeric),
            ("0x7f.0.0.1", Numeric),
            ("0X7F000001", Numeric),
            ("127.1", Numeric),
            ("0177.0.0.1", Numeric),
            ("example.123", Numeric),
            ("[fe80::1%eth0]", Ipv6),
            ("[192.0.2.7]", Ipv6),
            ("a..test", EmptyLabel),
            ("a.test..", EmptyLabel),
            (".", Empty),
            ("a b.test", Character),
            ("a%2eb.test", Character),
            ("good.test\0.evil.test", Character),
            ("good.test／evil.test", Character),
            (&long_label, TooLong),
            (&long_name, TooLong),
        ] {
            assert_eq!(text.parse::<Host>(), Err(error), "{text}");
        }
    }
}
