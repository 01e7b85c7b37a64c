//! A stream that first returns bytes which were already read from it.
//!
//! The proxy reads a client's first bytes to choose a protocol, and the TLS or HTTP library then needs
//! to read them again.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::outbound::{Source, Stream};

pub struct RewindIo<S> {
    stream: S,
    early: Bytes,
}

impl<S> RewindIo<S> {
    pub fn new(stream: S, early: Bytes) -> Self {
        Self { stream, early }
    }

    /// Returns the stream, and the early bytes that have not been read again.
    pub fn into_parts(self) -> (S, Bytes) {
        (self.stream, self.early)
    }
}

impl<S: Stream> Source for RewindIo<S> {}

impl<S: Stream> Stream for RewindIo<S> {
    fn reset_on_drop(&self) {
        self.stream.reset_on_drop();
    }
}

impl<S: Stream> AsyncRead for RewindIo<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.early.is_empty() {
            return Pin::new(&mut self.stream).poll_read(cx, buffer);
        }
        let count = self.early.len().min(buffer.remaining());
        buffer.put_slice(&self.early.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl<S: Stream> AsyncWrite for RewindIo<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
