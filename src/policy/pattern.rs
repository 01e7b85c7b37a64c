//! Parses and matches the host part of a rule: a name, a wildcard, an address or a range.
//!
//! `rule_set` indexes these patterns, and `label_globs` matches the labels that contain a `*`.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

use super::label_globs::LabelGlobs;
use crate::model::{Host, HostError, Name, Target, TargetError, address, parse_port, split_port};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// The pattern `*`, which matches every name and address. Only a deny rule may use it.
    Any,
    NamePattern(NamePattern),
    /// A CIDR range. A single address is a range of one.
    Range(IpNet),
}

/// A set of names: those that match `labels`, their subdomains, or both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamePattern {
    pub scope: NameScope,
    /// A name in canonical form, in which `*` matches any characters except a dot.
    pub labels: Box<str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NameScope {
    /// The pattern `example.com` matches only that name.
    Exact,
    /// The pattern `*.example.com` matches its subdomains at any depth, but not the name itself.
    Subdomains,
    /// The pattern `.example.com` matches the name and its subdomains.
    ExactAndSubdomains,
}

/// Why a text is not a valid pattern, range or destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PatternError {
    /// `document::rule` adds the fix, which differs between a file and a flag.
    #[error("the host of a rule cannot have a path")]
    HasPath,
    /// `document::rule` adds the fix for this one too.
    #[error("a rule can name only one host")]
    SeveralHosts,
    #[error("a rule cannot contain a user name or password: remove everything up to the `@`")]
    HasUserinfo,
    #[error("only `https://` and `http://` URLs are supported: write HOST:PORT instead")]
    UnsupportedScheme,
    #[error("`**` is not supported in a host: `*.example.com` already matches any depth")]
    DoubleAsterisk,
    #[error("an IP address cannot contain a wildcard: write a range, such as 10.1.0.0/24")]
    WildcardInAddress,
    #[error("expected an IP address or a range, such as 10.1.0.0/24")]
    InvalidRange,
    #[error(
        "the address is not the start of its range: write {} for the whole range, or {} for the one address",
        .0.trunc(), .0.addr()
    )]
    HostBitsSet(IpNet),
    #[error("this must be one host, not a pattern: write a name that the pattern matches")]
    NotOneHost,
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(transparent)]
    Target(#[from] TargetError),
}

impl Pattern {
    /// Parses a rule's `HOST[:PORT]` or a pasted URL, and returns the port if it has or implies
    /// one.
    pub fn parse(text: &str) -> Result<(Self, Option<u16>), PatternError> {
        let (authority, implied_port) = strip_scheme(text.trim())?;
        // A slash begins a path, unless it is the prefix length of a range such as `10.1.0.0/24`.
        if let Some((_, path)) = authority.split_once('/')
            && (implied_port.is_some() || !path.starts_with(|c: char| c.is_ascii_digit()))
        {
            return Err(PatternError::HasPath);
        }
        if authority.contains('@') {
            return Err(PatternError::HasUserinfo);
        }
        if authority.contains([' ', ',']) {
            return Err(PatternError::SeveralHosts);
        }
        let (host, port) = split_port(authority);
        let port = port.map(parse_port).transpose()?;
        let pattern = match host {
            "*" => Self::Any,
            range if range.contains('/') => Self::Range(parse_range(range)?),
            host => Self::parse_host(host)?,
        };
        Ok((pattern, port.or(implied_port)))
    }

    fn parse_host(text: &str) -> Result<Self, PatternError> {
        let (scope, rest) = match (text.strip_prefix("*."), text.strip_prefix('.')) {
            (Some(rest), _) => (NameScope::Subdomains, rest),
            (_, Some(rest)) => (NameScope::ExactAndSubdomains, rest),
            _ => (NameScope::Exact, text),
        };
        if rest.contains("**") {
            return Err(PatternError::DoubleAsterisk);
        }
        let has_wildcard = scope != NameScope::Exact || rest.contains('*');
        let labels = if rest.contains('*') {
            canonical_glob(rest)
        } else {
            match rest.parse() {
                Ok(Host::Name(name)) => Ok(name.as_str().into()),
                Ok(Host::Ip(ip)) if !has_wildcard => return Ok(Self::Range(ip.into())),
                Ok(Host::Ip(_)) => Err(HostError::Numeric),
                Err(error) => Err(error),
            }
        };
        match labels {
            Ok(labels) => Ok(Self::NamePattern(NamePattern { scope, labels })),
            Err(HostError::Numeric) if has_wildcard => Err(PatternError::WildcardInAddress),
            Err(error) => Err(error.into()),
        }
    }

    /// Writes the pattern with a list of ports, as in `git.example.com:22,443`.
    pub(super) fn fmt_with_ports(&self, f: &mut fmt::Formatter<'_>, ports: &[u16]) -> fmt::Result {
        match (self, ports) {
            (Self::Range(IpNet::V6(_)), [_, ..]) => write!(f, "[{self}]")?,
            _ => write!(f, "{self}")?,
        }
        for (index, port) in ports.iter().enumerate() {
            f.write_str(if index == 0 { ":" } else { "," })?;
            write!(f, "{port}")?;
        }
        Ok(())
    }

    /// Returns one host that the pattern matches, for a probe to use.
    pub fn example(&self) -> Option<Host> {
        match self {
            Self::Any => None,
            Self::Range(range) => Some(range.addr().into()),
            Self::NamePattern(NamePattern { scope, labels }) => {
                let below = if *scope == NameScope::Subdomains { "x." } else { "" };
                format!("{below}{}", labels.replace('*', "x")).parse().ok()
            }
        }
    }
}

