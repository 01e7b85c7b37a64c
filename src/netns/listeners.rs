//! Puts the gate's listeners inside a namespace, and leads all its traffic to them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::Socket;

use super::dns_sockets::DnsSockets;
use super::firewall::Ports;
use super::routes::Routes;
use super::socket_factory::{SocketFactory, SocketKind};
use super::{IoContext, firewall};

const DNS_PORT: u16 = 53;

/// Sockets that are bound inside the namespace, for the proxy to serve from outside it.
pub struct NetnsListeners {
    pub proxy: Socket,
    pub transparent: Socket,
    pub dns_udp: DnsSockets,
    pub dns_tcp: Socket,
    /// The packet log, or why the kernel cannot redirect. The namespace is confined either way.
    pub packet_log: io::Result<Socket>,
}

impl NetnsListeners {
    /// With `proxy_port` 0, the proxy takes no port that the sandbox's own servers may want.
    pub fn install(socket_factory: &dyn SocketFactory, proxy_port: u16) -> io::Result<Self> {
        let routes = Routes::of(socket_factory)?;
        routes.raise_loopback()?;
        let (tcp, udp) = (|is_v6| SocketKind::Tcp { is_v6 }, |is_v6| SocketKind::Udp { is_v6 });
        let bind_dns = |kind: fn(bool) -> SocketKind| {
            bind(socket_factory, kind, DNS_PORT).or_else(|_| bind(socket_factory, kind, 0))
        };
        let (proxy, transparent) =
            (bind(socket_factory, tcp, proxy_port)?, bind(socket_factory, tcp, 0)?);
        let (dns_udp, dns_tcp) = (bind_dns(udp)?, bind_dns(tcp)?);

        let ports = Ports {
            transparent: port_of(&transparent)?,
            dns_udp: port_of(&dns_udp)?,
            dns_tcp: port_of(&dns_tcp)?,
        };
        let packet_log = firewall::install(socket_factory, &ports);
        if packet_log.is_ok() {
            routes.capture_everything()?;
        }
        let dns_udp = DnsSockets::new(socket_factory, dns_udp);
        Ok(Self { proxy, transparent, dns_udp, dns_tcp, packet_log })
    }

    /// Takes the rules and routes out again, from a namespace that may get another use.
    pub fn remove(socket_factory: &dyn SocketFactory) -> io::Result<()> {
        Routes::of(socket_factory)?.stop_capturing()?;
        firewall::remove(socket_factory)
    }

    pub fn proxy_port(&self) -> io::Result<u16> {
        port_of(&self.proxy)
    }
}

/// On every address, in both families if the kernel has both. The namespace has only loopback.
fn bind(
    socket_factory: &dyn SocketFactory,
    kind: fn(bool) -> SocketKind,
    port: u16,
) -> io::Result<Socket> {
    let (socket, everywhere): (_, IpAddr) = match socket_factory.socket(kind(true)) {
        Ok(socket) => (socket.set_only_v6(false).map(|()| socket)?, Ipv6Addr::UNSPECIFIED.into()),
        Err(_) => (socket_factory.socket(kind(false))?, Ipv4Addr::UNSPECIFIED.into()),
    };
    if matches!(kind(false), SocketKind::Tcp { .. }) && port != 0 {
        socket.set_reuse_address(true)?;
    }
    socket
        .bind(&SocketAddr::new(everywhere, port).into())
        .context(format_args!("bind port {port} in the sandbox"))?;
    Ok(socket)
}

fn port_of(socket: &Socket) -> io::Result<u16> {
    Ok(socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?.port())
}
