//! Sends a datagram, and reports the reply or the ICMP error that it causes.

use std::io::{
    ErrorKind, IoSliceMut, {self},
};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Instant;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use socket2::SockRef;

use super::TIMEOUT;
use super::deadline::read_by;

/// Datagrams get lost, and Linux sends a peer only one ICMP error a second after a short burst.
const ATTEMPTS: u32 = 4;
const MAX_REPLY_LEN: usize = 4096;

pub enum Outcome {
    Reply(Vec<u8>),
    /// An ICMP error, with its sender if the kernel tells.
    Icmp(Icmp, Option<IpAddr>),
    /// The sandbox's own kernel would not send the datagram.
    NotSent(io::Error),
    Silence,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Icmp {
    PortUnreachable,
    TimeExceeded,
    /// No route, no such host, or prohibited by a firewall.
    Unreachable,
}

pub struct UdpProbe {
    socket: UdpSocket,
    local_ip: IpAddr,
}

impl UdpProbe {
    pub fn to(peer: SocketAddr) -> io::Result<Self> {
        let any: IpAddr = if peer.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind((any, 0))?;
        // Without this option an ICMP error still arrives, but its sender is unknown.
        let _ = match peer {
            SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4RecvErr, &true),
            SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvErr, &true),
        };
        socket.set_nonblocking(true)?;
        socket.connect(peer)?;
        Ok(Self { local_ip: socket.local_addr()?.ip(), socket })
    }

    pub fn local_ip(&self) -> IpAddr {
        self.local_ip
    }

    /// Sets a TTL of 1, so that a router answers with "time exceeded" and does not forward.
    pub fn first_hop_only(self) -> io::Result<Self> {
        match self.local_ip {
            IpAddr::V4(_) => self.socket.set_ttl(1)?,
            IpAddr::V6(_) => SockRef::from(&self.socket).set_unicast_hops_v6(1)?,
        }
        Ok(self)
    }

    pub fn send(&self, payload: &[u8]) -> Outcome {
        let mut reply = vec![0; MAX_REPLY_LEN];
        for attempt in 0..ATTEMPTS {
            match self.socket.send(payload) {
                Ok(_) => {}
                Err(error) if attempt == 0 => return Outcome::NotSent(error),
                // A late ICMP error for the previous attempt is reported by this call.
                Err(error) => return self.icmp_error(&error),
            }
            let deadline = Instant::now() + TIMEOUT / ATTEMPTS;
            match read_by(deadline, &self.socket, || self.socket.recv(&mut reply)) {
                Ok(length) => {
                    reply.truncate(length);
                    return Outcome::Reply(reply);
                }
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                Err(error) => return self.icmp_error(&error),
            }
        }
        Outcome::Silence
    }

    fn icmp_error(&self, error: &io::Error) -> Outcome {
        let (is_time_exceeded, sender) = self.read_error_queue().unwrap_or_default();
        let kind = match error.kind() {
            ErrorKind::ConnectionRefused => Icmp::PortUnreachable,
            _ if is_time_exceeded => Icmp::TimeExceeded,
            _ => Icmp::Unreachable,
        };
        // gVisor's network stack gives the socket's own address as the sender of every error.
        Outcome::Icmp(kind, sender.filter(|ip| *ip != self.local_ip && !ip.is_unspecified()))
    }

    /// Whether the queued error is "time exceeded", and who sent it. See `IP_RECVERR` in ip(7).
    fn read_error_queue(&self) -> Option<(bool, Option<IpAddr>)> {
        const TIME_EXCEEDED_V4: u8 = 11;
        const TIME_EXCEEDED_V6: u8 = 3;
        let mut control = nix::cmsg_space!(libc::sock_extended_err, libc::sockaddr_in6);
        let mut payload = [0; 512];
        let mut buffers = [IoSliceMut::new(&mut payload)];
        let flags = MsgFlags::MSG_ERRQUEUE | MsgFlags::MSG_DONTWAIT;
        let message =
            recvmsg::<()>(self.socket.as_raw_fd(), &mut buffers, Some(&mut control), flags).ok()?;
        message.cmsgs().ok()?.find_map(|control| match control {
            ControlMessageOwned::Ipv4RecvErr(error, sender) => Some((
                error.ee_type == TIME_EXCEEDED_V4,
                sender.map(|sender| sender.sin_addr.s_addr.to_ne_bytes().into()),
            )),
            ControlMessageOwned::Ipv6RecvErr(error, sender) => Some((
                error.ee_type == TIME_EXCEEDED_V6,
                sender.map(|sender| sender.sin6_addr.s6_addr.into()),
            )),
            _ => None,
        })
    }
}
