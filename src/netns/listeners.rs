//! Binds the proxy's sockets inside a sandbox's namespace, and redirects all its traffic to them.
//!
//! `run` and the sandbox manager both use this, and then serve the sockets from outside.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::Socket;

use super::IoContext;
use super::dns_sockets::DnsSockets;
use super::routes::Routes;
use super::sandbox_ruleset::{self, Ports};
use super::socket_factory::{SocketFactory, SocketKind};

const DNS_PORT: u16 = 53;

/// Sockets that are bound inside the namespace, for the proxy to serve from outside it.
pub struct NetnsListeners {
    pub proxy: Socket,
    pub transparent: Socket,
    pub dns_udp: DnsSockets,
    pub dns_tcp: Socket,
    /// The socket on which the kernel reports dropped UDP, or the error that kept the redirect rules
    /// from being installed. The sandbox is confined either way, because it has only a loopback.
    pub packet_log: io::Result<Socket>,
}

impl NetnsListeners {
    /// Binds the sockets and installs the rules. A `proxy_port` of 0 picks a free port, which avoids
    /// conflicts with the sandbox's own servers.
    pub fn install(socket_factory: &dyn SocketFactory, proxy_port: u16) -> io::Result<Self> {
        let routes = Routes::of(socket_factory)?;
        routes.set_loopback_up()?;
        let tcp = |is_v6| SocketKind::Tcp { is_v6 };
        let udp = |is_v6| SocketKind::Udp { is_v6 };
        let bind_dns = |kind: fn(bool) -> SocketKind| {
            bind(socket_factory, kind, DNS_PORT).or_else(|_| bind(socket_factory, kind, 0))
        };
        let proxy = bind(socket_factory, tcp, proxy_port)?;
        let transparent = bind(socket_factory, tcp, 0)?;
        let dns_udp = bind_dns(udp)?;
        let dns_tcp = bind_dns(tcp)?;

        let ports = Ports {
            transparent: port_of(&transparent)?,
            dns_udp: port_of(&dns_udp)?,
            dns_tcp: port_of(&dns_tcp)?,
        };
        let packet_log = sandbox_ruleset::install(socket_factory, &ports);
        if packet_log.is_ok() {
            routes.add_catch_all_routes()?;
        }
        let dns_udp = DnsSockets::new(socket_factory, dns_udp);
        Ok(Self { proxy, transparent, dns_udp, dns_tcp, packet_log })
    }

    /// Removes the rules and routes, so that the namespace can be used for something else.
    pub fn remove(socket_factory: &dyn SocketFactory) -> io::Result<()> {
        Routes::of(socket_factory)?.remove_catch_all_routes()?;
        sandbox_ruleset::remove(socket_factory)
    }

    pub fn proxy_port(&self) -> io::Result<u16> {
        port_of(&self.proxy)
    }
}

/// Binds to every address, in both families if the kernel has IPv6. That exposes nothing, because
/// the namespace has only a loopback.
fn bind(
    socket_factory: &dyn SocketFactory,
    kind: fn(bool) -> SocketKind,
    port: u16,
) -> io::Result<Socket> {
    let (socket, any_address): (_, IpAddr) = match socket_factory.socket(kind(true)) {
        Ok(socket) => {
            socket.set_only_v6(false)?;
            (socket, Ipv6Addr::UNSPECIFIED.into())
        }
        Err(_) => (socket_factory.socket(kind(false))?, Ipv4Addr::UNSPECIFIED.into()),
    };
    if matches!(kind(false), SocketKind::Tcp { .. }) && port != 0 {
        socket.set_reuse_address(true)?;
    }
    socket
        .bind(&SocketAddr::new(any_address, port).into())
        .context(format_args!("bind port {port} in the sandbox"))?;
    Ok(socket)
}

fn port_of(socket: &Socket) -> io::Result<u16> {
    Ok(socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?.port())
}
