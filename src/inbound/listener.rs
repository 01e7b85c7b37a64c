//! A TCP listener that outlasts a shortage of descriptors.

use std::io::{
    ErrorKind, {self},
};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};

use super::descriptors::SpareDescriptors;
use crate::authz::SnapshotWatcher;
use crate::control::Error;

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
        Self::try_bind(address, is_v6_only).map_err(|error| unavailable(address, &error, flag))
    }

    /// A listener, and a UDP socket at the same address.
    pub fn bind_with_udp(address: SocketAddr, flag: &str) -> Result<(Self, Socket), Error> {
        let listener = Self::bind(address, &[], flag)?;
        let bind = || {
            let socket = Socket::new(Domain::for_address(listener.address), Type::DGRAM, None)?;
            if listener.address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            socket.bind(&listener.address.into()).map(|()| socket)
        };
        let datagrams = bind().map_err(|error| unavailable(address, &error, flag))?;
        Ok((listener, datagrams))
    }

    pub fn on_loopback() -> io::Result<Self> {
        Self::try_bind((Ipv4Addr::LOCALHOST, 0).into(), false)
    }

    fn try_bind(address: SocketAddr, is_v6_only: bool) -> io::Result<Self> {
        let socket = match Socket::new(Domain::for_address(address), Type::STREAM, None) {
            // Where the kernel has no IPv6, every address is every IPv4 address.
            Err(error)
                if error.raw_os_error() == Some(libc::EAFNOSUPPORT)
                    && address.ip() == Ipv6Addr::UNSPECIFIED =>
            {
                return Self::try_bind((Ipv4Addr::UNSPECIFIED, address.port()).into(), false);
            }
            socket => socket?,
        };
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(is_v6_only)?;
        }
        socket.bind(&address.into())?;
        Self::over(socket)
    }

    /// Listens on a socket that is bound already.
    pub fn over(socket: Socket) -> io::Result<Self> {
        // Accepted sockets inherit it, which saves a call on each.
        socket.set_tcp_nodelay(true)?;
        socket.set_nonblocking(true)?;
        socket.listen(BACKLOG)?;
        let (address, local_address) = addresses_of(&socket)?;
        Ok(Self { socket: TcpListener::from_std(socket.into())?, address, local_address })
    }

    /// Hands on each client until the drain, and then those that closing would reset.
    pub async fn accept_all(
        self,
        mut watcher: SnapshotWatcher,
        serve: impl Fn(TcpStream, SocketAddr),
    ) {
        let accept_all = async {
            loop {
                let (stream, peer) = self.accept().await;
                serve(stream, peer);
            }
        };
        tokio::select! {
            biased;
            () = watcher.until_draining() => {}
            () = accept_all => {}
        }
        self.into_backlog().for_each(|(stream, peer)| serve(stream, peer));
    }

    pub async fn accept(&self) -> (TcpStream, SocketAddr) {
        self.accept_using(&mut SpareDescriptors::default()).await
    }

    pub async fn accept_using(&self, spares: &mut SpareDescriptors) -> (TcpStream, SocketAddr) {
        loop {
            match self.socket.accept().await {
                Ok(accepted) => return accepted,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error)
                    if error.raw_os_error() == Some(libc::EMFILE)
                        && self.has_client()
                        && spares.release() => {}
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    /// With no descriptor free, `accept` fails whether or not anyone is waiting.
    fn has_client(&self) -> bool {
        poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    fn into_backlog(self) -> impl Iterator<Item = (TcpStream, SocketAddr)> {
        let socket = self.socket.into_std().ok();
        let waiting = std::iter::from_fn(move || {
            let (stream, peer) = socket.as_ref()?.accept().ok()?;
            stream.set_nonblocking(true).ok()?;
            Some((TcpStream::from_std(stream).ok()?, peer))
        });
        waiting.take(BACKLOG as usize)
    }
}

fn unavailable(address: SocketAddr, error: &io::Error, flag: &str) -> Error {
    Error::Setup(format!("cannot listen on {address}: {error}: choose another with {flag}"))
}

/// Where a socket is bound, and where its own namespace reaches it.
pub fn addresses_of(socket: &Socket) -> io::Result<(SocketAddr, SocketAddr)> {
    let address = socket.local_addr()?.as_socket().ok_or(ErrorKind::InvalidInput)?;
    let local = match address.ip() {
        ip if !ip.is_unspecified() => return Ok((address, address)),
        ip if ip.is_ipv6() && socket.only_v6()? => IpAddr::from(Ipv6Addr::LOCALHOST),
        _ => Ipv4Addr::LOCALHOST.into(),
    };
    Ok((address, (local, address.port()).into()))
}
