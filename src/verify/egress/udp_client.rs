//! A blocking UDP client for probes. It sends a datagram, and returns the reply or the ICMP error
//! that comes back, with the error's sender.

use std::io::{self, ErrorKind, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Instant;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use rustix::net::sockopt::set_ipv6_unicast_hops;

use super::deadline::{PROBE_TIMEOUT, read_with_deadline};

/// A probe is repeated because datagrams get lost, and because Linux sends a peer only one ICMP
/// error per second after a short burst.
const ATTEMPTS: u32 = 4;
const MAX_REPLY_LEN: usize = 4096;

pub enum UdpOutcome {
    Reply(Vec<u8>),
    /// An ICMP error, with its sender's address if the kernel reports it.
    Icmp(IcmpError, Option<IpAddr>),
    /// The sandbox's own kernel refused to send the datagram.
    NotSent(io::Error),
    TimedOut,
}

impl UdpOutcome {
    pub fn is_port_unreachable(&self) -> bool {
        matches!(self, Self::Icmp(IcmpError::PortUnreachable, _))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IcmpError {
    PortUnreachable,
    TimeExceeded,
    /// The network or host is unreachable, or a firewall prohibits the datagram.
    Unreachable,
}

/// An entry of a socket's error queue. See `IP_RECVERR` in ip(7).
#[derive(Default)]
struct QueuedError {
    is_time_exceeded: bool,
    sender: Option<IpAddr>,
}

pub struct UdpProbe {
    socket: UdpSocket,
    local_ip: IpAddr,
}

impl UdpProbe {
    pub fn connect(peer: SocketAddr) -> io::Result<Self> {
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
            IpAddr::V6(_) => set_ipv6_unicast_hops(&self.socket, Some(1))?,
        }
        Ok(self)
    }

    pub fn send(&self, payload: &[u8]) -> UdpOutcome {
        let mut reply = vec![0; MAX_REPLY_LEN];
        for attempt in 0..ATTEMPTS {
            match self.socket.send(payload) {
                Ok(_) => {}
                Err(error) if attempt == 0 => return UdpOutcome::NotSent(error),
                // A late ICMP error for the previous attempt is reported by this call.
                Err(error) => return self.icmp_error(&error),
            }
            let deadline = Instant::now() + PROBE_TIMEOUT / ATTEMPTS;
            match read_with_deadline(deadline, &self.socket, || self.socket.recv(&mut reply)) {
                Ok(length) => {
                    reply.truncate(length);
                    return UdpOutcome::Reply(reply);
                }
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                Err(error) => return self.icmp_error(&error),
            }
        }
        UdpOutcome::TimedOut
    }

    fn icmp_error(&self, error: &io::Error) -> UdpOutcome {
        let QueuedError { is_time_exceeded, sender } = self.read_error_queue().unwrap_or_default();
        let kind = match error.kind() {
            ErrorKind::ConnectionRefused => IcmpError::PortUnreachable,
            _ if is_time_exceeded => IcmpError::TimeExceeded,
            _ => IcmpError::Unreachable,
        };
        // gVisor's network stack gives the socket's own address as the sender of every error.
        UdpOutcome::Icmp(kind, sender.filter(|ip| *ip != self.local_ip && !ip.is_unspecified()))
    }

    fn read_error_queue(&self) -> Option<QueuedError> {
        const TIME_EXCEEDED_V4: u8 = 11;
        const TIME_EXCEEDED_V6: u8 = 3;
        let mut control = nix::cmsg_space!(libc::sock_extended_err, libc::sockaddr_in6);
        let mut payload = [0; 512];
        let mut buffers = [IoSliceMut::new(&mut payload)];
        let flags = MsgFlags::MSG_ERRQUEUE | MsgFlags::MSG_DONTWAIT;
        let message =
            recvmsg::<()>(self.socket.as_raw_fd(), &mut buffers, Some(&mut control), flags).ok()?;
        message.cmsgs().ok()?.find_map(|control| match control {
            ControlMessageOwned::Ipv4RecvErr(error, sender) => Some(QueuedError {
                is_time_exceeded: error.ee_type == TIME_EXCEEDED_V4,
                sender: sender.map(|sender| sender.sin_addr.s_addr.to_ne_bytes().into()),
            }),
            ControlMessageOwned::Ipv6RecvErr(error, sender) => Some(QueuedError {
                is_time_exceeded: error.ee_type == TIME_EXCEEDED_V6,
                sender: sender.map(|sender| sender.sin6_addr.s6_addr.into()),
            }),
            _ => None,
        })
    }
}
