//! One protocol of one listener, and how a probe gets to it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use socket2::Socket;
use strum::VariantArray;
use tokio::net::{TcpSocket, UdpSocket};
use tokio::time::timeout;

use super::case::{Evidence, ProbeCase};
use super::{SelfTester, prober};
use crate::authz::fake_ip::PROBE_ADDRESS;
use crate::authz::{ListenerId, ProbeOverrides};
use crate::model::Via;
use crate::netns::{ProbeTag, SocketFactory, SocketKind};

const TIMEOUT: Duration = Duration::from_secs(2);
/// These lie above the ports that Linux gives to clients by default.
const FIREWALL_PROBE_PORTS: RangeInclusive<u16> = 61000..=65535;

#[derive(Clone)]
pub struct ProbeEndpoint {
    pub via: Via,
    pub transport: Transport,
    /// For messages.
    pub name: String,
    pub listener_id: ListenerId,
    /// The namespace that the listener is in.
    pub socket_factory: Arc<dyn SocketFactory>,
    pub reached_at: SocketAddr,
    pub takes_ipv6: bool,
    pub reach: ProbePath,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    Udp { probe_tag: ProbeTag },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProbePath {
    Directly,
    /// By dialling an address where nothing listens, which the firewall must redirect.
    ByRedirection,
    /// Like a sandbox in a pod or behind a gateway, from an address that is routed.
    ThroughFirewall {
        source: IpAddr,
        destination: SocketAddr,
    },
}

impl Transport {
    fn socket_kind(self, is_v6: bool) -> SocketKind {
        match self {
            Self::Tcp => SocketKind::Tcp { is_v6 },
            Self::Udp { .. } => SocketKind::Udp { is_v6 },
        }
    }
}

impl ProbeEndpoint {
    /// The protocols that there are doors for.
    pub fn ways(endpoints: &[Self]) -> Vec<Via> {
        Via::VARIANTS
            .iter()
            .copied()
            .filter(|&via| endpoints.iter().any(|endpoint| endpoint.via == via))
            .collect()
    }

    pub async fn probe(
        &self,
        tester: &SelfTester,
        overrides: ProbeOverrides,
        trial: &ProbeCase,
    ) -> Evidence {
        let mut evidence = Evidence::default();
        if let Err(error) = self.gather(tester, overrides, trial, &mut evidence).await {
            evidence.error = Some(error.to_string());
        }
        evidence
    }

    #[expect(clippy::disallowed_methods, reason = "it connects to the proxy's own listener")]
    async fn gather(
        &self,
        tester: &SelfTester,
        overrides: ProbeOverrides,
        trial: &ProbeCase,
        evidence: &mut Evidence,
    ) -> io::Result<()> {
        let destination = match (self.reach, self.via) {
            (ProbePath::Directly, _) => self.reached_at,
            (ProbePath::ThroughFirewall { destination, .. }, _) => destination,
            (ProbePath::ByRedirection, Via::Dns) => (PROBE_ADDRESS, 53).into(),
            (ProbePath::ByRedirection, _) => (PROBE_ADDRESS, overrides.target.port).into(),
        };
        let socket = timeout(TIMEOUT, self.bound_socket()).await??;
        let source = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
        let announcement = tester.gate.announce(&self.listener_id, source, overrides);
        let ending = timeout(TIMEOUT, async {
            if let Transport::Udp { probe_tag } = self.transport {
                let socket = UdpSocket::from_std(socket.into())?;
                socket.connect(destination).await?;
                prober::over_udp(socket, probe_tag, trial, evidence).await
            } else {
                let stream = TcpSocket::from_std_stream(socket.into()).connect(destination).await?;
                prober::over_tcp(stream, &announcement.probe, tester.ca.as_deref(), trial, evidence)
                    .await
            }
        });
        let ending = ending.await;
        evidence.outcome = announcement.probe.outcome();
        ending?
    }

    async fn bound_socket(&self) -> io::Result<Socket> {
        let (socket_factory, transport) = (self.socket_factory.clone(), self.transport);
        if let ProbePath::ThroughFirewall { source, .. } = self.reach {
            return tokio::task::spawn_blocking(move || {
                firewall_socket(&*socket_factory, transport, source)
            })
            .await?;
        }
        let kind = transport.socket_kind(self.reached_at.is_ipv6());
        let socket = tokio::task::spawn_blocking(move || socket_factory.socket(kind)).await??;
        let mut source = self.reached_at;
        source.set_port(0);
        if self.reach == ProbePath::ByRedirection {
            // Redirection changes a source port that it has seen before, and the gate would not
            // know the probe. From a fresh address it has seen none.
            source.set_ip(
                Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))
                    .into(),
            );
        }
        socket.bind(&source.into())?;
        socket.set_nonblocking(true)?;
        Ok(socket)
    }
}

/// A socket with a TTL of 1, on a source port that has not been used lately.
///
/// Connection tracking remembers a port for two minutes. Used again, the port could be redirected
/// by that memory and not by the rules, or be rewritten so that the gate does not know the probe.
pub fn firewall_socket(
    socket_factory: &dyn SocketFactory,
    transport: Transport,
    source: IpAddr,
) -> io::Result<Socket> {
    static NEXT_PORT: LazyLock<AtomicU16> =
        LazyLock::new(|| fastrand::u16(FIREWALL_PROBE_PORTS).into());
    let socket = socket_factory.socket(transport.socket_kind(source.is_ipv6()))?;
    if source.is_ipv6() {
        socket.set_unicast_hops_v6(1)?;
    } else {
        socket.set_ttl_v4(1)?;
    }
    socket.set_nonblocking(true)?;
    let successor = |port: u16| port.checked_add(1).or(Some(*FIREWALL_PROBE_PORTS.start()));
    for _ in FIREWALL_PROBE_PORTS {
        let (Ok(port) | Err(port)) = NEXT_PORT.fetch_update(Relaxed, Relaxed, successor);
        match socket.bind(&SocketAddr::new(source, port).into()) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            bound => return bound.map(|()| socket),
        }
    }
    Err(io::ErrorKind::AddrInUse.into())
}