impl NamePattern {
    /// Returns the labels to the right of the last glob. Every matching name ends with them.
    pub fn fixed_suffix(&self) -> &str {
        match self.labels.rsplit_once('*') {
            Some((_, rest)) => rest.split_once('.').map_or("", |(_, suffix)| suffix),
            None => &self.labels,
        }
    }

    pub fn is_wildcard(&self) -> bool {
        self.scope != NameScope::Exact || self.labels.contains('*')
    }

    /// Matches one name, and compiles the pattern's globs to do so. This suits `review`, which
    /// compares patterns. Traffic goes through `RuleSet`, which compiles each glob once.
    pub fn matches(&self, name: &Name) -> bool {
        let glob_matches =
            |glob: &str, label: &str| !LabelGlobs::new(&[glob]).matching(label).is_empty();
        // The first pass rejects most names by their literal labels, without compiling anything.
        self.matches_using(name, |_, _| true) && self.matches_using(name, glob_matches)
    }

    /// Matches a name, and calls `glob_matches(glob, label)` for each label that has a `*`.
    pub(super) fn matches_using(
        &self,
        name: &Name,
        glob_matches: impl Fn(&str, &str) -> bool,
    ) -> bool {
        if *self.labels == *name.as_str() {
            return self.scope != NameScope::Subdomains;
        }
        let mut name_labels = name.as_str().rsplit('.');
        for expected in self.labels.rsplit('.') {
            let Some(label) = name_labels.next() else { return false };
            let is_match =
                label == expected || (expected.contains('*') && glob_matches(expected, label));
            if !is_match {
                return false;
            }
        }
        let is_subdomain = name_labels.next().is_some();
        match self.scope {
            NameScope::Exact => !is_subdomain,
            NameScope::Subdomains => is_subdomain,
            NameScope::ExactAndSubdomains => true,
        }
    }
}

/// Parses `HOST[:PORT]` or a pasted URL as one destination. The default port is 443.
pub fn parse_destination(text: &str) -> Result<Target, PatternError> {
    let (rest, implied_port) = strip_scheme(text.trim())?;
    if rest.contains('*') || rest.starts_with('.') {
        return Err(PatternError::NotOneHost);
    }
    Ok(Target::parse(rest, implied_port.or(Some(443)))?)
}

/// Parses an address or a CIDR range.
pub fn parse_range(text: &str) -> Result<IpNet, PatternError> {
    let text = text.trim().replace(['[', ']'], "");
    let (ip, length) = text.split_once('/').map_or((&*text, None), |(ip, n)| (ip, Some(n)));
    let ip: IpAddr = ip.parse().map_err(|_| PatternError::InvalidRange)?;
    let Some(length) = length else { return Ok(ip.to_canonical().into()) };
    let length: u8 = length.parse().map_err(|_| PatternError::InvalidRange)?;
    // An IPv4-mapped range such as `::ffff:10.0.0.0/104` is stored as its IPv4 range.
    let range = match (ip.to_canonical(), length.checked_sub(96)) {
        (mapped @ IpAddr::V4(_), Some(length)) if ip.is_ipv6() => IpNet::new(mapped, length),
        _ => IpNet::new(ip, length),
    };
    match range.map_err(|_| PatternError::InvalidRange)? {
        range if range == range.trunc() => Ok(range),
        range => Err(PatternError::HostBitsSet(range)),
    }
}

/// Removes `https://` or `http://` and a trailing slash, and returns the port that the scheme
/// implies.
fn strip_scheme(text: &str) -> Result<(&str, Option<u16>), PatternError> {
    let Some((scheme, rest)) = text.split_once("://") else { return Ok((text, None)) };
    let port = match scheme.to_ascii_lowercase().as_str() {
        "https" => 443,
        "http" => 80,
        _ => return Err(PatternError::UnsupportedScheme),
    };
    Ok((rest.strip_suffix('/').unwrap_or(rest), Some(port)))
}

/// Validates a pattern that contains `*` and returns its canonical form. The host parser does the
/// work, on a sample name that has a letter in place of each `*`.
fn canonical_glob(glob: &str) -> Result<Box<str>, HostError> {
    let glob = glob.strip_suffix('.').unwrap_or(glob);
    let Host::Name(sample) = glob.replace('*', "z").parse()? else {
        return Err(HostError::Numeric);
    };
    if sample.as_str().split('.').count() != glob.split('.').count() {
        return Err(HostError::Unicode);
    }
    let labels = glob.split('.').zip(sample.as_str().split('.')).map(|(written, canonical)| {
        match (written.contains('*'), written.is_ascii()) {
            (false, _) => Ok(canonical.to_owned()),
            (true, true) => Ok(written.to_ascii_lowercase()),
            // Punycode reorders the characters of a label, so a `*` in it would lose its position.
            (true, false) => Err(HostError::Unicode),
        }
    });
    // These checks come after conversion, because IDNA turns some characters into dots or digits,
    // and drops others.
    let canonical = labels.collect::<Result<Vec<_>, _>>()?.join(".");
    if canonical.replace('*', "z") != sample.as_str() {
        Err(HostError::Unicode)
    } else if canonical.bytes().all(|byte| byte.is_ascii_digit() || b".*".contains(&byte)) {
        Err(HostError::Numeric)
    } else {
        Ok(canonical.into())
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("*"),
            Self::NamePattern(NamePattern { scope: NameScope::Exact, labels }) => {
                f.write_str(labels)
            }
            Self::NamePattern(NamePattern { scope: NameScope::Subdomains, labels }) => {
                write!(f, "*.{labels}")
            }
            Self::NamePattern(NamePattern { scope: NameScope::ExactAndSubdomains, labels }) => {
                write!(f, ".{labels}")
            }
            Self::Range(range) if address::is_single(range) => range.addr().fmt(f),
            Self::Range(range) => range.fmt(f),
        }
    }
}
