//! A client's stream as hyper's HTTP/1.1 server sees it.
//!
//! It makes up for what hyper has no setting for. It writes interim responses, discards hyper's own
//! `400` and `100`, keeps a copy of each head, and notices a client that closes during a response.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::outbound::{BodyWriter, Stream, StreamError};
use crate::wire::request_line::HeadRecorder;

/// How much of a pipelined request is read while looking for the end of the stream.
const LOOKAHEAD_LEN: usize = 512;

pub struct ClientIo {
    pub stream: Box<dyn Stream>,
    /// Bytes that have been read from the stream, and not yet given to hyper.
    pub held: Bytes,
    pub state: Arc<Mutex<IoState>>,
    pub response_body: BodyWriter,
}

/// How the connection's owner steers the stream.
#[derive(Default)]
pub struct IoState {
    /// While this is false, reads wait. Otherwise hyper could reject the next request while a response
    /// is being sent. The owner polls hyper again after it has set this.
    pub may_read: bool,
    pub recorder: HeadRecorder,
    /// Makes a flush look for the end of the client's stream, and put it in `end`.
    pub is_watching: bool,
    pub end: Option<Result<(), StreamError>>,
    /// Whether hyper's writes reach the client. This ends when a response has been sent.
    pub is_responding: bool,
    /// Whether hyper has written something since the last response, which was discarded.
    pub has_discarded: bool,
    pub has_unflushed_output: bool,
    /// Interim responses that have not been written yet.
    pub interim: BytesMut,
}

fn poll_interim(
    stream: &mut impl Stream,
    state: &mut IoState,
    cx: &mut Context<'_>,
) -> Poll<io::Result<()>> {
    while !state.interim.is_empty() {
        match ready!(Pin::new(&mut *stream).poll_write(cx, &state.interim))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            written => state.interim.advance(written),
        }
    }
    Poll::Ready(Ok(()))
}

/// Bytes that come instead of the end are put in `held`.
fn look_for_end(
    stream: &mut impl Stream,
    held: &mut Bytes,
    cx: &mut Context<'_>,
) -> Option<Result<(), StreamError>> {
    let mut space = [0; LOOKAHEAD_LEN];
    let mut buffer = ReadBuf::new(&mut space);
    match Pin::new(stream).poll_read(cx, &mut buffer) {
        Poll::Pending => None,
        // `UnexpectedEof` is a FIN with no TLS close_notify before it.
        Poll::Ready(Err(error)) if error.kind() != io::ErrorKind::UnexpectedEof => {
            Some(Err(error.into()))
        }
        Poll::Ready(_) => {
            *held = Bytes::copy_from_slice(buffer.filled());
            held.is_empty().then_some(Ok(()))
        }
    }
}

impl AsyncRead for ClientIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, held, state, .. } = &mut *self;
        let mut state = state.lock();
        if !state.may_read {
            return Poll::Pending;
        }
        if held.is_empty() {
            let before = buffer.filled().len();
            ready!(Pin::new(stream).poll_read(cx, buffer))?;
            let end = before + state.recorder.admit(&buffer.filled()[before..]);
            *held = Bytes::copy_from_slice(&buffer.filled()[end..]);
            buffer.set_filled(end);
        } else {
            let count = state.recorder.admit(&held[..held.len().min(buffer.remaining())]);
            buffer.put_slice(&held.split_to(count));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ClientIo {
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
        let Self { stream, state, .. } = &mut *self;
        let mut state = state.lock();
        // Our own 400 says what was wrong, and only the origin decides on `100 Continue`.
        if !state.is_responding {
            state.has_discarded = true;
            return Poll::Ready(Ok(slices.iter().map(|slice| slice.len()).sum()));
        }
        state.has_unflushed_output = true;
        ready!(poll_interim(stream, &mut state, cx))?;
        Pin::new(stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { stream, held, state, response_body } = &mut *self;
        let mut state = state.lock();
        if state.is_watching && state.end.is_none() && held.is_empty() {
            state.end = look_for_end(stream, held, cx);
        }
        if state.has_unflushed_output {
            ready!(poll_interim(stream, &mut state, cx))?;
            ready!(Pin::new(stream).poll_flush(cx))?;
            state.has_unflushed_output = false;
            state.is_responding &= response_body.is_open();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
