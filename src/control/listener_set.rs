//! A group of listeners in one network namespace: this machine's, or a sandbox's.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use socket2::Socket;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::proxy::SharedState;
use super::selftest::{ProbeEndpoint, ProbePath, Transport};
use crate::authz::{Caller, ListenerId, Sandbox, SnapshotWatcher};
use crate::inbound;
use crate::inbound::dns::NameServer;
use crate::inbound::{DatagramReceiver, Listener, addresses_of};
use crate::model::Via;
use crate::netns::{DnsSockets, NetnsListeners, SocketFactory};
use crate::proxy::{ProxyContext, refuse_at_once};

pub struct ListenerSet {
    host: SharedState,
    /// Whoever comes in here is this sandbox.
    sandbox: Option<Arc<Sandbox>>,
    socket_factory: Arc<dyn SocketFactory>,
    names: Arc<NameServer>,
    endpoints: Vec<ProbeEndpoint>,
    loops: Vec<BoxFuture<'static, ()>>,
}

impl ListenerSet {
    pub fn new(
        host: SharedState,
        sandbox: Option<Arc<Sandbox>>,
        socket_factory: Arc<dyn SocketFactory>,
    ) -> Self {
        let names = Arc::new(NameServer::new(host.context.gate.clone()));
        Self { host, sandbox, socket_factory, names, endpoints: Vec::new(), loops: Vec::new() }
    }

    /// Adds all the listeners of a sandbox's namespace.
    pub fn add_netns_listeners(&mut self, netns_listeners: NetnsListeners) -> io::Result<()> {
        let reach = if netns_listeners.packet_log.is_ok() {
            ProbePath::ByRedirection
        } else {
            ProbePath::Directly
        };
        self.add_proxy(Listener::over(netns_listeners.proxy)?);
        self.add_dns(netns_listeners.dns_udp, Listener::over(netns_listeners.dns_tcp)?, reach)?;
        if let Ok(packet_log) = netns_listeners.packet_log {
            self.add_transparent(Listener::over(netns_listeners.transparent)?, reach);
            self.add_packet_log(packet_log)?;
        }
        Ok(())
    }

    pub fn add_proxy(&mut self, listener: Listener) {
        let addresses = (listener.address, listener.local_address);
        let listener_id = self.add_endpoints(
            &[Via::Connect, Via::Http, Via::Socks5],
            Transport::Tcp,
            addresses,
            ProbePath::Directly,
        );
        self.accept(listener, listener_id, Via::Connect, |context, _, client, caller| async move {
            inbound::http::serve(&context, client, caller).await;
        });
    }

    pub fn add_transparent(&mut self, listener: Listener, reach: ProbePath) {
        let listener_id = self.add_endpoints(
            &[Via::Transparent],
            Transport::Tcp,
            (listener.address, listener.local_address),
            reach,
        );
        self.accept(
            listener,
            listener_id,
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
        reach: ProbePath,
    ) -> io::Result<()> {
        let DnsSockets { clients, probes, probe_tag } = datagrams;
        let udp = Transport::Udp { probe_tag };
        let listener_id = self.add_endpoints(&[Via::Dns], udp, addresses_of(&clients)?, reach);
        for socket in [clients].into_iter().chain(probes) {
            let (names, listener_id, receiver) =
                (self.names.clone(), listener_id.clone(), self.receiver(socket)?);
            self.loops
                .push(Box::pin(async move { names.serve_datagrams(&listener_id, receiver).await }));
        }
        let (names, watcher) = (self.names.clone(), self.watch());
        self.loops.push(Box::pin(async move { names.record_pending_denials(watcher).await }));
        let addresses = (streams.address, streams.local_address);
        let listener_id = self.add_endpoints(&[Via::Dns], Transport::Tcp, addresses, reach);
        self.accept(streams, listener_id, Via::Dns, |_, names, client, caller| async move {
            names.serve_stream(client, caller).await;
        });
        Ok(())
    }

    /// The doors to probe, and the work of serving them, which ends with the drain or the sandbox.
    pub fn open(self) -> (Vec<ProbeEndpoint>, impl Future<Output = ()> + use<>) {
        let Self { endpoints, loops, host, .. } = self;
        // A task for each, so that a flood on one listener leaves the others their own core.
        let mut loops: JoinSet<()> = loops.into_iter().collect();
        let serving = async move {
            while let Some(ended) = loops.join_next().await {
                if let Some(panic) = ended.err().and_then(|error| error.try_into_panic().ok()) {
                    std::panic::resume_unwind(panic);
                }
            }
        };
        (endpoints, host.connections.track_future(serving))
    }

    pub fn add_packet_log(&mut self, socket: Socket) -> io::Result<()> {
        let gate = self.host.context.gate.clone();
        let (listener_id, receiver) =
            (ListenerId::new(self.sandbox.clone()), self.receiver(socket)?);
        self.loops.push(Box::pin(async move {
            inbound::packet_log::record(&gate, &listener_id, receiver).await;
        }));
        Ok(())
    }

    fn receiver(&self, socket: Socket) -> io::Result<DatagramReceiver> {
        DatagramReceiver::new(socket, self.watch())
    }

    fn watch(&self) -> SnapshotWatcher {
        self.host.context.gate.watch_sandbox(self.sandbox.as_ref())
    }

    fn add_endpoints(
        &mut self,
        ways: &[Via],
        transport: Transport,
        (bound, reached_at): (SocketAddr, SocketAddr),
        reach: ProbePath,
    ) -> ListenerId {
        let listener_id = ListenerId::new(self.sandbox.clone());
        let name = self
            .sandbox
            .as_ref()
            .map_or(bound.to_string(), |sandbox| format!("sandbox {}", sandbox.id));
        self.endpoints.extend(ways.iter().map(|&via| ProbeEndpoint {
            via,
            transport,
            name: name.clone(),
            listener_id: listener_id.clone(),
            socket_factory: self.socket_factory.clone(),
            reached_at,
            takes_ipv6: bound.is_ipv6(),
            reach,
        }));
        listener_id
    }

    fn accept<Session>(
        &mut self,
        listener: Listener,
        listener_id: ListenerId,
        via: Via,
        serve: fn(Arc<ProxyContext>, Arc<NameServer>, TcpStream, Arc<Caller>) -> Session,
    ) where
        Session: Future<Output = ()> + Send + 'static,
    {
        let (SharedState { context, connections }, names) = (self.host.clone(), self.names.clone());
        self.loops.push(Box::pin(listener.accept_all(self.watch(), move |client, peer| {
            let caller = context.gate.identify(&listener_id, peer);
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
