//! Finds the sandboxes' links, and keeps the kernel from forwarding what arrives on them.
//!
//! This is a second layer below nftables: it still holds if the rules are flushed while the proxy
//! is down. IPv4 has a forwarding switch for each link. IPv6 has none that overrides the global
//! one, so each link gets a routing rule that prohibits forwarding.

use std::collections::HashSet;
use std::str::FromStr;
use std::{fmt, io};

use crate::netns::IoContext;
use crate::netns::routes::{Link, Routes};

/// The kernel allows a link's name 15 bytes, and the probe link needs a few after the prefix.
pub(super) const MAX_NAME_LEN: usize = 15;
const MAX_PREFIX_LEN: usize = 12;

/// The names of the sandboxes' links, such as `sb-*`.
#[derive(Clone)]
pub struct LinkPattern {
    prefix: String,
}

pub struct ForwardingGuard {
    pattern: LinkPattern,
    /// The index and name of each link that had forwarding off after the previous pass.
    turned_off: HashSet<(u32, Vec<u8>)>,
}

#[derive(Debug, thiserror::Error)]
pub enum LinkPatternError {
    #[error("the pattern would match the loopback: use a distinct prefix, such as 'sb-*'")]
    MatchesLoopback,
    #[error(
        "write the start of the interfaces' names (up to {MAX_PREFIX_LEN} letters, digits, `-`, `_` or \
         `.`) and then one `*`, such as 'sb-*'"
    )]
    Malformed,
}

impl FromStr for LinkPattern {
    type Err = LinkPatternError;

    fn from_str(text: &str) -> Result<Self, LinkPatternError> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        match text.trim().strip_suffix('*') {
            Some(prefix) if "lo".starts_with(prefix) => Err(LinkPatternError::MatchesLoopback),
            Some(prefix) if prefix.len() <= MAX_PREFIX_LEN && prefix.bytes().all(is_allowed) => {
                Ok(Self { prefix: prefix.into() })
            }
            _ => Err(LinkPatternError::Malformed),
        }
    }
}

impl fmt::Display for LinkPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}*", self.prefix)
    }
}

impl LinkPattern {
    pub(super) fn prefix(&self) -> &str {
        &self.prefix
    }

    /// Refuses a pattern that would cut this machine off from its own network.
    pub(super) fn require_no_uplink(&self, routes: &Routes) -> io::Result<()> {
        let uplinks = routes.default_route_links()?;
        let links = routes.links()?;
        match self.matching(&links).find(|link| uplinks.contains(&link.index)) {
            Some(link) => Err(io::Error::other(format!(
                "the pattern matches {}, which carries this machine's default route. Give the \
                 sandboxes' interfaces a prefix of their own, such as 'sb-*'",
                link.display_name()
            ))),
            None => Ok(()),
        }
    }

    fn matching<'a>(&self, links: &'a [Link]) -> impl Iterator<Item = &'a Link> {
        links.iter().filter(|link| link.name.starts_with(self.prefix.as_bytes()))
    }
}

impl ForwardingGuard {
    pub fn new(pattern: LinkPattern) -> Self {
        Self { pattern, turned_off: HashSet::new() }
    }

    /// Turns forwarding off on each sandbox's link. Returns a description of each kind of change
    /// that it had to undo. A new link needs no such report, because that case is routine.
    pub fn turn_off(&mut self, routes: &Routes, links: &[Link]) -> io::Result<Vec<String>> {
        let prohibited = routes.ipv6_prohibitions().context("list the IPv6 routing rules")?;
        let mut turned_off = HashSet::new();
        let (mut turned_back_on, mut lost_rule) = (Vec::new(), Vec::new());
        for link in self.pattern.matching(links) {
            let key = (link.index, link.name.clone());
            let name = link.display_name();
            let lacks_rule = prohibited.as_ref().is_some_and(|names| !names.contains(&link.name));
            if link.forwards_ipv4 {
                match routes.stop_ipv4_forwarding(link.index) {
                    // The link has been deleted since it was listed.
                    Err(error) if error.raw_os_error() == Some(libc::ENODEV) => continue,
                    stopped => stopped.context(format_args!("turn off forwarding on {name}"))?,
                }
            }
            if lacks_rule {
                routes
                    .prohibit_ipv6(&link.name)
                    .context(format_args!("add an IPv6 routing rule for {name}"))?;
            }
            if self.turned_off.contains(&key) {
                turned_back_on.extend(link.forwards_ipv4.then(|| name.clone()));
                lost_rule.extend(lacks_rule.then_some(name));
            }
            turned_off.insert(key);
        }
        let present: HashSet<_> = links.iter().map(|link| &link.name).collect();
        for gone in prohibited.iter().flatten().filter(|name| !present.contains(name)) {
            // A rule that is left behind does no harm, and the next pass tries again.
            let _ = routes.remove_ipv6_prohibition(gone);
        }
        self.turned_off = turned_off;
        let repairs = [
            describe("IPv4 forwarding was turned on", &turned_back_on),
            describe("the IPv6 routing rule was deleted", &lost_rule),
        ];
        Ok(repairs.into_iter().flatten().collect())
    }

    /// Fails if a sandbox's link is on a bridge or the like, where no rule for the link applies.
    pub fn require_routed(&self, links: &[Link]) -> io::Result<()> {
        match self.pattern.matching(links).find(|link| link.has_master).map(Link::display_name) {
            Some(name) => Err(io::Error::other(format!(
                "{name} belongs to a bridge, bond or VRF, so its traffic bypasses the rules. Take \
                 it out with `ip link set {name} nomaster`, and route it"
            ))),
            None => Ok(()),
        }
    }
}

fn describe(change: &str, links: &[String]) -> Option<String> {
    Some(match links.split_first()? {
        (only, []) => format!("{change} for {only}"),
        (first, others) => format!("{change} for {first} and {} more", others.len()),
    })
}
