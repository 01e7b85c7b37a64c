//! Sends netlink requests to the kernel, so that neither `ip` nor `nft` has to be installed.
//!
//! `routes` and `nftables` build the messages.

use std::io::{self, Read};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, NetlinkSerializable,
};
use socket2::Socket;

use super::socket_factory::{SocketFactory, SocketKind};
use crate::wire::netlink::messages;

/// The kernel returns at most this many bytes for one read of a dump.
const MAX_REPLY_LEN: usize = 32 * 1024;

pub struct Netlink(Socket);

/// Encoded requests that are sent in one datagram.
#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    expected_acks: usize,
}

impl Batch {
    /// Adds a request. The kernel acknowledges it if `flags` holds `NLM_F_ACK`.
    pub fn push<M: NetlinkSerializable>(&mut self, message: M, flags: u16) {
        let mut header = NetlinkHeader::default();
        header.flags = NLM_F_REQUEST | flags;
        let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(message));
        message.finalize();
        let start = self.bytes.len();
        self.bytes.resize(start + message.buffer_len(), 0);
        message.serialize(&mut self.bytes[start..]);
        self.expected_acks += usize::from(flags & NLM_F_ACK != 0);
    }
}

impl Netlink {
    pub fn open(socket_factory: &dyn SocketFactory, kind: SocketKind) -> io::Result<Self> {
        let socket = socket_factory.socket(kind)?;
        // The kernel queues its reply before `send` returns, so a read never has to wait.
        socket.set_nonblocking(true)?;
        Ok(Self(socket))
    }

    pub fn into_socket(self) -> Socket {
        self.0
    }

    /// Sends one request that changes something.
    pub fn change<M>(&self, message: M, flags: u16) -> io::Result<()>
    where
        M: NetlinkSerializable + NetlinkDeserializable,
    {
        self.request::<M>(message, NLM_F_ACK | flags).map(drop)
    }

    /// Fetches one object.
    pub fn get<M>(&self, message: M) -> io::Result<Vec<M>>
    where
        M: NetlinkSerializable + NetlinkDeserializable,
    {
        self.request(message, NLM_F_ACK)
    }

    /// Fetches every object of one kind.
    pub fn dump<R: NetlinkDeserializable>(
        &self,
        message: impl NetlinkSerializable,
    ) -> io::Result<Vec<R>> {
        self.request(message, NLM_F_DUMP)
    }

    /// Sends the batch. Returns the objects in the kernel's reply, or its first error.
    pub fn send<R: NetlinkDeserializable>(&self, batch: &Batch) -> io::Result<Vec<R>> {
        let mut datagram = vec![0; MAX_REPLY_LEN];
        // A request that failed earlier may have left replies behind.
        while (&self.0).read(&mut datagram).is_ok_and(|length| length > 0) {}
        self.0.send(&batch.bytes)?;
        // A dump is not acknowledged, but ends in one `Done`.
        let mut remaining = batch.expected_acks.max(1);
        let mut objects = Vec::new();
        while remaining > 0 {
            let length = (&self.0).read(&mut datagram)?;
            for message in messages::<R>(&datagram[..length]) {
                let code = match message? {
                    NetlinkPayload::InnerMessage(object) => {
                        objects.push(object);
                        continue;
                    }
                    NetlinkPayload::Error(error) => error.raw_code(),
                    NetlinkPayload::Done(done) => done.code,
                    _ => continue,
                };
                if code < 0 {
                    return Err(io::Error::from_raw_os_error(code.saturating_neg()));
                }
                remaining = remaining.saturating_sub(1);
            }
        }
        Ok(objects)
    }

    fn request<R: NetlinkDeserializable>(
        &self,
        message: impl NetlinkSerializable,
        flags: u16,
    ) -> io::Result<Vec<R>> {
        let mut batch = Batch::default();
        batch.push(message, flags);
        self.send(&batch)
    }
}
