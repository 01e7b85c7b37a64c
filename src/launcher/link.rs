//! The proxy's side of the launcher.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::Access;
use super::channel::{Channel, readable};
use crate::netns::{CurrentNamespace, SocketFactory, SocketKind};

pub struct MonitorClient {
    pub(super) monitor: Mutex<Channel>,
    /// Reaches its end when the command and all its children have gone.
    pub lifeline: OwnedFd,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Socket(SocketKind),
    Start(Access),
}

impl MonitorClient {
    /// Whether the keeper has hung up. It never speaks unasked.
    pub fn is_broken(&self) -> bool {
        readable(&[self.monitor.lock().as_fd()], Some(Duration::ZERO))
            .is_ok_and(|is_ready| is_ready[0])
    }

    /// Lets the command start.
    pub fn start(&self, access: Access) -> io::Result<()> {
        self.monitor.lock().send(&Request::Start(access), None)
    }
}

impl SocketFactory for MonitorClient {
    fn socket(&self, kind: SocketKind) -> io::Result<Socket> {
        let monitor = self.monitor.lock();
        monitor.send(&Request::Socket(kind), None)?;
        match monitor.receive()? {
            (_, Some(socket)) => Ok(socket.into()),
            (Some(code), None) => Err(io::Error::from_raw_os_error(code)),
            (None, None) => Err(io::Error::other("no descriptor is free")),
        }
    }
}

/// The keeper's answer to `Request::Socket`: the socket, or the error's number.
pub(super) fn lend_socket(proxy: &Channel, kind: SocketKind) -> io::Result<()> {
    match CurrentNamespace.socket(kind) {
        Ok(socket) => proxy.send(&None::<i32>, Some(socket.as_fd())),
        Err(error) => proxy.send(&error.raw_os_error(), None),
    }
}
