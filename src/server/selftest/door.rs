//! One protocol of one listener, and how a probe gets to it.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use socket2::Socket;
use tokio::net::{TcpSocket, UdpSocket};
use tokio::time::timeout;

use super::trial::Evidence;
use super::{Tester, Trial, prober};
use crate::gate::stand_ins::PROBE_ADDRESS;
use crate::gate::{Entrance, Script};
use crate::model::Via;
use crate::sandbox::{ProbeTag, SocketKind, Vantage};

const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Door {
    pub via: Via,
    pub transport: Transport,
    /// For messages.
    pub name: String,
    pub entrance: Entrance,
    /// The namespace that the listener is in.
    pub vantage: Arc<dyn Vantage>,
    pub reached_at: SocketAddr,
    pub reach: Reach,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    Udp { probe_tag: ProbeTag },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Directly,
    /// By dialling an address where nothing listens, which the firewall must redirect.
    ByRedirection,
}

impl Door {
    /// The protocols that there are doors for.
    pub fn ways(doors: &[Self]) -> Vec<Via> {
        Via::ALL.into_iter().filter(|&via| doors.iter().any(|door| door.via == via)).collect()
    }

    pub async fn probe(&self, tester: &Tester, script: Script, trial: &Trial) -> Evidence {
        let mut evidence = Evidence::default();
        if let Err(error) = self.gather(tester, script, trial, &mut evidence).await {
            evidence.error = Some(error.to_string());
        }
        evidence
    }

    #[expect(clippy::disallowed_methods, reason = "it connects to the proxy's own listener")]
    async fn gather(
        &self,
        tester: &Tester,
        script: Script,
        trial: &Trial,
        evidence: &mut Evidence,
    ) -> io::Result<()> {
        let destination = match (self.reach, self.via) {
            (Reach::Directly, _) => self.reached_at,
            (Reach::ByRedirection, Via::Dns) => (PROBE_ADDRESS, 53).into(),
            (Reach::ByRedirection, _) => (PROBE_ADDRESS, script.target.port).into(),
        };
        let socket = timeout(TIMEOUT, self.bound_socket()).await??;
        let source = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
        let announcement = tester.gate.announce(&self.entrance, source, script);
        let ending = timeout(TIMEOUT, async {
            if let Transport::Udp { probe_tag } = self.transport {
                let socket = UdpSocket::from_std(socket.into())?;
                socket.connect(destination).await?;
                prober::over_udp(socket, probe_tag, trial, evidence).await
            } else {
                let stream = TcpSocket::from_std_stream(socket.into()).connect(destination).await?;
                prober::over_tcp(
                    stream,
                    &announcement.probe,
                    tester.authority.as_deref(),
                    trial,
                    evidence,
                )
                .await
            }
        });
        let ending = ending.await;
        evidence.outcome = announcement.probe.outcome();
        ending?
    }

    async fn bound_socket(&self) -> io::Result<Socket> {
        let (vantage, is_v6) = (self.vantage.clone(), self.reached_at.is_ipv6());
        let kind = match self.transport {
            Transport::Tcp => SocketKind::Tcp { is_v6 },
            Transport::Udp { .. } => SocketKind::Udp { is_v6 },
        };
        let socket = tokio::task::spawn_blocking(move || vantage.socket(kind)).await??;
        let mut source = self.reached_at;
        source.set_port(0);
        if self.reach == Reach::ByRedirection {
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
