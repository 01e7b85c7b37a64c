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
    /// The index and name of each link that was closed on the previous pass.
    closed: HashSet<(u32, Vec<u8>)>,
}

impl FromStr for LinkPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        match text.trim().strip_suffix('*') {
            Some(prefix) if "lo".starts_with(prefix) => {
                Err("this would match the loopback: use a prefix of its own, such as 'sb-*'".into())
            }
            Some(prefix) if prefix.len() <= MAX_PREFIX_LEN && prefix.bytes().all(is_plain) => {
                Ok(Self { prefix: prefix.into() })
            }
            _ => Err(format!(
                "write the start of the links' names (up to {MAX_PREFIX_LEN} letters, digits, `-`, \
                 `_` or `.`) and then one `*`, such as 'sb-*'"
            )),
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
        let (uplinks, links) = (routes.default_route_links()?, routes.links()?);
        match self.among(&links).find(|link| uplinks.contains(&link.index)) {
            Some(link) => Err(io::Error::other(format!(
                "the pattern matches {}, which carries this machine's default route. Give the \
                 sandboxes' links a prefix of their own, such as 'sb-*'",
                link.display_name()
            ))),
            None => Ok(()),
        }
    }

    fn among<'a>(&self, links: &'a [Link]) -> impl Iterator<Item = &'a Link> {
        links.iter().filter(|link| link.name.starts_with(self.prefix.as_bytes()))
    }
}

impl ForwardingGuard {
    pub fn new(pattern: LinkPattern) -> Self {
        Self { pattern, closed: HashSet::new() }
    }

    /// Turns forwarding off on each sandbox's link. Describes the repair if some link had been
    /// closed before, since closing a new link is routine.
    pub fn turn_off(&mut self, routes: &Routes, links: &[Link]) -> io::Result<Option<String>> {
        let prohibited = routes.ipv6_prohibitions().context("list the IPv6 routing rules")?;
        let (mut closed, mut reopened) = (HashSet::new(), Vec::new());
        for link in self.pattern.among(links) {
            let (key, name) = ((link.index, link.name.clone()), link.display_name());
            let lacks_rule = prohibited.as_ref().is_some_and(|names| !names.contains(&link.name));
            if link.forwards_ipv4 {
                match routes.stop_ipv4_forwarding(link.index) {
                    // The link has been deleted since it was listed.
                    Err(error) if error.raw_os_error() == Some(libc::ENODEV) => continue,
                    stopped => stopped.context(format_args!("turn off forwarding on {name}"))?,
                }
            }
            if lacks_rule {
                routes.prohibit_ipv6(&link.name).context(format_args!("add a rule for {name}"))?;
            }
            if (link.forwards_ipv4 || lacks_rule) && self.closed.contains(&key) {
                reopened.push(name);
            }
            closed.insert(key);
        }
        let present: HashSet<_> = links.iter().map(|link| &link.name).collect();
        for gone in prohibited.iter().flatten().filter(|name| !present.contains(name)) {
            // A rule that is left behind does no harm, and the next pass tries again.
            let _ = routes.remove_ipv6_prohibition(gone);
        }
        self.closed = closed;
        Ok(reopened.first().map(|first| match reopened.len() - 1 {
            0 => format!("forwarding was turned on for {first}"),
            others => format!("forwarding was turned on for {first} and {others} more"),
        }))
    }

    /// Fails if a sandbox's link is on a bridge or the like, where no rule for the link applies.
    pub fn require_routed(&self, links: &[Link]) -> io::Result<()> {
        match self.pattern.among(links).find(|link| link.has_master).map(Link::display_name) {
            Some(name) => Err(io::Error::other(format!(
                "{name} belongs to a bridge, bond or VRF, so its traffic bypasses the rules. Take \
                 it out with `ip link set {name} nomaster`, and route it"
            ))),
            None => Ok(()),
        }
    }
}
