//! A network namespace of the proxy's own, behind a veth that is named like a sandbox's link.
//!
//! Probes that are sent from it pass through the same rules as a sandbox's traffic. The kernel deletes the
//! namespace and the veth when the proxy exits.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;
use std::sync::Arc;

use ipnet::IpNet;

use super::links::{LinkPattern, MAX_NAME_LEN};
use crate::netns::IoContext;
use crate::netns::namespace::Namespace;
use crate::netns::routes::{Link, Routes};

const PEER_NAME: &str = "probe";

/// The addresses of the veth's two ends in one family.
struct Subnet {
    gateway: IpAddr,
    prober: IpAddr,
    prefix_len: u8,
}

/// No host assigns itself an address in 169.254.255.0/24 (RFC 3927 §2.1).
const IPV4: Subnet = Subnet {
    gateway: IpAddr::V4(Ipv4Addr::new(169, 254, 255, 1)),
    prober: IpAddr::V4(Ipv4Addr::new(169, 254, 255, 2)),
    prefix_len: 30,
};
const IPV6: Subnet = Subnet {
    gateway: IpAddr::V6(Ipv6Addr::new(0xfd73, 0x616e, 0x6467, 0, 0, 0, 0, 1)),
    prober: IpAddr::V6(Ipv6Addr::new(0xfd73, 0x616e, 0x6467, 0, 0, 0, 0, 2)),
    prefix_len: 126,
};

pub struct ProbeLink {
    pub name: String,
    pub namespace: Arc<Namespace>,
}

impl ProbeLink {
    /// Creates the namespace, which has no link until `connect` is called.
    pub fn new(pattern: &LinkPattern) -> io::Result<Self> {
        let mut name = format!("{}sandgate", pattern.prefix());
        name.truncate(MAX_NAME_LEN);
        let namespace = Namespace::create().context("create a network namespace for the probes")?;
        Ok(Self { name, namespace: namespace.into() })
    }

    pub fn is_up_among(&self, links: &[Link]) -> bool {
        links.iter().any(|link| link.name == self.name.as_bytes() && link.is_up())
    }

    /// Creates the veth, in place of any that this proxy or an earlier one has left.
    pub fn connect(&self, host: &Routes) -> io::Result<()> {
        let connect = || {
            let inside = Routes::of(&*self.namespace)?;
            let _ = host.delete_link(&self.name);
            // The veth may have been renamed, and can then be found only by this end.
            let _ = inside.delete_link(PEER_NAME);
            host.add_veth(&self.name, PEER_NAME, self.namespace.as_fd())?;
            let host_end = host.index_of(&self.name)?;
            let probe_end = inside.index_of(PEER_NAME)?;
            host.set_up(host_end)?;
            inside.set_up(probe_end)?;
            let configure = |Subnet { gateway, prober, prefix_len }| {
                host.add_address(host_end, IpNet::new_assert(gateway, prefix_len))?;
                inside.add_address(probe_end, IpNet::new_assert(prober, prefix_len))?;
                inside.add_default_route(probe_end, gateway)
            };
            // Where IPv6 is switched off the probes find no route, and only IPv4 is tested.
            let _ = configure(IPV6);
            configure(IPV4)
        };
        connect().context(format_args!("set up the probe interface {}", self.name))
    }
}
