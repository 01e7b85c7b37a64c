//! Receives datagrams until the proxy drains, and replies from the address that each was sent to.
//!
//! A socket that is bound to every address would otherwise reply from whichever address the route
//! prefers. Connection tracking would not match that reply to the redirected query, and the client
//! would discard it.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use nix::sys::socket::sockopt::{Ipv4PacketInfo, Ipv6RecvPacketInfo};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt,
};
use socket2::Socket;
use tokio::io::Interest;
use tokio::net::UdpSocket;

use crate::authz::SnapshotWatcher;

const MAX_DATAGRAM_LEN: usize = 8192;

pub struct DatagramReceiver {
    /// This may also be a netlink socket, because tokio is only used to wait for readiness.
    socket: UdpSocket,
    watcher: SnapshotWatcher,
}

pub struct Datagram {
    pub payload: Vec<u8>,
    /// A netlink datagram has no sender.
    pub sender: Option<SocketAddr>,
    destination: Option<Destination>,
}

/// The local address that a datagram arrived at. A dual-stack socket reports IPv4 in IPv6 form.
enum Destination {
    V4(libc::in_pktinfo),
    V6(libc::in6_pktinfo),
}

impl DatagramReceiver {
    pub fn new(socket: Socket, watcher: SnapshotWatcher) -> io::Result<Self> {
        match socket.local_addr()?.as_socket() {
            Some(SocketAddr::V4(_)) => setsockopt(&socket, Ipv4PacketInfo, &true)?,
            Some(SocketAddr::V6(_)) => setsockopt(&socket, Ipv6RecvPacketInfo, &true)?,
            None => {}
        }
        socket.set_nonblocking(true)?;
        Ok(Self { socket: UdpSocket::from_std(socket.into())?, watcher })
    }

    /// Returns `None` once the proxy drains and the socket is empty.
    pub async fn next(&mut self) -> Option<Datagram> {
        let receive = || receive(&self.socket);
        loop {
            let received = tokio::select! {
                biased;
                // What a command sent just before it exited must still be recorded.
                () = self.watcher.until_draining() => receive(),
                received = self.socket.async_io(Interest::READABLE | Interest::ERROR, receive) => received,
            };
            // Other tasks must get to run during a flood, also while the proxy drains.
            tokio::task::coop::consume_budget().await;
            match received {
                Ok(datagram) => return Some(datagram),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
                // The kernel reports an overrun once, and the socket goes on working.
                Err(_) => {}
            }
        }
    }

    /// Errors are ignored because, like any datagram, a reply may be lost.
    pub fn reply(&self, to: &Datagram, payload: &[u8]) {
        let source = to.destination.as_ref().map(|destination| match destination {
            Destination::V4(info) => ControlMessage::Ipv4PacketInfo(info),
            Destination::V6(info) => ControlMessage::Ipv6PacketInfo(info),
        });
        let _ = sendmsg(
            self.socket.as_raw_fd(),
            &[IoSlice::new(payload)],
            source.as_slice(),
            MsgFlags::MSG_DONTWAIT,
            to.sender.map(SockaddrStorage::from).as_ref(),
        );
    }
}

fn receive(socket: &UdpSocket) -> io::Result<Datagram> {
    let (mut buffer, mut control) = ([0; MAX_DATAGRAM_LEN], nix::cmsg_space!(libc::in6_pktinfo));
    let mut slices = [IoSliceMut::new(&mut buffer)];
    let message = recvmsg::<SockaddrStorage>(
        socket.as_raw_fd(),
        &mut slices,
        Some(&mut control),
        MsgFlags::MSG_DONTWAIT,
    )?;
    // The interface is cleared so that the routing table chooses the one for the reply.
    let destination = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::Ipv4PacketInfo(info) => {
            Some(Destination::V4(libc::in_pktinfo { ipi_ifindex: 0, ..info }))
        }
        ControlMessageOwned::Ipv6PacketInfo(info) => {
            let is_link_local =
                std::net::Ipv6Addr::from(info.ipi6_addr.s6_addr).is_unicast_link_local();
            let ipi6_ifindex = if is_link_local { info.ipi6_ifindex } else { 0 };
            Some(Destination::V6(libc::in6_pktinfo { ipi6_ifindex, ..info }))
        }
        _ => None,
    });
    let sender = message.address.and_then(|address| {
        let v4 = address.as_sockaddr_in().map(|&v4| v4.into());
        v4.or(address.as_sockaddr_in6().map(|&v6| v6.into()))
    });
    let length = message.bytes;
    Ok(Datagram { payload: buffer[..length].to_vec(), sender, destination })
}
