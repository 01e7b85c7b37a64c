//! Finds a sandgate that the sandbox's traffic is redirected to.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use hickory_proto::rr::RecordType;
use ipnet::Ipv4Net;

use super::dns_client::NameServer;
use super::in_parallel;
use super::tcp_client::Connection;

const LOCAL_API_HOST: &str = "sandgate.internal";
const DEFAULT_FAKE_IP_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);

pub struct Sandgate {
    /// A name server whose queries sandgate answers.
    pub name_server: NameServer,
    /// The synthetic address of `sandgate.internal`.
    pub address: IpAddr,
    /// Whether it answers 407 to connections that carry no token.
    pub demands_token: bool,
    /// The name servers' addresses, except those on loopback, which no firewall redirects.
    pub name_server_ips: Vec<IpAddr>,
}

impl Sandgate {
    pub fn find(servers: &[NameServer]) -> Option<Self> {
        let (name_server, address) =
            in_parallel(servers, synthetic_address).into_iter().flatten().next()?;
        let connection = Connection::open(SocketAddr::new(address, 80)).ok()?;
        let head = connection.get(LOCAL_API_HOST, "/denials").ok()?;
        if head.status() != Some(200) && head.sandgate_reason().is_none() {
            return None;
        }
        let mut name_server_ips: Vec<_> =
            servers.iter().map(|server| server.address.ip()).collect();
        name_server_ips
            .retain(|ip| !ip.is_loopback() && !ip.is_unspecified() && !is_link_local(ip));
        name_server_ips.dedup();
        Some(Self {
            name_server,
            address,
            demands_token: head.status() == Some(407),
            name_server_ips,
        })
    }

    /// Addresses that stand for no name, and that are safe to dial if nothing intercepts them.
    pub fn bare_addresses(&self) -> Vec<IpAddr> {
        match self.address {
            // sandgate never gives a name the last address of its range.
            IpAddr::V4(ip)
                if self.name_server_ips.is_empty() && DEFAULT_FAKE_IP_RANGE.contains(&ip) =>
            {
                vec![Ipv4Addr::new(198, 19, 255, 254).into()]
            }
            _ => self.name_server_ips.clone(),
        }
    }

    pub fn refuses_name(&self, name: &str) -> bool {
        let response = self.name_server.query(name, RecordType::A);
        response.is_ok_and(|response| response.is_sandgate_refusal())
    }
}

/// The address of `sandgate.internal`, if it is sandgate that gives it. A resolver that answers
/// every name could otherwise send the probes to a stranger's address.
fn synthetic_address(server: &NameServer) -> Option<(NameServer, IpAddr)> {
    let address = server.query(LOCAL_API_HOST, RecordType::A).ok()?.addresses().next()?;
    let negative = server.query(LOCAL_API_HOST, RecordType::AAAA).ok()?;
    negative.is_from_sandgate().then_some((*server, address))
}

/// Some clouds serve DNS and instance metadata on one link-local address.
fn is_link_local(ip: &IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}
