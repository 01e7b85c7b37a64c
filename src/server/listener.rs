//! A TCP listener that outlasts a shortage of descriptors.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};

use super::Error;

const BACKLOG: i32 = 4096;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
    /// Where this machine reaches it, which differs if it listens on every address.
    pub local_address: SocketAddr,
}

impl Listener {
    /// `[::]` takes IPv4 too, unless one of its `siblings` does on that port.
    pub fn bind(address: SocketAddr, siblings: &[SocketAddr], flag: &str) -> Result<Self, Error> {
        let is_v6_only =
            siblings.iter().any(|other| other.is_ipv4() && other.port() == address.port());
        Self::try_bind(address, is_v6_only).map_err(|error| {
            Error::Setup(format!("cannot listen on {address}: {error}: choose another with {flag}"))
        })
    }

    pub fn on_loopback() -> io::Result<Self> {
        Self::try_bind((Ipv4Addr::LOCALHOST, 0).into(), false)
    }

    fn try_bind(address: SocketAddr, is_v6_only: bool) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        // Accepted sockets inherit it, which saves a call on each.
        socket.set_tcp_nodelay(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(is_v6_only)?;
        }
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let socket = TcpListener::from_std(socket.into())?;
        let address = socket.local_addr()?;
        let mut local_address = address;
        if address.ip().is_unspecified() {
            let takes_v4 = address.is_ipv4() || !is_v6_only;
            local_address.set_ip(if takes_v4 {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        Ok(Self { socket, address, local_address })
    }

    pub async fn accept(&self) -> (TcpStream, SocketAddr) {
        loop {
            match self.socket.accept().await {
                Ok(accepted) => return accepted,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    /// Closes, and yields the clients that had connected already, which closing would reset.
    pub fn into_backlog(self) -> impl Iterator<Item = (TcpStream, SocketAddr)> {
        let socket = self.socket.into_std().ok();
        let waiting = std::iter::from_fn(move || {
            let (stream, peer) = socket.as_ref()?.accept().ok()?;
            stream.set_nonblocking(true).ok()?;
            Some((TcpStream::from_std(stream).ok()?, peer))
        });
        waiting.take(BACKLOG as usize)
    }
}
