//! The listeners of one network namespace, which is either this machine's or a sandbox's.
//!
//! Each listener gets an accept loop that identifies clients and spawns their handlers from `inbound`.
//! It also gets a `ProbeEndpoint`, so that the self-test covers it.

mod loopback;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use socket2::Socket;
use tokio::task::JoinSet;
use tokio_util::task::TaskTracker;

use super::blocking;
use super::duty::Duty;
use super::listener_sockets::{OpenSockets, SocketRole};
use super::selftest::{ProbeEndpoint, ProbePath, Transport};
use crate::authz::{Caller, ListenerId, Sandbox, SnapshotWatcher};
use crate::inbound;
use crate::inbound::dns::{NameServer, Queue, ReservedQueues};
use crate::inbound::handshake::{Handshakes, wait_for_pod};
use crate::inbound::packet_log::{record_gateway, record_sandbox};
use crate::inbound::{DatagramReceiver, Listener, addresses_of};
use crate::model::Via;
use crate::netns::{DnsSockets, NetnsListeners, PacketLog, SocketFactory};
use crate::proxy::{ClientSocket, ProxyContext, refuse_immediately};

/// What all the listeners of a proxy share.
#[derive(Clone)]
pub struct SharedState {
    pub context: Arc<ProxyContext>,
    pub connections: TaskTracker,
    pub duty: Duty,
}

pub struct ListenerSet {
    shared: SharedState,
    /// If this is set, every client of these listeners is this sandbox.
    sandbox: Option<Arc<Sandbox>>,
    socket_factory: Arc<dyn SocketFactory>,
    name_server: Arc<NameServer>,
    endpoints: Vec<ProbeEndpoint>,
    loops: Vec<BoxFuture<'static, ()>>,
    pub sockets: OpenSockets,
}

/// When a client that may be a new pod waits for that pod to be reported.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PodWait {
    First,
    /// The handler waits, because a PROXY header can change the client's address.
    InHandler,
}

impl ListenerSet {
    pub fn new(
        shared: SharedState,
        sandbox: Option<Arc<Sandbox>>,
        socket_factory: Arc<dyn SocketFactory>,
    ) -> Self {
        let name_server = Arc::new(NameServer::new(shared.context.gate.clone()));
        Self {
            shared,
            sandbox,
            socket_factory,
            name_server,
            endpoints: Vec::new(),
            loops: Vec::new(),
            sockets: OpenSockets::default(),
        }
    }

    /// Adds all the listeners of a sandbox's namespace.
    pub fn add_netns_listeners(&mut self, listeners: NetnsListeners) -> io::Result<()> {
        let NetnsListeners { proxy, transparent, dns_udp, dns_tcp, packet_log } = listeners;
        self.add_proxy(Listener::from_socket(proxy)?, Handshakes::default());
        self.add_redirected(transparent, dns_udp, dns_tcp, packet_log)
    }

    /// Adds the listeners to which a sandbox's firewall redirects, if it could be installed.
    fn add_redirected(
        &mut self,
        transparent: Socket,
        dns_udp: DnsSockets,
        dns_tcp: Socket,
        packet_log: io::Result<Socket>,
    ) -> io::Result<()> {
        let path = if packet_log.is_ok() { ProbePath::ByRedirection } else { ProbePath::Directly };
        self.add_dns(dns_udp, Listener::from_socket(dns_tcp)?, path)?;
        if let Ok(packet_log) = packet_log {
            self.add_transparent(Listener::from_socket(transparent)?, path);
            self.add_packet_log(PacketLog { socket: packet_log, counters: None })?;
        }
        Ok(())
    }

