//! A client's TCP socket, whose buffers are capped and charged to its sandbox.
//!
//! `outbound::socket_meter` explains the caps, and does the same for the origin's socket.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::authz::{Caller, ConnectionGuard};
use crate::model::Via;
use crate::outbound::{MAX_UNSENT, RawSocket, Source, Stream};

/// A client is near the proxy, so a small window does not slow it down.
pub(super) const RECEIVE_BUFFER_LEN: u32 = 512 * 1024;
/// The buffer is left at the kernel's smaller default until this much has been read.
const UPLOAD_THRESHOLD: usize = 32 * 1024;

pub struct ClientSocket {
    stream: TcpStream,
    guard: ConnectionGuard,
    bytes_read: usize,
}

impl ClientSocket {
    /// Starts to charge an accepted connection to `guard`.
    pub fn new(stream: TcpStream, guard: ConnectionGuard, caller: Arc<Caller>, via: Via) -> Self {
        guard.track_client(&stream, caller, via);
        Self { stream, guard, bytes_read: 0 }
    }

    /// Fixes both of the socket's buffers at twice `len`.
    pub fn fix_buffers(&mut self, len: usize) {
        let _ = SockRef::from(&self.stream).set_recv_buffer_size(len);
        let _ = SockRef::from(&self.stream).set_send_buffer_size(len);
        self.bytes_read = UPLOAD_THRESHOLD;
    }

    pub fn socket(&self) -> &TcpStream {
        &self.stream
    }

    pub(super) async fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.peek(buffer).await
    }

    /// Sets the send cap on a listener. Accepted sockets inherit it, which saves a call for each.
    pub fn configure_listener(listener: SockRef<'_>) {
        let _ = listener.set_tcp_notsent_lowat(MAX_UNSENT);
    }

    fn charge_write(&self, count: usize) -> usize {
        self.guard.charge_write(count);
        count
    }
}

/// Turns off BBR for a bulk download to a client on this machine.
///
/// BBR paces its packets with a timer, which takes a third of a download's CPU time and protects no
/// link here. Reno does not pace, and is the one algorithm that every user may choose.
pub(super) fn stop_pacing_if_local(client: &TcpStream) {
    let socket = SockRef::from(client);
    let is_local = || {
        let (peer, local) = (client.peer_addr()?.ip(), client.local_addr()?.ip());
        io::Result::Ok(peer == local || peer.to_canonical().is_loopback())
    };
    if socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr"))
        && is_local().unwrap_or(false)
    {
        let _ = socket.set_tcp_congestion(b"reno");
    }
}

impl Drop for ClientSocket {
    fn drop(&mut self) {
        self.guard.release(&self.stream);
    }
}

impl Source for ClientSocket {
    fn raw_socket(&self) -> Option<RawSocket<'_>> {
        Some(RawSocket { socket: &self.stream, meter: None, client_guard: Some(&self.guard) })
    }
}

impl Stream for ClientSocket {
    fn reset_on_drop(&self) {
        self.stream.reset_on_drop();
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        let count = buffer.filled().len() - before;
        if self.bytes_read < UPLOAD_THRESHOLD {
            self.bytes_read += count;
            if self.bytes_read >= UPLOAD_THRESHOLD {
                // The kernel doubles the value, and no longer grows the buffer.
                let socket = SockRef::from(&self.stream);
                let _ = socket.set_recv_buffer_size(RECEIVE_BUFFER_LEN as usize / 2);
            }
        }
        self.guard.charge_read(count, RECEIVE_BUFFER_LEN);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes).map_ok(|count| self.charge_write(count))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // `send` takes a shorter path through the kernel than `writev`.
        if let [only] = slices {
            return self.poll_write(cx, only);
        }
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        written.map_ok(|count| self.charge_write(count))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
