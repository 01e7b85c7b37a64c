//! A TCP connection to an origin that counts its bytes on a `SocketMeter`.
//!
//! Every write asks the meter first, which is how the `upload` limit is enforced.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::socket_meter::SocketMeter;
use super::stream::{RawSocket, Source, Stream};
use crate::authz::{ConnectionGuard, TrafficMeter};

pub struct MeteredStream {
    stream: TcpStream,
    meter: SocketMeter,
    ignores_write_errors: bool,
}

impl MeteredStream {
    pub(super) fn new(stream: TcpStream, meter: Arc<TrafficMeter>, guard: ConnectionGuard) -> Self {
        Self { meter: SocketMeter::new(&stream, meter, guard), stream, ignores_write_errors: false }
    }

    /// Returns whether the origin has neither sent anything nor closed the connection.
    pub(super) fn is_idle(&self) -> bool {
        self.stream.try_read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// An origin may respond to an upload early and then close. hyper would stop at the failed
    /// write, and the client would never see that response.
    pub(super) fn ignoring_write_errors(mut self) -> Self {
        self.ignores_write_errors = true;
        self
    }

    /// Calls `write` with the number of bytes that it may send.
    fn send(
        &mut self,
        offered: usize,
        write: impl FnOnce(Pin<&mut TcpStream>, usize) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        self.meter.prepare_write(&self.stream, offered);
        let written =
            self.meter.write(offered, |allowed| write(Pin::new(&mut self.stream), allowed));
        match ready!(written) {
            Err(error)
                if self.ignores_write_errors && error.kind() != io::ErrorKind::QuotaExceeded =>
            {
                Poll::Ready(Ok(offered))
            }
            result => Poll::Ready(result),
        }
    }
}

impl Drop for MeteredStream {
    fn drop(&mut self) {
        self.meter.release(&self.stream);
    }
}

impl Stream for MeteredStream {
    fn reset_on_drop(&self) {
        self.stream.reset_on_drop();
    }
}

impl Source for MeteredStream {
    fn raw_socket(&self) -> Option<RawSocket<'_>> {
        Some(RawSocket { socket: &self.stream, meter: Some(&self.meter), client_guard: None })
    }
}

impl AsyncRead for MeteredStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        if Pin::new(&mut self.stream).poll_read(cx, buffer)?.is_pending() {
            self.meter.note_empty();
            return Poll::Pending;
        }
        self.meter.count_read(cx, &self.stream, buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for MeteredStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.send(bytes.len(), |stream, allowed| stream.poll_write(cx, &bytes[..allowed]))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let offered = slices.iter().map(|slice| slice.len()).sum();
        self.send(offered, |stream, allowed| match slices.iter().find(|slice| !slice.is_empty()) {
            // For one slice, `send` takes a shorter path through the kernel than `writev`.
            Some(first) if allowed < offered || first.len() == offered => {
                stream.poll_write(cx, &first[..allowed.min(first.len())])
            }
            _ => stream.poll_write_vectored(cx, slices),
        })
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
