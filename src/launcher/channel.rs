//! The messages between the monitor and its two children, and the socket pair that carries them.
//!
//! Each message is one JSON packet, with at most one file descriptor attached. The documentation
//! of the parent module shows the order in which they pass.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::netns::SocketKind;

const MAX_MESSAGE_LEN: usize = 32 * 1024;
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(1));

/// A message from the proxy to the monitor.
#[derive(Serialize, Deserialize)]
pub enum ProxyMessage {
    /// Asks for a socket in the sandbox's network namespace. The answer is a [`SocketReply`].
    CreateSocket(SocketKind),
    /// Reports that the self-test has passed, so the command may start.
    StartCommand(ProxyInfo),
}

/// The monitor's answer to `CreateSocket`. On success, the socket is attached to the message.
#[derive(Serialize, Deserialize)]
pub struct SocketReply {
    pub errno: Option<i32>,
}

/// A message from the monitor to init.
#[derive(Serialize, Deserialize)]
pub enum MonitorMessage {
    StartCommand(ProxyInfo),
    ForwardSignal(i32),
    /// Continues a command that has stopped. If a terminal is attached, the command gets it back.
    Resume,
}

/// A message from init to the monitor.
#[derive(Serialize, Deserialize)]
pub enum InitMessage {
    /// The command has stopped in a process group of its own, so the user's shell does not know.
    Stopped,
    Exited(CommandExit),
}

/// What init needs to know to point the command at the proxy.
#[derive(Serialize, Deserialize)]
pub struct ProxyInfo {
    /// The port of the proxy's listener on the sandbox's loopback.
    pub port: u16,
    /// Whether the firewall redirects direct connections to the proxy.
    pub is_transparent: bool,
    /// The DER certificate of the proxy's CA, if the proxy may decrypt TLS.
    pub ca_certificate: Option<Vec<u8>>,
}

/// How the command ended.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum CommandExit {
    Code(u8),
    Signal(i32),
}

/// One end of a connection between two of the launcher's processes.
pub struct Channel(OwnedFd);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(one), Self(other)))
    }

    pub fn send(
        &self,
        message: &impl Serialize,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        retry_on_intr(|| {
            sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)
        })?;
        Ok(())
    }

    /// Waits for the next message. Fails if the peer has closed its end.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Option<OwnedFd>)> {
        let mut bytes = [0; MAX_MESSAGE_LEN];
        let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        let length = loop {
            match recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags) {
                // If the peer closed its end with a message unread, the kernel reports one reset
                // before it delivers the messages that the peer had sent.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                received => break received?.bytes,
            }
        };
        if length == 0 {
            return Err(io::Error::other("another sandgate process exited unexpectedly"));
        }
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok((serde_json::from_slice(&bytes[..length])?, descriptor))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Leaves the last close of a descriptor to a kernel thread.
///
/// The descriptor is sent to a socket, together with that socket itself. No process can then reach
/// either, so the kernel's garbage collector for Unix sockets closes both.
pub fn close_in_background(descriptor: OwnedFd) -> io::Result<()> {
    let (sender, receiver) = Channel::pair()?;
    sender.send(&(), Some(descriptor.as_fd()))?;
    sender.send(&(), Some(receiver.as_fd()))?;
    // Closing the sender starts the collector, so that comes last.
    drop((descriptor, receiver));
    Ok(())
}

/// Waits until a descriptor is readable or the timeout expires. Returns, for each descriptor,
/// whether it is readable or closed.
pub fn wait_readable(
    descriptors: &[BorrowedFd<'_>],
    timeout: Option<Duration>,
) -> io::Result<Vec<bool>> {
    let mut polled: Vec<_> = descriptors.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    retry_on_intr(|| poll(&mut polled, timeout.as_ref()))?;
    Ok(polled.iter().map(|fd| !fd.revents().is_empty()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_descriptor_that_is_closed_in_the_background_does_get_closed() {
        let (reader, writer) = io::pipe().unwrap();
        close_in_background(writer.into()).unwrap();
        // Each close starts the collector again, in case another test's child had the sockets.
        let is_closed = |_| {
            drop(Channel::pair());
            wait_readable(&[reader.as_fd()], Some(Duration::from_millis(100))).unwrap() == [true]
        };
        assert!((0..200).any(is_closed));
    }

    #[test]
    fn the_last_message_arrives_from_a_peer_that_closed_with_a_message_unread() {
        let (receiver, peer) = Channel::pair().unwrap();
        receiver.send(&"unread", None).unwrap();
        peer.send(&"last message", None).unwrap();
        drop(peer);
        assert_eq!(receiver.receive::<String>().unwrap().0, "last message");
        assert!(receiver.receive::<String>().is_err());
    }
}
