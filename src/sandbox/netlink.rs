//! Requests to the kernel's network stack, so that neither `ip` nor `nft` need be installed.

use std::io::{self, Read};
use std::time::Duration;

use socket2::Socket;

use super::{SocketKind, Vantage};
use crate::wire::netlink::{ACKNOWLEDGED, Attributes, Message, REQUEST, messages};

const ERROR: u16 = libc::NLMSG_ERROR as u16;
const DONE: u16 = libc::NLMSG_DONE as u16;
const MAX_REPLY_LEN: usize = 32 * 1024;

pub struct Netlink(pub Socket);

impl Netlink {
    pub fn open(vantage: &dyn Vantage, kind: SocketKind) -> io::Result<Self> {
        let socket = vantage.socket(kind)?;
        socket.set_read_timeout(Some(Duration::from_secs(5)))?;
        Ok(Self(socket))
    }

    /// Sends messages together, and returns the first error that any of them met.
    pub fn request(&self, batch: &[Message]) -> io::Result<()> {
        self.0.send(&batch.iter().flat_map(Message::encode).collect::<Vec<_>>())?;
        let mut awaited =
            batch.iter().filter(|message| message.flags & ACKNOWLEDGED == ACKNOWLEDGED).count();
        while awaited > 0 {
            for (_, body) in messages(&self.receive()?).filter(|(kind, _)| *kind == ERROR) {
                check(body)?;
                awaited = awaited.saturating_sub(1);
            }
        }
        Ok(())
    }

    /// The body of each entry in one of the kernel's tables.
    pub fn dump(&self, kind: u16, fixed: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let flags = REQUEST | libc::NLM_F_DUMP as u16;
        self.0.send(&Message::new(kind, flags, fixed, &Attributes::new()).encode())?;
        let mut entries = Vec::new();
        loop {
            for (kind, body) in messages(&self.receive()?) {
                match kind {
                    DONE | ERROR => return check(body).map(|()| entries),
                    _ => entries.push(body.to_vec()),
                }
            }
        }
    }

    fn receive(&self) -> io::Result<Vec<u8>> {
        let mut reply = vec![0; MAX_REPLY_LEN];
        let length = (&self.0).read(&mut reply)?;
        reply.truncate(length);
        Ok(reply)
    }
}

fn check(body: &[u8]) -> io::Result<()> {
    match body.first_chunk().copied().map(i32::from_ne_bytes) {
        Some(code @ ..0) => Err(io::Error::from_raw_os_error(code.saturating_neg())),
        _ => Ok(()),
    }
}
