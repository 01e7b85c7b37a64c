//! Reads HTTP/1.1 requests from a client, using hyper's server.
//!
//! hyper normally owns the connection and calls a service. Here the handler asks for the next request
//! instead, and can take the stream back at any point, to write its own refusal or to start a tunnel.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1::{Builder, Connection};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::oneshot;

use super::forward::Exchange;
use super::response_body::ResponseBody;
use super::rewind_io::RewindIo;
use crate::model::RequestError;
use crate::outbound::Stream;
use crate::wake_filter::WakeFilter;
use crate::wire::socks5;

const MAX_HEAD_LEN: usize = 64 * 1024;
/// This is also how long a connection is kept alive between requests.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);

type HyperConnection<S> = Connection<TokioIo<HyperIo<S>>, Service>;

pub struct ServerConn<S: Stream> {
    /// Exactly one of `connection` and `parts` is set.
    connection: Option<Box<HyperConnection<S>>>,
    parts: Option<Parts<S>>,
    wake_filter: WakeFilter,
    shared: Arc<Shared>,
}

#[expect(clippy::large_enum_variant, reason = "nearly every event is a request")]
pub enum ClientEvent {
    Request(Exchange),
    Malformed(RequestError),
    /// The first byte is SOCKS5's version number, which no HTTP request starts with.
    Socks5,
    /// The client will send no more requests, though it may still be sending bytes.
    End,
    /// The client has neither sent nor read anything for too long.
    Idle,
}

/// The client's stream, after hyper has released it.
pub struct Parts<S> {
    pub stream: S,
    /// The bytes that were read from the stream and not parsed.
    pub unread: Bytes,
    error: Option<hyper::Error>,
    has_seen_request: bool,
}

/// The state that a `ServerConn` shares with the service and the stream that hyper owns.
#[derive(Default)]
struct Shared {
    next_request: Mutex<Option<Exchange>>,
    has_seen_request: AtomicBool,
    has_unflushed_output: AtomicBool,
}

/// The hyper service. It only leaves each request for `ServerConn::next_event` to pick up.
struct Service(Arc<Shared>);

/// The client's stream as hyper sees it.
struct HyperIo<S> {
    stream: RewindIo<S>,
    shared: Arc<Shared>,
}

impl<S: Stream> ServerConn<S> {
    /// `early` holds the bytes that have already been read from the stream.
    pub fn new(stream: S, early: Bytes) -> Self {
        let shared = Arc::new(Shared::default());
        let io = HyperIo { stream: RewindIo::new(stream, early), shared: shared.clone() };
        let connection = Builder::new()
            .half_close(true)
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_header_size(MAX_HEAD_LEN)
            .max_buf_size(2 * MAX_HEAD_LEN)
            .preserve_header_case(true)
            .title_case_headers(true)
            .serve_connection(TokioIo::new(io), Service(shared.clone()));
        Self {
            connection: Some(Box::new(connection)),
            parts: None,
            wake_filter: WakeFilter::new(),
            shared,
        }
    }

    /// Waits up to `write_timeout` for the client to read the previous response, and then for the
    /// next request.
    pub async fn next_event(&mut self, write_timeout: Duration) -> ClientEvent {
        let mut timer = None;
        poll_fn(|cx| {
            self.drive(cx);
            if let Some(parts) = &self.parts {
                return Poll::Ready(parts.last_event());
            }
            if self.has_unflushed_output() {
                let timer =
                    timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(write_timeout)));
                return timer.as_mut().poll(cx).map(|()| ClientEvent::Idle);
            }
            match self.shared.next_request.lock().take() {
                Some(exchange) => Poll::Ready(ClientEvent::Request(exchange)),
                None => Poll::Pending,
            }
        })
        .await
    }

    /// Keeps the request and response bodies moving until `work` is done.
    pub async fn drive_until<T>(&mut self, mut work: Pin<&mut impl Future<Output = T>>) -> T {
        poll_fn(|cx| {
            let progress = work.as_mut().poll(cx);
            if progress.is_pending() {
                self.drive(cx);
            }
            progress
        })
        .await
    }

    /// Waits until a `101` response has been sent.
    pub async fn finish_upgrade(&mut self) {
        poll_fn(|cx| {
            self.drive(cx);
            if self.connection.is_some() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }

    /// Returns whether the end of a response is still waiting for the client to read it.
    pub fn has_unflushed_output(&self) -> bool {
        self.shared.has_unflushed_output.load(Relaxed)
    }

    pub fn into_parts(self) -> Option<Parts<S>> {
        self.parts.or_else(|| Some(Parts::new(*self.connection?, None)))
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        let Some(connection) = &mut self.connection else { return };
        let progress = self.wake_filter.poll(cx, |cx| connection.poll_without_shutdown(cx));
        if let Poll::Ready(result) = progress {
            self.parts = self.connection.take().map(|ended| Parts::new(*ended, result.err()));
        }
    }
}

impl<S: Stream> Parts<S> {
    fn new(connection: HyperConnection<S>, error: Option<hyper::Error>) -> Self {
        let parts = connection.into_parts();
        let HyperIo { stream, shared } = parts.io.into_inner();
        let (stream, early) = stream.into_parts();
        // This always copies, so that a tunnel does not keep hyper's read buffer alive.
        let unread = [parts.read_buf, early].concat().into();
        Self { stream, unread, error, has_seen_request: shared.has_seen_request.load(Relaxed) }
    }

    /// Returns whether hyper has sent its own 400. We can suppress that only for the first request.
    pub fn is_answered(&self) -> bool {
        self.has_seen_request && self.error.as_ref().is_some_and(hyper::Error::is_parse)
    }

    fn last_event(&self) -> ClientEvent {
        let Some(error) = &self.error else { return ClientEvent::End };
        let is_first = !self.has_seen_request;
        if is_first && self.unread.first() == Some(&socks5::VERSION) {
            return ClientEvent::Socks5;
        }
        let unread = self.unread.trim_ascii_start();
        let was_reading_head = is_first || error.is_timeout() || error.is_incomplete_message();
        ClientEvent::Malformed(match unread {
            [4, ..] if is_first => RequestError::Socks4,
            _ if error.is_parse_too_large() => {
                let has_line = unread.iter().take(MAX_HEAD_LEN).any(|&byte| byte == b'\n');
                if has_line { RequestError::HeadTooLarge } else { RequestError::UrlTooLong }
            }
            [0x16, 0x03, ..] if error.is_parse() => RequestError::TlsToProxy,
            _ if error.is_parse() => RequestError::Unparsable,
            [_, ..] if was_reading_head => RequestError::Incomplete,
            _ if error.is_timeout() => return ClientEvent::Idle,
            _ => return ClientEvent::End,
        })
    }
}

impl hyper::service::Service<Request<Incoming>> for Service {
    type Response = Response<ResponseBody>;
    type Error = oneshot::error::RecvError;
    type Future = oneshot::Receiver<Self::Response>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let (exchange, response) = Exchange::new(request);
        *self.0.next_request.lock() = Some(exchange);
        self.0.has_seen_request.store(true, Relaxed);
        response
    }
}

impl<S: Stream> AsyncRead for HyperIo<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl<S: Stream> AsyncWrite for HyperIo<S> {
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
        // Before the first request is parsed, hyper can only be writing its own empty 400. That is
        // discarded, so that we can send one which says what was wrong.
        if !self.shared.has_seen_request.load(Relaxed) {
            return Poll::Ready(Ok(slices.iter().map(|slice| slice.len()).sum()));
        }
        self.shared.has_unflushed_output.store(true, Relaxed);
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
        self.shared.has_unflushed_output.store(false, Relaxed);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
