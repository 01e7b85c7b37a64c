//! The proxy's end of its channel to the monitor.
//!
//! A socket belongs to the network namespace in which it was created. The proxy is outside the
//! sandbox's namespace, so it asks the monitor for each socket that it needs in there.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use parking_lot::Mutex;
use socket2::Socket;

use super::channel::{Channel, ProxyInfo, ProxyMessage, SocketReply, wait_readable};
use crate::netns::{SocketFactory, SocketKind};

pub struct MonitorClient {
    /// The lock is held from a request until its reply, so that replies cannot be mixed up.
    channel: Mutex<Channel>,
    /// A pipe that reaches end of file once every process in the sandbox has exited.
    pub(super) shutdown_pipe: OwnedFd,
}

impl MonitorClient {
    pub(super) fn new(channel: Channel, shutdown_pipe: OwnedFd) -> Self {
        Self { channel: Mutex::new(channel), shutdown_pipe }
    }

    /// Returns whether the monitor has closed the channel. The monitor sends nothing but replies,
    /// so a channel that is readable between requests is closed.
    pub(super) fn is_disconnected(&self) -> bool {
        wait_readable(&[self.channel.lock().as_fd()], Some(Duration::ZERO))
            .is_ok_and(|is_readable| is_readable[0])
    }

    pub(super) fn start_command(&self, proxy: ProxyInfo) -> io::Result<()> {
        self.channel.lock().send(&ProxyMessage::StartCommand(proxy), None)
    }
}

impl SocketFactory for MonitorClient {
    fn socket(&self, kind: SocketKind) -> io::Result<Socket> {
        let channel = self.channel.lock();
        channel.send(&ProxyMessage::CreateSocket(kind), None)?;
        let (reply, socket) = channel.receive::<SocketReply>()?;
        match (socket, reply.errno) {
            (Some(socket), _) => Ok(socket.into()),
            (None, Some(errno)) => Err(io::Error::from_raw_os_error(errno)),
            // The kernel discards an attached descriptor if the receiver is at its limit.
            (None, None) => Err(io::Error::other("the proxy has too many open files")),
        }
    }
}
