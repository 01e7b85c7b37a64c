//! The client's stream as hyper sees it.

use std::io::{
    IoSlice, {self},
};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::outbound::Stream;

pub struct RewindIo<S> {
    stream: S,
    early: Bytes,
    state: Arc<LineState>,
}

#[derive(Default)]
pub struct LineState {
    is_unmuted: AtomicBool,
    is_backed_up: AtomicBool,
}

impl LineState {
    /// Until a request is parsed, all that hyper can write is its own bare 400, which is dropped
    /// in favour of one that says what was wrong.
    pub fn is_muted(&self) -> bool {
        !self.is_unmuted.load(Relaxed)
    }

    pub fn unmute(&self) {
        self.is_unmuted.store(true, Relaxed);
    }

    /// Whether hyper holds output that the client has not taken.
    pub fn is_backed_up(&self) -> bool {
        self.is_backed_up.load(Relaxed)
    }
}

impl<S> RewindIo<S> {
    pub fn new(stream: S, early: Bytes, state: Arc<LineState>) -> Self {
        Self { stream, early, state }
    }

    /// The stream, and all that was read from it and not used, given hyper's share of that.
    pub fn into_parts(self, unparsed: Bytes) -> (S, Bytes) {
        // Always a copy, so that a tunnel does not keep hyper's buffer alive.
        (self.stream, [unparsed, self.early].concat().into())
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
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.state.is_muted() {
            return Poll::Ready(Ok(slices.iter().map(|slice| slice.len()).sum()));
        }
        self.state.is_backed_up.store(true, Relaxed);
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
        self.state.is_backed_up.store(false, Relaxed);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
