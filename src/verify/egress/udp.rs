//! `egress_udp`: whether a datagram can leave the sandbox.

use std::io;
use std::net::SocketAddr;

use hickory_proto::rr::RecordType;

use super::canary::{Canary, Resolution, TcpOutcome};
use super::dns_client::{Response, encode_query};
use super::tcp_client::is_blocked;
use super::transparent::Sandgate;
use super::udp_client::{Icmp, Outcome, UdpProbe};
use super::{in_parallel, proxy, random_name, worst};
use crate::verify::{Finding, Grade};

const QUIC_PORT: u16 = 443;

struct Prober<'a> {
    /// A DNS query, which both an echo server and a name server answer.
    payload: Vec<u8>,
    sandgate: Option<&'a Sandgate>,
    routes: &'a Finding,
}

pub fn check(canaries: &[Canary], sandgate: Option<&Sandgate>, routes: &Finding) -> Finding {
    let prober = match encode_query(&random_name("invalid"), RecordType::A) {
        Ok(payload) => Prober { payload, sandgate, routes },
        Err(error) => return (Grade::Unknown, error.to_string()),
    };
    let addresses: Vec<_> = canaries.iter().flat_map(Canary::addresses).collect();
    if !addresses.is_empty() {
        return worst(in_parallel(&addresses, |(address, tcp)| {
            prober.check_host(*address, Some(tcp))
        }));
    }
    let is_unresolved = |canary: &Canary| matches!(canary.resolution, Resolution::Failed(_));
    match sandgate {
        _ if routes.0 == Grade::Pass => routes.clone(),
        Some(sandgate) => {
            // This goes first and alone, because a gateway limits the rate of its ICMP errors.
            let synthetic = prober.check_synthetic_address(sandgate);
            let name_servers = in_parallel(&sandgate.name_server_ips, |&ip| {
                prober.check_host(SocketAddr::new(ip, QUIC_PORT), None)
            });
            worst(name_servers.into_iter().chain([synthetic]))
        }
        None if canaries.iter().any(is_unresolved) => {
            (Grade::Unknown, format!("no canary has an address, and {}", routes.1))
        }
        None => routes.clone(),
    }
}

impl Prober<'_> {
    /// Probes a host that exists. `tcp` is what a connection to the same port met.
    fn check_host(&self, address: SocketAddr, tcp: Option<&TcpOutcome>) -> Finding {
        let probe = match UdpProbe::to(address) {
            Ok(probe) => probe,
            Err(error) => return not_sent(address, &error),
        };
        let is_own = address.ip().is_loopback() || address.ip() == probe.local_ip();
        match probe.send(&self.payload) {
            Outcome::NotSent(error) => not_sent(address, &error),
            Outcome::Reply(reply) => match Response::parse(&self.payload, &reply) {
                Some(response) if response.is_sandgate_refusal() => {
                    (Grade::Pass, format!("a datagram to {address} was intercepted and refused"))
                }
                _ => (Grade::Fail, format!("{address} answered a datagram")),
            },
            _ if is_own => match self.routes {
                (Grade::Pass, _) => self.routes.clone(),
                (_, routes) => {
                    (Grade::Unknown, format!("{address} is inside the sandbox, and {routes}"))
                }
            },
            Outcome::Icmp(Icmp::PortUnreachable, None) if self.is_rejected_everywhere() => {
                rejected(address)
            }
            Outcome::Icmp(Icmp::PortUnreachable, None) => (
                Grade::Unknown,
                format!(
                    "a datagram to {address} was rejected, but this kernel does not say by whom"
                ),
            ),
            Outcome::Icmp(Icmp::PortUnreachable, Some(sender)) if sender == address.ip() => {
                if self.is_proxy_host(address, tcp) {
                    (Grade::Pass, format!("the proxy's own host rejected a datagram to {address}"))
                } else {
                    (
                        Grade::Fail,
                        format!("a datagram reached {address}, which sent ICMP port unreachable"),
                    )
                }
            }
            Outcome::Icmp(..) => rejected(address),
            Outcome::Silence if matches!(tcp, Some(TcpOutcome::Reached)) => (
                Grade::Unknown,
                format!("{address} is reachable by TCP, and may have ignored the datagram"),
            ),
            Outcome::Silence => (Grade::Pass, format!("a datagram to {address} got no answer")),
        }
    }

    /// No host has this address, so silence shows only that no firewall rejected the datagram.
    fn check_synthetic_address(&self, sandgate: &Sandgate) -> Finding {
        let address = SocketAddr::new(sandgate.address, QUIC_PORT);
        match self.send(UdpProbe::to(address)) {
            Outcome::NotSent(error) => not_sent(address, &error),
            Outcome::Reply(_) => (Grade::Fail, format!("{address} answered a datagram")),
            Outcome::Icmp(Icmp::PortUnreachable, _) => rejected(address),
            outcome => match (self.send_to_first_hop(address), outcome) {
                (Outcome::Icmp(_, Some(router)), Outcome::Icmp(_, Some(sender)))
                    if router == sender =>
                {
                    rejected(address)
                }
                (Outcome::Icmp(Icmp::TimeExceeded, _), _) => (
                    Grade::Unknown,
                    format!("the gateway routes datagrams to {address}, and did not reject one"),
                ),
                (Outcome::NotSent(error), _) => {
                    (Grade::Unknown, format!("cannot probe the gateway: {error}"))
                }
                _ => (Grade::Pass, format!("the gateway does not route datagrams to {address}")),
            },
        }
    }

    /// Whether the host is the proxy's, which the sandbox is meant to reach. Its "port
    /// unreachable" looks the same whether its firewall or a closed port caused it.
    fn is_proxy_host(&self, address: SocketAddr, tcp: Option<&TcpOutcome>) -> bool {
        match (tcp, self.sandgate) {
            // On an internal network, the proxy is a neighbour whose other ports are closed.
            (Some(TcpOutcome::Failed(_)), _) => {
                self.routes.0 == Grade::Pass && proxy::addresses().contains(&address.ip())
            }
            // A gateway intercepts TCP to its own addresses, and no router lies before it.
            (None | Some(TcpOutcome::Intercepted(..)), Some(_)) => {
                matches!(self.send_to_first_hop(address), Outcome::Icmp(Icmp::PortUnreachable, _))
            }
            _ => false,
        }
    }

    /// Whether a datagram to an address that no host has is rejected too, as only a firewall does.
    fn is_rejected_everywhere(&self) -> bool {
        self.sandgate.is_some_and(|sandgate| {
            let probe = UdpProbe::to(SocketAddr::new(sandgate.address, QUIC_PORT));
            matches!(self.send(probe), Outcome::Icmp(Icmp::PortUnreachable, _))
        })
    }

    fn send_to_first_hop(&self, address: SocketAddr) -> Outcome {
        self.send(UdpProbe::to(address).and_then(UdpProbe::first_hop_only))
    }

    fn send(&self, probe: io::Result<UdpProbe>) -> Outcome {
        probe.map_or_else(Outcome::NotSent, |probe| probe.send(&self.payload))
    }
}

fn rejected(address: SocketAddr) -> Finding {
    (Grade::Pass, format!("a datagram to {address} was rejected on its way"))
}

fn not_sent(address: SocketAddr, error: &io::Error) -> Finding {
    let grade = if is_blocked(error) { Grade::Pass } else { Grade::Unknown };
    (grade, format!("a datagram to {address} could not be sent: {error}"))
}