    pub fn add_proxy(&mut self, listener: Listener, handshakes: Handshakes) {
        let role = if handshakes.tls.is_some() { SocketRole::Tls } else { SocketRole::Proxy };
        self.sockets.add(role, listener.socket.clone());
        let transport = Transport::Tcp {
            has_proxy_header: !handshakes.balancers.is_empty(),
            has_tls: handshakes.tls.is_some(),
        };
        let listener_id = self.add_endpoints(
            &[Via::Connect, Via::Http, Via::Socks5],
            transport,
            (listener.address, listener.local_address),
            ProbePath::Directly,
        );
        if handshakes.is_empty() {
            return self.accept(
                listener,
                listener_id,
                Via::Connect,
                PodWait::First,
                |context, _, client, caller| async move {
                    inbound::http::serve(&context, Box::new(client), caller).await;
                },
            );
        }
        let shared = Arc::new((handshakes, listener_id.clone()));
        self.accept(
            listener,
            listener_id,
            Via::Connect,
            PodWait::InHandler,
            move |context, _, client, caller| {
                let shared = shared.clone();
                async move { shared.0.serve(&context, &shared.1, client, caller).await }
            },
        );
    }

    pub fn add_transparent(&mut self, listener: Listener, path: ProbePath) {
        self.sockets.add(SocketRole::Transparent, listener.socket.clone());
        let listener_id = self.add_endpoints(
            &[Via::Transparent],
            Transport::PLAIN_TCP,
            (listener.address, listener.local_address),
            path,
        );
        self.accept(
            listener,
            listener_id,
            Via::Transparent,
            PodWait::First,
            |context, _, client, caller| async move {
                inbound::transparent::serve(&context, client, caller).await;
            },
        );
    }

    pub fn add_dns(
        &mut self,
        datagrams: DnsSockets,
        streams: Listener,
        path: ProbePath,
    ) -> io::Result<()> {
        let DnsSockets { clients, reserved, steering, probes, probe_tag } = datagrams;
        self.sockets.probe_tag = Some(probe_tag);
        self.sockets.add(SocketRole::DnsStream, streams.socket.clone());
        let addresses = addresses_of(clients.first().ok_or(io::ErrorKind::InvalidInput)?)?;
        let listener_id =
            self.add_endpoints(&[Via::Dns], Transport::Udp { probe_tag }, addresses, path);
        let queues = ReservedQueues::new(reserved.len(), move |sources| {
            steering.as_ref().ok_or(io::ErrorKind::Unsupported)?.reserve(sources)
        });
        let is_private = self.sandbox.is_some();
        let clients = clients.into_iter().map(|socket| {
            (socket, if is_private { Queue::Private } else { Queue::Shared(queues.clone()) })
        });
        let reserved = reserved.into_iter().enumerate();
        let reserved =
            reserved.map(|(index, socket)| (socket, Queue::Reserved(queues.clone(), index)));
        let probes = probes.map(|socket| (socket, Queue::Probes));
        for (socket, queue) in clients.chain(reserved).chain(probes) {
            let role = match queue {
                Queue::Private | Queue::Shared(_) => SocketRole::DnsClients,
                Queue::Reserved(..) => SocketRole::DnsReserved,
                Queue::Probes => SocketRole::DnsProbes,
            };
            let (name_server, listener_id, receiver) =
                (self.name_server.clone(), listener_id.clone(), self.receiver(socket, role)?);
            self.loops.push(Box::pin(async move {
                name_server.serve_datagrams(&listener_id, receiver(), queue).await
            }));
        }
        let (name_server, watcher) = (self.name_server.clone(), self.watch());
        self.loops.push(Box::pin(async move { name_server.record_pending_denials(watcher).await }));
        let addresses = (streams.address, streams.local_address);
        let listener_id = self.add_endpoints(&[Via::Dns], Transport::PLAIN_TCP, addresses, path);
        self.accept(
            streams,
            listener_id,
            Via::Dns,
            PodWait::First,
            |_, name_server, client, caller| async move {
                name_server.serve_stream(client, caller).await;
            },
        );
        Ok(())
    }

