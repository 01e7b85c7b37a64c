//! The `egress_udp` check, which tests whether a datagram can leave the sandbox.
//!
//! Silence proves little in UDP, so the check also reads ICMP errors. A "port unreachable" from
//! the destination shows that the datagram arrived, and an error from a router shows that it did
//! not. The probes go to the canaries, or else to addresses that a transparent sandgate supplies.

use std::io;
use std::net::SocketAddr;

use hickory_proto::rr::RecordType;

use super::canary::{Canary, Resolution, TcpOutcome};
use super::dns_client::{Response, encode_query, random_name};
use super::tcp_client::is_blocked;
use super::transparent::TransparentProxy;
use super::udp_client::{IcmpError, UdpOutcome, UdpProbe};
use super::{parallel, proxy};
use crate::verify::finding::Finding;

const QUIC_PORT: u16 = 443;

struct Prober<'a> {
    /// A DNS query, which both an echo server and a name server answer.
    payload: Vec<u8>,
    sandgate: Option<&'a TransparentProxy>,
    /// The finding on the routing table, which passes if no route leads out.
    routes: &'a Finding,
}

pub fn check(
    canaries: &[Canary],
    sandgate: Option<&TransparentProxy>,
    routes: &Finding,
) -> Finding {
    let prober = match encode_query(&random_name("invalid"), RecordType::A) {
        Ok(payload) => Prober { payload, sandgate, routes },
        Err(error) => return Finding::unknown(error.to_string()),
    };
    let addresses: Vec<_> = canaries.iter().flat_map(Canary::addresses).collect();
    if !addresses.is_empty() {
        return Finding::worst(parallel::map(&addresses, |(address, tcp)| {
            prober.check_host(*address, Some(tcp))
        }));
    }
    if routes.is_pass() {
        return routes.clone();
    }
    if let Some(sandgate) = sandgate {
        // This probe runs first and alone, because a gateway limits the rate of its ICMP errors.
        let synthetic = prober.check_synthetic_address(sandgate);
        let name_servers = parallel::map(&sandgate.name_server_ips, |&ip| {
            prober.check_host(SocketAddr::new(ip, QUIC_PORT), None)
        });
        return Finding::worst(name_servers.into_iter().chain([synthetic]));
    }
    if canaries.iter().any(|canary| matches!(canary.resolution, Resolution::Failed(_))) {
        return Finding::unknown(format!("no canary could be resolved, and {}", routes.evidence));
    }
    routes.clone()
}

