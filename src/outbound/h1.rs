//! An HTTP/1.1 connection to an origin, using hyper's client.
//!
//! It has no task of its own. It makes progress only while its owner polls it, so dropping it stops
//! all traffic at once.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use http::header::{CONTENT_LENGTH, TRAILER, TRANSFER_ENCODING};
use http::{HeaderValue, Request, Response, request, response};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, Connection, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::body_stream::{BodyStream, Frame, StreamError};
use super::hyper_body::{BodyReader, BodyWriter, OutgoingBody};
use super::interim::InterimCount;
use super::stream::Stream;
use crate::wake_filter::{WakeFilter, without_waking_task};
use crate::wire::headers::MAX_RESPONSE_HEAD_LEN;

/// hyper reserves 64 bytes for each possible header whenever it parses a head, so this cannot be as
/// many as the size allows. It is Node's limit.
const MAX_HEADERS: usize = 2000;

pub struct Http1 {
    sender: SendRequest<OutgoingBody>,
    connection: Option<Connection<TokioIo<OriginIo>, OutgoingBody>>,
    /// The stream and the bytes read past the last response, once hyper has released them.
    released: Option<(Box<dyn Stream>, Bytes)>,
    response: Option<BoxFuture<'static, Result<Response<Incoming>, StreamError>>>,
    reader: BodyReader,
    writer: BodyWriter,
    shared: Arc<Shared>,
    wake_filter: WakeFilter,
}

/// The state that an `Http1` shares with the stream and the callback that hyper owns.
#[derive(Default)]
struct Shared {
    interim: Mutex<Interim>,
    has_too_many_interim: AtomicBool,
    has_unflushed_output: AtomicBool,
    /// Whether any byte has come since the last request began.
    has_response_bytes: AtomicBool,
    /// Makes the next flush send a FIN.
    should_half_close: AtomicBool,
}

#[derive(Default)]
struct Interim {
    queue: VecDeque<response::Parts>,
    count: InterimCount,
}

/// The origin's stream as hyper sees it.
struct OriginIo {
    stream: Box<dyn Stream>,
    shared: Arc<Shared>,
    is_half_closed: bool,
}

impl Http1 {
    pub async fn handshake(stream: Box<dyn Stream>) -> Result<Box<Self>, StreamError> {
        let shared = Arc::new(Shared::default());
        let mut builder = Builder::new();
        builder
            .preserve_header_case(true)
            .title_case_headers(true)
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .max_headers(MAX_HEADERS)
            .max_header_size(MAX_RESPONSE_HEAD_LEN)
            .max_buf_size(MAX_RESPONSE_HEAD_LEN);
        let io = TokioIo::new(OriginIo { stream, shared: shared.clone(), is_half_closed: false });
        let (sender, connection) = builder.handshake(io).await?;
        Ok(Box::new(Self {
            sender,
            connection: Some(connection),
            released: None,
            response: None,
            reader: BodyReader::default(),
            writer: BodyWriter::default(),
            shared,
            wake_filter: WakeFilter::new(),
        }))
    }

