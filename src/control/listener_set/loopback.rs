//! The listeners of `sandgate run`, which tell the sandbox's own loopback from the host's.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::future::BoxFuture;
use tokio::net::TcpStream;

use super::{ListenerSet, PodWait};
use crate::authz::{Caller, Gate};
use crate::control::selftest::{ProbePath, Transport};
use crate::inbound::{self, Listener, OwnServers};
use crate::model::{Address, Host, Target, Via};
use crate::netns::loopback::{connect_to_loopback, own_addresses};
use crate::netns::{NetnsListeners, SocketFactory};
use crate::policy::Facts;
use crate::proxy::{ClientSocket, ProxyContext};

/// Connects from sockets in the sandbox's namespace, which cannot reach the host's loopback.
struct SandboxLoopback {
    gate: Arc<Gate>,
    namespace: Arc<dyn SocketFactory>,
}

impl ListenerSet {
    /// Adds the listeners of a sandbox's namespace. The proxy sends a request for one of the
    /// sandbox's own servers back into the sandbox.
    pub fn add_run_listeners(&mut self, listeners: NetnsListeners) -> io::Result<()> {
        let NetnsListeners { proxy, transparent, dns_udp, dns_tcp, packet_log } = listeners;
        let own_servers: Arc<dyn OwnServers> = Arc::new(SandboxLoopback {
            gate: self.shared.context.gate.clone(),
            namespace: self.socket_factory.clone(),
        });
        self.add_plain(
            Listener::from_socket(proxy)?,
            Via::Connect,
            &[Via::Connect, Via::Http, Via::Socks5],
            move |context, client, caller| {
                let own_servers = Some(own_servers.clone());
                async move {
                    inbound::http::serve_with(&context, Box::new(client), caller, own_servers).await
                }
            },
        );
        self.add_redirected(transparent, dns_udp, dns_tcp, packet_log)
    }

    /// Adds a listener in the sandbox that stands for the same port of the host's loopback.
    pub fn add_host_port(&mut self, listener: Listener) {
        let via = Via::Transparent;
        self.add_plain(listener, via, &[via], |context, client, caller| async move {
            inbound::transparent::serve_host_port(&context, client, caller).await;
        });
    }

    /// Adds a listener with no handshake, which the self-test probes directly in each of `protocols`.
    fn add_plain<Handler: Future<Output = ()> + Send + 'static>(
        &mut self,
        listener: Listener,
        via: Via,
        protocols: &[Via],
        serve: impl Fn(Arc<ProxyContext>, ClientSocket, Arc<Caller>) -> Handler + Send + Sync + 'static,
    ) {
        let addresses = (listener.address, listener.local_address);
        let id =
            self.add_endpoints(protocols, Transport::PLAIN_TCP, addresses, ProbePath::Directly);
        self.accept(listener, id, via, PodWait::First, move |context, _, client, caller| {
            serve(context, client, caller)
        });
    }
}

impl OwnServers for SandboxLoopback {
    fn connect<'a>(
        &'a self,
        caller: &'a Caller,
        target: &'a Target,
    ) -> BoxFuture<'a, Option<TcpStream>> {
        Box::pin(async move {
            let addresses = own_addresses(&target.host);
            if caller.is_probe()
                || addresses.is_empty()
                || is_opened_on_host(&self.gate, caller, target)
            {
                return None;
            }
            connect_to_loopback(&self.namespace, &addresses, target.port).await.ok()
        })
    }
}

/// Returns whether a rule opens this port of the host's loopback, under this name.
fn is_opened_on_host(gate: &Gate, caller: &Caller, target: &Target) -> bool {
    let ip = match target.host {
        Host::Ip(ip) if ip.is_unspecified() => return false,
        Host::Ip(ip) => ip,
        Host::Name(_) => IpAddr::from(Ipv4Addr::LOCALHOST),
    };
    let facts = Facts { address: Some(Address::new(ip)), ..Facts::of(target) };
    let policy = gate.policy();
    let profile = policy.profile_named(&caller.sandbox().profile_name(&policy));
    profile.is_some_and(|profile| profile.decide(facts, SystemTime::now()).passes())
}
