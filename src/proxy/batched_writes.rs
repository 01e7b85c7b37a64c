//! Joins the small frames of an HTTP/2 connection into one TLS record and one system call.
//!
//! `h2` flushes after each DATA frame of 256 bytes or more, although other streams may have frames
//! ready. While a batch is open, those flushes are put off until the owner ends it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};

use crate::outbound::{Source, Stream};

/// This is the most that one TLS record holds (RFC 8446 §5.1).
const BUFFER_LEN: usize = 16 * 1024;

#[derive(Default)]
pub struct WriteBatch {
    is_open: AtomicBool,
    has_unflushed_output: AtomicBool,
}

struct BatchedWrites<S> {
    stream: BufWriter<S>,
    batch: Arc<WriteBatch>,
}

impl WriteBatch {
    pub fn wrap<S: Stream>(self: &Arc<Self>, stream: S) -> impl Stream + use<S> {
        BatchedWrites { stream: BufWriter::with_capacity(BUFFER_LEN, stream), batch: self.clone() }
    }

    /// Calls `poll`, which must flush the stream before it waits. If that flush was put off, `poll` is
    /// called again, so nothing stays in the buffer unless the peer is slow to read.
    pub fn poll<T>(&self, mut poll: impl FnMut() -> Poll<T>) -> Poll<T> {
        self.is_open.store(true, Relaxed);
        let progress = poll();
        self.is_open.store(false, Relaxed);
        match progress {
            Poll::Pending if self.has_unflushed_output.load(Relaxed) => poll(),
            progress => progress,
        }
    }
}

impl<S: Stream> Source for BatchedWrites<S> {}
impl<S: Stream> Stream for BatchedWrites<S> {}

impl<S: Stream> AsyncRead for BatchedWrites<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl<S: Stream> AsyncWrite for BatchedWrites<S> {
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
        self.batch.has_unflushed_output.store(true, Relaxed);
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.batch.is_open.load(Relaxed) {
            ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
            self.batch.has_unflushed_output.store(false, Relaxed);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    fn received(peer: &mut DuplexStream) -> String {
        let mut bytes = Vec::new();
        peer.read_buf(&mut bytes).now_or_never();
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn frames_are_written_together_when_the_batch_ends_and_the_rest_when_the_peer_reads() {
        let (batch, (stream, mut peer)) = (Arc::<WriteBatch>::default(), duplex(5));
        let mut stream = batch.wrap(stream);
        let mut poll = |frames: &[&str], peer: &mut DuplexStream| {
            let mut frames = frames.iter();
            let _ = batch.poll(|| {
                for frame in &mut frames {
                    stream.write_all(frame.as_bytes()).now_or_never().unwrap().unwrap();
                    stream.flush().now_or_never().unwrap().unwrap();
                    assert_eq!(received(peer), "");
                }
                let _ = Pin::new(&mut stream).poll_flush(&mut Context::from_waker(Waker::noop()));
                Poll::<()>::Pending
            });
            received(peer)
        };
        assert_eq!(poll(&["one", "two"], &mut peer), "onetw");
        assert_eq!(poll(&[], &mut peer), "o");

        stream.write_all(b"new").now_or_never().unwrap().unwrap();
        stream.flush().now_or_never().unwrap().unwrap();
        assert_eq!(received(&mut peer), "new");
    }
}
