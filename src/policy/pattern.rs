//! The host grammar of a rule.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use wildmatch::WildMatch;

use crate::model::{Host, HostError, Name, Target, address, parse_port, split_port};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// `*`: every name and address. Only a deny rule may say so.
    Any,
    Names(Names),
    Range(IpNet),
}

/// A set of names: those that `labels` spells, or those below them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Names {
    pub reach: NameScope,
    /// Canonical labels, in which a `*` stands for any characters but a dot.
    pub labels: Box<str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NameScope {
    /// `example.com`
    Itself,
    /// `*.example.com`
    Below,
    /// `.example.com`
    ItselfAndBelow,
}

impl Pattern {
    /// Parses a rule's `HOST[:PORT]`, or a URL as people paste it.
    pub fn parse(text: &str) -> Result<(Self, Option<u16>), String> {
        let (authority, implied_port) = strip_scheme(text.trim())?;
        if let Some((_, path)) = authority.split_once('/')
            && (implied_port.is_some() || !path.starts_with(|c: char| c.is_ascii_digit()))
        {
            return Err("a rule names a host, not a path: remove the path (limiting a host to \
                        some paths takes `paths`)"
                .into());
        }
        if authority.contains('@') {
            return Err("a rule holds no user name or password: remove all up to the `@`".into());
        }
        if authority.contains([' ', ',']) {
            return Err("a rule names one host: give each its own `- ` line".into());
        }
        let (host, port) = split_port(authority);
        let port = port.map(parse_port).transpose().map_err(|error| error.to_string())?;
        let pattern = match host {
            "*" => Self::Any,
            range if range.contains('/') => Self::Range(parse_range(range)?),
            host => Self::parse_host(host)?,
        };
        Ok((pattern, port.or(implied_port)))
    }

    fn parse_host(text: &str) -> Result<Self, String> {
        let (reach, rest) = match (text.strip_prefix("*."), text.strip_prefix('.')) {
            (Some(rest), _) => (NameScope::Below, rest),
            (_, Some(rest)) => (NameScope::ItselfAndBelow, rest),
            _ => (NameScope::Itself, text),
        };
        if rest.contains("**") {
            return Err("`**` is not a wildcard: `*.example.com` already matches any depth".into());
        }
        let is_wild = reach != NameScope::Itself || rest.contains('*');
        let labels = if rest.contains('*') {
            canonical_glob(rest)
        } else {
            match rest.parse() {
                Ok(Host::Name(name)) => Ok(name.as_str().into()),
                Ok(Host::Ip(ip)) if !is_wild => return Ok(Self::Range(ip.into())),
                Ok(Host::Ip(_)) => Err(HostError::Numeric),
                Err(error) => Err(error),
            }
        };
        match labels {
            Ok(labels) => Ok(Self::Names(Names { reach, labels })),
            Err(HostError::Numeric) if is_wild => {
                Err("addresses take no wildcard: write a range, such as 10.1.0.0/24".into())
            }
            Err(error) => Err(error.to_string()),
        }
    }

    /// One host that the pattern matches.
    pub fn example(&self) -> Option<Host> {
        match self {
            Self::Any => None,
            Self::Range(range) => Some(range.addr().into()),
            Self::Names(Names { reach, labels }) => {
                let below = if *reach == NameScope::Below { "x." } else { "" };
                format!("{below}{}", labels.replace('*', "x")).parse().ok()
            }
        }
    }
}

impl Names {
    /// The labels to the right of the last `*`, with which every match ends.
    pub fn fixed_suffix(&self) -> &str {
        match self.labels.rsplit_once('*') {
            Some((_, rest)) => rest.split_once('.').map_or("", |(_, suffix)| suffix),
            None => &self.labels,
        }
    }

    pub fn is_wildcard(&self) -> bool {
        self.reach != NameScope::Itself || self.labels.contains('*')
    }

    pub fn matches(&self, name: &Name) -> bool {
        if *self.labels == *name.as_str() {
            return self.reach != NameScope::Below;
        }
        let mut rest = name.as_str().rsplit('.');
        let spelled = self.labels.rsplit('.').all(|wanted| {
            rest.next().is_some_and(|label| {
                label == wanted || (wanted.contains('*') && WildMatch::new(wanted).matches(label))
            })
        });
        spelled
            && match self.reach {
                NameScope::Itself => rest.next().is_none(),
                NameScope::Below => rest.next().is_some(),
                NameScope::ItselfAndBelow => true,
            }
    }
}

/// Parses `HOST[:PORT]` or a pasted URL as one destination, on port 443 unless it says otherwise.
pub fn parse_destination(text: &str) -> Result<Target, String> {
    let (rest, implied_port) = strip_scheme(text.trim())?;
    if rest.contains('*') || rest.starts_with('.') {
        return Err("this must be one host, not a pattern: write a name that it matches".into());
    }
    Target::parse(rest, implied_port.or(Some(443))).map_err(|error| error.to_string())
}

/// Parses an address or a CIDR range.
pub fn parse_range(text: &str) -> Result<IpNet, String> {
    let invalid = || "expected an address or a range, such as 10.1.0.0/24".to_owned();
    let text = text.trim().replace(['[', ']'], "");
    let (ip, length) = text.split_once('/').map_or((&*text, None), |(ip, n)| (ip, Some(n)));
    let ip: IpAddr = ip.parse().map_err(|_| invalid())?;
    let Some(length) = length else { return Ok(ip.to_canonical().into()) };
    let length: u8 = length.parse().map_err(|_| invalid())?;
    let range = match (ip.to_canonical(), length.checked_sub(96)) {
        (mapped @ IpAddr::V4(_), Some(length)) if ip.is_ipv6() => IpNet::new(mapped, length),
        _ => IpNet::new(ip, length),
    };
    match range.map_err(|_| invalid())? {
        range if range == range.trunc() => Ok(range),
        range => Err(format!(
            "write {} for the whole range, or {} for the one address",
            range.trunc(),
            range.addr()
        )),
    }
}

/// Takes `https://` or `http://` and a final slash off, and gives the port that they imply.
fn strip_scheme(text: &str) -> Result<(&str, Option<u16>), String> {
    let Some((scheme, rest)) = text.split_once("://") else { return Ok((text, None)) };
    let port = match scheme.to_ascii_lowercase().as_str() {
        "https" => 443,
        "http" => 80,
        _ => return Err("only `https://` and `http://` are understood: write HOST:PORT".into()),
    };
    Ok((rest.strip_suffix('/').unwrap_or(rest), Some(port)))
}

/// Has the host parser check a glob, with a letter in place of each `*`.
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
            // Punycode reorders a label, so a `*` in it has no place.
            (true, false) => Err(HostError::Unicode),
        }
    });
    // Judged only now, since IDNA turns other characters into dots and digits, or into nothing.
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
            Self::Names(Names { reach: NameScope::Itself, labels }) => f.write_str(labels),
            Self::Names(Names { reach: NameScope::Below, labels }) => write!(f, "*.{labels}"),
            Self::Names(Names { reach: NameScope::ItselfAndBelow, labels }) => {
                write!(f, ".{labels}")
            }
            Self::Range(range) if address::is_single(range) => range.addr().fmt(f),
            Self::Range(range) => range.fmt(f),
        }
    }
}
