//! A client's TCP socket, with caps on the kernel memory that its buffers can pin.
//!
//! `outbound::socket_meter` explains the problem, and does the same for the origin's socket.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::outbound::{MAX_UNSENT, RawSocket, Source, Stream, forward_writes};

/// The kernel doubles this. A client is near the proxy, so a small window does not slow it down.
const RECEIVE_BUFFER_LEN: usize = 256 * 1024;
/// The buffer is left at the kernel's smaller default until this much has been read.
const UPLOAD_THRESHOLD: usize = 32 * 1024;

pub struct ClientSocket {
    stream: TcpStream,
    bytes_read: usize,
}

impl ClientSocket {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, bytes_read: 0 }
    }

    /// Sets the send cap on a listener. Accepted sockets inherit it, which saves a call for each.
    pub fn configure_listener(listener: SockRef<'_>) {
        let _ = listener.set_tcp_notsent_lowat(MAX_UNSENT);
    }
}

impl Source for ClientSocket {
    fn raw_socket(&self) -> Option<RawSocket<'_>> {
        self.stream.raw_socket()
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
        if self.bytes_read < UPLOAD_THRESHOLD {
            self.bytes_read += buffer.filled().len() - before;
            if self.bytes_read >= UPLOAD_THRESHOLD {
                // Setting a size also stops the kernel from growing the buffer.
                let _ = SockRef::from(&self.stream).set_recv_buffer_size(RECEIVE_BUFFER_LEN);
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ClientSocket {
    forward_writes!(stream);
}