    pub fn send_head(&mut self, mut head: request::Parts, has_body: bool) {
        // In HTTP/2 a body can have both a length and trailers. Here trailers need chunks.
        if has_body && head.headers.contains_key(TRAILER) {
            head.headers.remove(CONTENT_LENGTH);
            head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        let mut request = Request::from_parts(head, self.writer.open(has_body));
        self.shared.interim.lock().count = InterimCount::default();
        self.shared.has_response_bytes.store(false, Relaxed);
        let shared = self.shared.clone();
        hyper::ext::on_informational(&mut request, move |response| {
            let mut head = Response::new(()).into_parts().0;
            (head.status, head.headers) = (response.status(), response.headers().clone());
            let Interim { queue, count } = &mut *shared.interim.lock();
            match count.add(&head) {
                Ok(()) => queue.push_back(head),
                Err(_) => shared.has_too_many_interim.store(true, Relaxed),
            }
        });
        // hyper gives a request back only if it has written none of it.
        let response = without_waking_task(|| self.sender.try_send_request(request));
        let response = response.map_err(|mut error| {
            error.take_message().map_or_else(|| error.into_error().into(), |_| StreamError::Unsent)
        });
        self.response = Some(response.boxed());
        self.wake_filter.mark();
    }

    /// Returns the next interim or final response.
    pub fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<response::Parts, StreamError>> {
        self.drive(cx);
        if self.shared.has_too_many_interim.load(Relaxed) {
            return Poll::Ready(Err(StreamError::TooManyInterim));
        } else if let Some(interim) = self.shared.interim.lock().queue.pop_front() {
            return Poll::Ready(Ok(interim));
        }
        // Only `drive` delivers the response, so it needs no waker.
        let response = self.response.as_mut().ok_or(StreamError::Closed)?;
        let response = ready!(response.poll_unpin(&mut Context::from_waker(Waker::noop())));
        self.response = None;
        let (head, body) = response?.into_parts();
        self.reader = BodyReader::new(body);
        Poll::Ready(Ok(head))
    }

    /// One poll lets hyper notice a close, or bytes that no request asked for.
    pub fn is_ready(&mut self, cx: &mut Context<'_>) -> bool {
        self.wake_filter.mark();
        self.drive(cx);
        self.sender.is_ready() && !self.shared.should_half_close.load(Relaxed)
    }

    pub fn has_response_bytes(&self) -> bool {
        self.shared.has_response_bytes.load(Relaxed)
    }

    pub fn half_close(&mut self, cx: &mut Context<'_>) {
        self.shared.should_half_close.store(true, Relaxed);
        self.wake_filter.mark();
        self.drive(cx);
        // That may have delivered the response, which the owner has already looked for.
        cx.waker().wake_by_ref();
    }

    /// Returns the stream after a `101` response, and the bytes that were read past its head.
    pub fn poll_upgraded(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<(Box<dyn Stream>, Bytes)>> {
        self.wake_filter.mark();
        self.drive(cx);
        if self.connection.is_some() { Poll::Pending } else { Poll::Ready(self.released.take()) }
    }

    /// Errors are not returned here, because hyper reports them through the response or its body.
    fn drive(&mut self, cx: &mut Context<'_>) {
        let has_ended = |open: &mut Connection<_, _>| {
            self.wake_filter.poll(cx, |cx| open.poll_without_shutdown(cx)).is_ready()
        };
        if let Some(ended) = self.connection.take_if(has_ended) {
            let parts = ended.into_parts();
            self.released = Some((parts.io.into_inner().stream, parts.read_buf));
        }
    }
}

impl BodyStream for Http1 {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, StreamError>> {
        let mut reader = std::mem::take(&mut self.reader);
        let frame = reader.poll_frame(cx, |cx| self.drive(cx));
        self.reader = reader;
        frame
    }

    fn is_read_finished(&self) -> bool {
        self.reader.is_finished()
    }

    fn write_frame(&mut self, frame: Frame) {
        self.writer.push(frame);
        self.wake_filter.mark();
    }

    fn is_full(&self) -> bool {
        self.writer.is_full() || self.shared.has_unflushed_output.load(Relaxed)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StreamError>> {
        self.drive(cx);
        if self.connection.is_none() {
            return Poll::Ready(Err(StreamError::Closed));
        }
        let is_sent = self.writer.is_drained() && !self.shared.has_unflushed_output.load(Relaxed);
        if is_sent { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}

impl AsyncRead for OriginIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // hyper reads any number of interim responses inside one poll.
        if self.shared.has_too_many_interim.load(Relaxed) {
            return Poll::Ready(Err(io::Error::other("too many interim responses")));
        }
        let before = buffer.filled().len();
        let result = ready!(Pin::new(&mut self.stream).poll_read(cx, buffer));
        if buffer.filled().len() > before {
            self.shared.has_response_bytes.store(true, Relaxed);
        }
        Poll::Ready(match result {
            // Clients accept TLS that ends with no close_notify. hyper still reports a body that
            // is short of its length or of its last chunk.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            result => result,
        })
    }
}

impl AsyncWrite for OriginIo {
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
        self.shared.has_unflushed_output.store(true, Relaxed);
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
        self.shared.has_unflushed_output.store(false, Relaxed);
        if self.shared.should_half_close.load(Relaxed) && !self.is_half_closed {
            // If this fails, the response may still be waiting to be read.
            let _ = ready!(Pin::new(&mut self.stream).poll_shutdown(cx));
            self.is_half_closed = true;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
