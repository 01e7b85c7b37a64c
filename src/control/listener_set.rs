//! A group of listeners in one network namespace: this machine's, or a sandbox's.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use socket2::Socket;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::proxy::Host;
use super::selftest::{Door, Reach, Transport};
use crate::authz::{Bulletin, Caller, Entrance, Sandbox};
use crate::inbound;
use crate::inbound::dns::NameServer;
use crate::inbound::{DatagramReceiver, Listener, addresses_of};
use crate::model::Via;
use crate::netns::{DnsSockets, Vantage, Wiring};
use crate::proxy::{Context, refuse_at_once};

pub struct Outpost {
    host: Host,
    /// Whoever comes in here is this sandbox.
    sandbox: Option<Arc<Sandbox>>,
    vantage: Arc<dyn Vantage>,
    names: Arc<NameServer>,
    doors: Vec<Door>,
    loops: Vec<BoxFuture<'static, ()>>,
}

impl Outpost {
    pub fn new(host: Host, sandbox: Option<Arc<Sandbox>>, vantage: Arc<dyn Vantage>) -> Self {
        let names = Arc::new(NameServer::new(host.context.gate.clone()));
        Self { host, sandbox, vantage, names, doors: Vec::new(), loops: Vec::new() }
    }

    /// Adds all the listeners of a sandbox's namespace.
    pub fn add_wiring(&mut self, wiring: Wiring) -> io::Result<()> {
        let reach = if wiring.packet_log.is_ok() { Reach::ByRedirection } else { Reach::Directly };
        self.add_proxy(Listener::over(wiring.proxy)?);
        self.add_dns(wiring.dns_udp, Listener::over(wiring.dns_tcp)?, reach)?;
        if let Ok(packet_log) = wiring.packet_log {
            self.add_transparent(Listener::over(wiring.transparent)?, reach);
            self.add_packet_log(packet_log)?;
        }
        Ok(())
    }

    pub fn add_proxy(&mut self, listener: Listener) {
        let addresses = (listener.address, listener.local_address);
        let entrance = self.add_doors(
            &[Via::Connect, Via::Http, Via::Socks5],
            Transport::Tcp,
            addresses,
            Reach::Directly,
        );
        self.accept(listener, entrance, Via::Connect, |context, _, client, caller| async move {
            inbound::http::serve(&context, client, caller).await;
        });
    }

    pub fn add_transparent(&mut self, listener: Listener, reach: Reach) {
        let entrance = self.add_doors(
            &[Via::Transparent],
            Transport::Tcp,
            (listener.address, listener.local_address),
            reach,
        );
        self.accept(
            listener,
            entrance,
            Via::Transparent,
            |context, _, client, caller| async move {
                inbound::transparent::serve(&context, client, caller).await;
            },
        );
    }

    pub fn add_dns(
        &mut self,
        datagrams: DnsSockets,
        streams: Listener,
        reach: Reach,
    ) -> io::Result<()> {
        let DnsSockets { clients, probes, probe_tag } = datagrams;
        let udp = Transport::Udp { probe_tag };
        let entrance = self.add_doors(&[Via::Dns], udp, addresses_of(&clients)?, reach);
        for socket in [clients].into_iter().chain(probes) {
            let (names, entrance, receiver) =
                (self.names.clone(), entrance.clone(), self.receiver(socket)?);
            self.loops
                .push(Box::pin(async move { names.serve_datagrams(&entrance, receiver).await }));
        }
        let (names, bulletin) = (self.names.clone(), self.bulletin());
        self.loops.push(Box::pin(async move { names.record_pending_denials(bulletin).await }));
        let addresses = (streams.address, streams.local_address);
        let entrance = self.add_doors(&[Via::Dns], Transport::Tcp, addresses, reach);
        self.accept(streams, entrance, Via::Dns, |_, names, client, caller| async move {
            names.serve_stream(client, caller).await;
        });
        Ok(())
    }

    /// The doors to probe, and the work of serving them, which ends with the drain or the sandbox.
    pub fn open(self) -> (Vec<Door>, impl Future<Output = ()> + use<>) {
        let Self { doors, loops, host, .. } = self;
        // A task for each, so that a flood on one listener leaves the others their own core.
        let mut loops: JoinSet<()> = loops.into_iter().collect();
        let serving = async move {
            while let Some(ended) = loops.join_next().await {
                if let Some(panic) = ended.err().and_then(|error| error.try_into_panic().ok()) {
                    std::panic::resume_unwind(panic);
                }
            }
        };
        (doors, host.connections.track_future(serving))
    }

    pub fn add_packet_log(&mut self, socket: Socket) -> io::Result<()> {
        let gate = self.host.context.gate.clone();
        let (entrance, receiver) = (Entrance::new(self.sandbox.clone()), self.receiver(socket)?);
        self.loops.push(Box::pin(async move {
            inbound::packet_log::record(&gate, &entrance, receiver).await;
        }));
        Ok(())
    }

    fn receiver(&self, socket: Socket) -> io::Result<DatagramReceiver> {
        DatagramReceiver::new(socket, self.bulletin())
    }

    fn bulletin(&self) -> Bulletin {
        self.host.context.gate.bulletin_for(self.sandbox.as_ref())
    }

    fn add_doors(
        &mut self,
        ways: &[Via],
        transport: Transport,
        (bound, reached_at): (SocketAddr, SocketAddr),
        reach: Reach,
    ) -> Entrance {
        let entrance = Entrance::new(self.sandbox.clone());
        let name = self
            .sandbox
            .as_ref()
            .map_or(bound.to_string(), |sandbox| format!("sandbox {}", sandbox.id));
        self.doors.extend(ways.iter().map(|&via| Door {
            via,
            transport,
            name: name.clone(),
            entrance: entrance.clone(),
            vantage: self.vantage.clone(),
            reached_at,
            takes_ipv6: bound.is_ipv6(),
            reach,
        }));
        entrance
    }

    fn accept<Session>(
        &mut self,
        listener: Listener,
        entrance: Entrance,
        via: Via,
        serve: fn(Arc<Context>, Arc<NameServer>, TcpStream, Arc<Caller>) -> Session,
    ) where
        Session: Future<Output = ()> + Send + 'static,
    {
        let (Host { context, connections }, names) = (self.host.clone(), self.names.clone());
        self.loops.push(Box::pin(listener.accept_all(self.bulletin(), move |client, peer| {
            let caller = context.gate.welcome(&entrance, peer);
            match context.gate.receive(&caller, via) {
                Ok(berth) => {
                    let session = serve(context.clone(), names.clone(), client, caller);
                    connections.spawn(session.map(move |()| drop(berth)));
                }
                Err(refusal) => refuse_at_once(client, &refusal),
            }
        })));
    }
}