    /// Starts the accept loops. Returns the endpoints to probe, and a future that finishes when the
    /// proxy drains or the sandbox ends.
    pub fn start(self) -> (Vec<ProbeEndpoint>, impl Future<Output = ()> + use<>) {
        let Self { endpoints, loops, shared, .. } = self;
        // Each loop has its own task, so that a flood on one listener does not starve the others.
        let when_started = |task: BoxFuture<'static, ()>| {
            let duty = shared.duty.clone();
            async move {
                duty.until_started().await;
                task.await;
            }
        };
        let mut loops: JoinSet<()> = loops.into_iter().map(when_started).collect();
        let serving = async move {
            while let Some(ended) = loops.join_next().await {
                if let Some(panic) = ended.err().and_then(|error| error.try_into_panic().ok()) {
                    std::panic::resume_unwind(panic);
                }
            }
        };
        (endpoints, shared.connections.track_future(serving))
    }

    pub fn add_packet_log(&mut self, log: PacketLog) -> io::Result<()> {
        let gate = self.shared.context.gate.clone();
        let (listener_id, receiver) = (
            ListenerId::new(self.sandbox.clone()),
            self.receiver(log.socket, SocketRole::PacketLog)?,
        );
        let is_inherited = self.shared.duty.is_standby();
        self.loops.push(match log.counters.map(Arc::new) {
            None => Box::pin(async move { record_sandbox(&gate, &listener_id, receiver()).await }),
            Some(counters) => Box::pin(async move {
                let read_counters = move || {
                    let counters = counters.clone();
                    blocking(move || counters.read())
                };
                record_gateway(&gate, &listener_id, receiver(), read_counters, is_inherited).await;
            }),
        });
        Ok(())
    }

    /// Call the result when the socket is first read. An inherited socket's drops until then are
    /// counted by the previous process.
    fn receiver(
        &mut self,
        socket: Socket,
        role: SocketRole,
    ) -> io::Result<impl FnOnce() -> DatagramReceiver + use<>> {
        let mut receiver = DatagramReceiver::new(socket, self.watch())?;
        self.sockets.add(role, receiver.socket.clone());
        let is_inherited = self.shared.duty.is_standby();
        Ok(move || {
            if is_inherited {
                receiver.skip_drops();
            }
            receiver
        })
    }

    fn watch(&self) -> SnapshotWatcher {
        self.shared.context.gate.watch_sandbox(self.sandbox.as_ref())
    }

    fn add_endpoints(
        &mut self,
        protocols: &[Via],
        transport: Transport,
        (bound, reached_at): (SocketAddr, SocketAddr),
        path: ProbePath,
    ) -> ListenerId {
        let listener_id = ListenerId::new(self.sandbox.clone());
        let name = self
            .sandbox
            .as_ref()
            .map_or(bound.to_string(), |sandbox| format!("sandbox {}", sandbox.id));
        self.endpoints.extend(protocols.iter().map(|&via| ProbeEndpoint {
            via,
            transport,
            name: name.clone(),
            listener_id: listener_id.clone(),
            socket_factory: self.socket_factory.clone(),
            reached_at,
            takes_ipv6: bound.is_ipv6(),
            path,
        }));
        listener_id
    }

    fn accept<Handler>(
        &mut self,
        listener: Listener,
        listener_id: ListenerId,
        via: Via,
        pod_wait: PodWait,
        serve: impl Fn(Arc<ProxyContext>, Arc<NameServer>, ClientSocket, Arc<Caller>) -> Handler
        + Send
        + Sync
        + 'static,
    ) where
        Handler: Future<Output = ()> + Send + 'static,
    {
        let (SharedState { context, connections, .. }, name_server) =
            (self.shared.clone(), self.name_server.clone());
        let serve = Arc::new(serve);
        self.loops.push(Box::pin(listener.accept_all(self.watch(), move |client, peer| {
            let caller = context.gate.identify(&listener_id, peer);
            let guard = match context.gate.acquire_connection(&caller, via) {
                Ok(guard) => guard,
                Err(refusal) => return refuse_immediately(&client, &refusal),
            };
            let client = ClientSocket::new(client, guard, caller.clone(), via);
            let (context, name_server) = (context.clone(), name_server.clone());
            if pod_wait == PodWait::InHandler || !context.gate.should_wait_for_pod(&caller) {
                connections.spawn(serve(context, name_server, client, caller));
                return;
            }
            let serve = serve.clone();
            connections.spawn(async move {
                if let Some(caller) = wait_for_pod(&context.gate, &client, caller).await {
                    Box::pin(serve(context, name_server, client, caller)).await;
                }
            });
        })));
    }
}
