//! A datagram socket that is read until the drain, and then to its end.

use std::io;
use std::net::SocketAddr;

use rustix::net::{RecvFlags, SendFlags, recvfrom, sendto};
use socket2::Socket;
use tokio::io::Interest;
use tokio::net::UdpSocket;

use crate::gate::Bulletin;

const MAX_DATAGRAM_LEN: usize = 8192;

pub struct Mailbox {
    /// It may be a netlink socket: tokio only waits on it.
    socket: UdpSocket,
    bulletin: Bulletin,
}

impl Mailbox {
    pub fn new(socket: Socket, bulletin: Bulletin) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket: UdpSocket::from_std(socket.into())?, bulletin })
    }

    /// The next datagram, and its sender if that has an IP address.
    pub async fn next(&mut self) -> Option<(Vec<u8>, Option<SocketAddr>)> {
        let receive = || {
            let mut buffer = [0; MAX_DATAGRAM_LEN];
            let (length, _, sender) = recvfrom(&self.socket, &mut buffer, RecvFlags::DONTWAIT)?;
            Ok((buffer[..length].to_vec(), sender.and_then(|sender| sender.try_into().ok())))
        };
        loop {
            let received = tokio::select! {
                biased;
                // What a command sent with its last breath is still an attempt.
                () = self.bulletin.until_draining() => receive(),
                received = self.socket.async_io(Interest::READABLE | Interest::ERROR, receive) => received,
            };
            // A flood must leave the thread to others, in a drain too.
            tokio::task::coop::consume_budget().await;
            match received {
                Ok(datagram) => return Some(datagram),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
                // An overrun is reported once, and the socket goes on.
                Err(_) => {}
            }
        }
    }

    /// Like any datagram, a reply may be lost.
    pub fn reply(&self, datagram: &[u8], to: SocketAddr) {
        let _ = sendto(&self.socket, datagram, SendFlags::DONTWAIT, &to);
    }
}