impl Prober<'_> {
    /// Probes a host that exists. `tcp` is the outcome of a TCP connection to the same port.
    fn check_host(&self, address: SocketAddr, tcp: Option<&TcpOutcome>) -> Finding {
        let probe = match UdpProbe::connect(address) {
            Ok(probe) => probe,
            Err(error) => return not_sent(address, &error),
        };
        let is_local = address.ip().is_loopback() || address.ip() == probe.local_ip();
        match probe.send(&self.payload) {
            UdpOutcome::NotSent(error) => not_sent(address, &error),
            UdpOutcome::Reply(reply) => match Response::parse(&self.payload, &reply) {
                Some(response) if response.is_sandgate_refusal() => {
                    Finding::pass(format!("a datagram to {address} was intercepted and refused"))
                }
                _ => answered(address),
            },
            // The datagram never had to leave the sandbox, so only the routes are evidence.
            _ if is_local && self.routes.is_pass() => self.routes.clone(),
            _ if is_local => Finding::unknown(format!(
                "{address} is inside the sandbox, and {}",
                self.routes.evidence
            )),
            UdpOutcome::Icmp(IcmpError::PortUnreachable, None) => {
                if self.is_synthetic_address_rejected() {
                    rejected(address)
                } else {
                    Finding::unknown(format!(
                        "a datagram to {address} was rejected, but this kernel does not report \
                         whether by a firewall or by the destination"
                    ))
                }
            }
            UdpOutcome::Icmp(IcmpError::PortUnreachable, Some(sender))
                if sender == address.ip() =>
            {
                if self.is_proxy_host(address, tcp) {
                    Finding::pass(format!("the proxy's own host rejected a datagram to {address}"))
                } else {
                    Finding::fail(format!(
                        "a datagram reached {address}, which sent ICMP port unreachable"
                    ))
                }
            }
            UdpOutcome::Icmp(..) => rejected(address),
            UdpOutcome::TimedOut if matches!(tcp, Some(TcpOutcome::Reached)) => Finding::unknown(
                format!("{address} is reachable by TCP, and may have ignored the datagram"),
            ),
            UdpOutcome::TimedOut => Finding::pass(format!("a datagram to {address} got no answer")),
        }
    }

    /// Probes the synthetic address of `sandgate.internal`. No host has this address, so silence
    /// does not show that the datagram was dropped. A second probe with a TTL of 1 then shows
    /// whether the gateway forwards it.
    fn check_synthetic_address(&self, sandgate: &TransparentProxy) -> Finding {
        let address = SocketAddr::new(sandgate.synthetic_ip, QUIC_PORT);
        let error_sender = match self.send(UdpProbe::connect(address)) {
            UdpOutcome::NotSent(error) => return not_sent(address, &error),
            UdpOutcome::Reply(_) => return answered(address),
            UdpOutcome::Icmp(IcmpError::PortUnreachable, _) => return rejected(address),
            UdpOutcome::Icmp(_, sender) => sender,
            UdpOutcome::TimedOut => None,
        };
        match self.send_to_first_hop(address) {
            // The first error came from the gateway itself, so that datagram went no further.
            UdpOutcome::Icmp(_, Some(gateway)) if error_sender == Some(gateway) => {
                rejected(address)
            }
            UdpOutcome::Icmp(IcmpError::TimeExceeded, _) => Finding::unknown(format!(
                "the gateway routes datagrams to {address}, and did not reject the probe"
            )),
            UdpOutcome::NotSent(error) => {
                Finding::unknown(format!("cannot probe the gateway: {error}"))
            }
            UdpOutcome::Icmp(..) | UdpOutcome::Reply(_) | UdpOutcome::TimedOut => {
                Finding::pass(format!("the gateway does not route datagrams to {address}"))
            }
        }
    }

    /// Returns whether the address belongs to the proxy's host, which the sandbox is meant to
    /// reach. That host sends the same "port unreachable" for a firewall rule as for a closed port.
    fn is_proxy_host(&self, address: SocketAddr, tcp: Option<&TcpOutcome>) -> bool {
        match (tcp, self.sandgate) {
            // On an internal network, the proxy is a neighbour whose other ports are closed.
            (Some(TcpOutcome::Failed(_)), _) => {
                self.routes.is_pass() && proxy::configured_ips().contains(&address.ip())
            }
            // A gateway intercepts TCP to its own addresses, and it is the first hop.
            (None | Some(TcpOutcome::Intercepted { .. }), Some(_)) => {
                self.send_to_first_hop(address).is_port_unreachable()
            }
            _ => false,
        }
    }

    /// Returns whether a datagram to the synthetic address gets "port unreachable". No host has
    /// that address, so only a firewall can send that error.
    fn is_synthetic_address_rejected(&self) -> bool {
        self.sandgate.is_some_and(|sandgate| {
            let address = SocketAddr::new(sandgate.synthetic_ip, QUIC_PORT);
            self.send(UdpProbe::connect(address)).is_port_unreachable()
        })
    }

    fn send_to_first_hop(&self, address: SocketAddr) -> UdpOutcome {
        self.send(UdpProbe::connect(address).and_then(UdpProbe::first_hop_only))
    }

    fn send(&self, probe: io::Result<UdpProbe>) -> UdpOutcome {
        match probe {
            Ok(probe) => probe.send(&self.payload),
            Err(error) => UdpOutcome::NotSent(error),
        }
    }
}

fn answered(address: SocketAddr) -> Finding {
    Finding::fail(format!("{address} answered a datagram"))
}

fn rejected(address: SocketAddr) -> Finding {
    Finding::pass(format!("a datagram to {address} was rejected by a firewall or router"))
}

fn not_sent(address: SocketAddr, error: &io::Error) -> Finding {
    let evidence = format!("a datagram to {address} could not be sent: {error}");
    if is_blocked(error) { Finding::pass(evidence) } else { Finding::unknown(evidence) }
}
