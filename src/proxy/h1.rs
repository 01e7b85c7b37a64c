//! Reads HTTP/1.1 requests from a client and writes their responses, using hyper's server.
//!
//! hyper normally owns the connection and calls a service. Here the handler asks for the next request
//! instead, and can take the stream back at any point, to write its own refusal or to start a tunnel.

mod client_io;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_LENGTH, TRAILER};
use http::{HeaderValue, Request, Response, StatusCode, Version, response};
use hyper::body::{Body, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::server::conn::http1::{Builder, Connection};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, Sleep, sleep};

use self::client_io::{ClientIo, IoState};
use super::client::Client;
use crate::model::RequestError;
use crate::outbound::{
    BodyReader, BodyStream, BodyWriter, Frame, OutgoingBody, Stream, StreamError,
};
use crate::wake_filter::{WakeFilter, without_waking_task};
use crate::wire::headers::{self, MAX_REQUEST_HEAD_LEN};
use crate::wire::proxy_header::has_signature;
use crate::wire::request_line::repair_target;
use crate::wire::socks5;

/// This is also how long a connection is kept alive between requests.
pub const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// The shortest header line has three bytes, so only the head's size limits this many.
const MAX_HEADERS: usize = MAX_REQUEST_HEAD_LEN / 3;

type HyperConnection = Connection<TokioIo<ClientIo>, Service>;
type Responder = oneshot::Sender<Response<OutgoingBody>>;
type NextRequest = Arc<Mutex<Option<(Request<Incoming>, Responder)>>>;

pub struct ServerConn {
    /// Exactly one of `connection` and `parts` is set.
    connection: Option<Box<HyperConnection>>,
    parts: Option<Parts>,
    io: Arc<Mutex<IoState>>,
    next_request: NextRequest,
    responder: Option<Responder>,
    reader: BodyReader,
    writer: BodyWriter,
    wake_filter: WakeFilter,
    /// One timer serves every head, because postponing a timer costs less than starting one.
    head_timer: Pin<Box<Sleep>>,
    /// Whether `head_timer` is set for the next head, so that a cancelled `next_event` keeps its deadline.
    is_awaiting_head: bool,
    has_seen_request: bool,
    takes_many_headers: bool,
    is_http_10: bool,
    /// Whether the client can tell the response's end only by the connection's.
    is_until_close: bool,
}

pub struct Exchange {
    pub request: Request<Incoming>,
}

#[expect(clippy::large_enum_variant, reason = "nearly every event is a request")]
pub enum ClientEvent {
    Request(Exchange),
    Malformed(RequestError),
    /// The first byte is SOCKS5's version number, which no HTTP request starts with.
    Socks5,
    /// The client will send no more requests, though it may still be sending bytes.
    End,
    /// The client has sent nothing for too long.
    Idle,
}

/// The client's stream, after hyper has released it.
pub struct Parts {
    pub stream: Box<dyn Stream>,
    /// The bytes that were read from the stream and not parsed.
    pub unread: Bytes,
    error: Option<hyper::Error>,
    /// Whether `unread` is known to begin with the head that hyper rejected.
    has_rejected_head: bool,
}

/// The hyper service. It only leaves each request for `ServerConn::next_event` to pick up.
struct Service {
    next_request: NextRequest,
    io: Arc<Mutex<IoState>>,
}

impl ServerConn {
    /// `early` holds the bytes that have already been read from the stream.
    pub fn new(stream: Box<dyn Stream>, early: Bytes) -> Self {
        let mut server = Self {
            connection: None,
            parts: None,
            io: Arc::default(),
            next_request: NextRequest::default(),
            responder: None,
            reader: BodyReader::default(),
            writer: BodyWriter::default(),
            wake_filter: WakeFilter::new(),
            head_timer: Box::pin(sleep(HEAD_TIMEOUT)),
            is_awaiting_head: false,
            has_seen_request: false,
            takes_many_headers: false,
            is_http_10: false,
            is_until_close: false,
        };
        server.serve(stream, early);
        server
    }

    fn serve(&mut self, stream: Box<dyn Stream>, early: Bytes) {
        let mut builder = Builder::new();
        builder
            .half_close(true)
            .header_read_timeout(None)
            .auto_date_header(false)
            .max_header_size(MAX_REQUEST_HEAD_LEN)
            .max_buf_size(2 * MAX_REQUEST_HEAD_LEN)
            .preserve_header_case(true)
            .title_case_headers(true);
        if self.takes_many_headers {
            builder.max_headers(MAX_HEADERS);
        }
        let (state, response_body) = (self.io.clone(), self.writer.clone());
        let io = TokioIo::new(ClientIo { stream, held: early, state, response_body });
        let service = Service { next_request: self.next_request.clone(), io: self.io.clone() };
        self.connection = Some(Box::new(builder.serve_connection(io, service)));
    }

    /// Sets when the wait for the first head ends, if it began before this value was created.
    pub fn set_head_deadline(&mut self, deadline: Instant) {
        self.head_timer.as_mut().reset(deadline);
        self.is_awaiting_head = true;
    }

    pub async fn next_event(&mut self) -> ClientEvent {
        if self.responder.is_some() || self.writer.is_open() || !self.reader.is_finished() {
            return ClientEvent::End;
        }
        if !self.is_awaiting_head {
            self.set_head_deadline(Instant::now() + HEAD_TIMEOUT);
        }
        let event = poll_fn(|cx| match self.poll_event(cx) {
            Poll::Ready(event) => Poll::Ready(Some(event)),
            // A client that uses up the task's budget must not keep the timer from being read.
            Poll::Pending => pin!(unconstrained(&mut self.head_timer)).poll(cx).map(|()| None),
        });
        let event = event.await;
        self.is_awaiting_head = false;
        event.unwrap_or_else(|| {
            self.release(None);
            match self.parts.as_ref().map(|parts| parts.unread.trim_ascii_start()) {
                Some([_, ..]) => ClientEvent::Malformed(RequestError::Incomplete),
                _ => ClientEvent::Idle,
            }
        })
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<ClientEvent> {
        if self.next_request.lock().is_none() {
            self.io.lock().recorder.end_body();
            self.drive(cx, true);
        }
        while let Some(bytes) = self.bytes_to_parse_again()
            && let Some(parts) = self.parts.take()
        {
            self.serve(parts.stream, bytes);
            self.drive(cx, true);
        }
        if let Some((request, responder)) = self.next_request.lock().take() {
            (self.responder, self.has_seen_request) = (Some(responder), true);
            self.is_http_10 = request.version() == Version::HTTP_10;
            return Poll::Ready(ClientEvent::Request(Exchange { request }));
        }
        let event = self.parts.as_ref().map(|parts| parts.last_event(!self.has_seen_request));
        event.map_or(Poll::Pending, Poll::Ready)
    }

    /// Returns the input for a new hyper connection, if the last one rejected a head that can be
    /// accepted. Each of the two remedies applies to a head at most once.
    fn bytes_to_parse_again(&mut self) -> Option<Bytes> {
        let parts = self.parts.as_ref()?;
        let error = parts.error.as_ref().filter(|_| self.io.lock().has_discarded)?;
        if error.is_parse_too_large() {
            // A limit over 100 headers makes hyper allocate for every head, so it is raised only for
            // a connection that needs it.
            let was_raised = std::mem::replace(&mut self.takes_many_headers, true);
            return (!was_raised).then(|| parts.unread.clone());
        }
        let is_target = parts.has_rejected_head && error.to_string().contains("URI");
        is_target.then(|| repair_target(&parts.unread))?.map(Bytes::from)
    }

    /// Returns whether the bytes that could not be parsed were the start of HTTP/2 (RFC 9113 §3.4).
    pub fn has_http2_preface(&self) -> bool {
        self.parts.as_ref().is_some_and(|parts| parts.unread.starts_with(b"PRI * HTTP/2.0"))
    }

    /// Makes `body` the one that `BodyStream` reads.
    pub fn read_from(&mut self, body: Incoming) {
        self.reader = BodyReader::new(body);
    }

    /// Keeps a request's body arriving until `work` is done, for a request that the proxy answers
    /// itself. hyper sends `100 Continue` when the body is first read.
    pub async fn drive_until<T>(&mut self, mut work: Pin<&mut impl Future<Output = T>>) -> T {
        self.io.lock().is_responding = true;
        poll_fn(|cx| {
            let progress = work.as_mut().poll(cx);
            if progress.is_pending() {
                self.drive(cx, true);
            }
            progress
        })
        .await
    }

    /// Waits until a `101` response has been sent.
    pub async fn finish_upgrade(&mut self) {
        poll_fn(|cx| {
            self.drive(cx, false);
            if self.connection.is_some() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }

    /// Returns whether a response has begun, and is not all sent.
    pub fn is_responding(&self) -> bool {
        self.io.lock().is_responding
    }

    /// Returns whether a close would now make an incomplete response look complete.
    pub fn needs_reset(&self) -> bool {
        self.is_until_close && self.is_responding()
    }

    /// Returns the bytes that must come before a refusal, or `None` if hyper has sent its own 400.
    /// That happens if it was queued behind a response that the client was slow to read.
    pub fn before_refusal(&self) -> Option<Bytes> {
        let error = self.parts.as_ref().and_then(|parts| parts.error.as_ref());
        let mut io = self.io.lock();
        let is_answered =
            error.is_some_and(|error| error.is_parse() && !error.is_parse_version_h2());
        (!is_answered || io.has_discarded).then(|| io.interim.split().freeze())
    }

    pub fn into_parts(mut self) -> Option<Parts> {
        self.release(None);
        self.parts
    }

    fn drive(&mut self, cx: &mut Context<'_>, may_read: bool) {
        let Some(connection) = &mut self.connection else { return };
        self.io.lock().may_read = may_read;
        // Every caller has changed something, so the filter only serves `without_waking_task`.
        self.wake_filter.mark();
        if let Poll::Ready(result) =
            self.wake_filter.poll(cx, |cx| connection.poll_without_shutdown(cx))
        {
            self.release(result.err());
        }
    }

    fn release(&mut self, error: Option<hyper::Error>) {
        let Some(connection) = self.connection.take() else { return };
        let parts = connection.into_parts();
        let ClientIo { stream, held, .. } = parts.io.into_inner();
        let head = std::mem::take(&mut self.io.lock().recorder).into_head();
        let head = head.filter(|_| error.as_ref().is_some_and(hyper::Error::is_parse));
        // This always copies, so that a tunnel does not keep hyper's read buffer alive.
        let unread = [head.as_deref().unwrap_or(&parts.read_buf), &held].concat().into();
        self.parts = Some(Parts { stream, unread, error, has_rejected_head: head.is_some() });
    }
}

impl Client for ServerConn {
    fn send_interim(&mut self, head: response::Parts) {
        // An HTTP/1.0 client would take it for the final response (RFC 9110 §15.2).
        if !self.is_http_10 {
            let mut io = self.io.lock();
            headers::write_interim(&head, &mut io.interim);
            io.has_unflushed_output = true;
        }
    }

    fn send_head(&mut self, mut head: response::Parts, has_body: bool, is_last: bool) {
        let headers = &mut head.headers;
        // In HTTP/2 a body can have both a length and trailers. Here trailers need chunks.
        if has_body && !self.is_http_10 && headers.contains_key(TRAILER) {
            headers.remove(CONTENT_LENGTH);
        }
        if is_last && head.status != StatusCode::SWITCHING_PROTOCOLS {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        if head.status.canonical_reason().is_none()
            && head.extensions.get::<ReasonPhrase>().is_none()
        {
            head.extensions.insert(ReasonPhrase::from_static(b""));
        }
        self.is_until_close = self.is_http_10 && has_body && !headers.contains_key(CONTENT_LENGTH);
        if self.is_until_close || (self.is_http_10 && is_last) {
            // Otherwise hyper adds `Connection: keep-alive` for a client that asked for it.
            head.version = Version::HTTP_10;
        }
        // hyper drops the `Content-Length` of a 304 whose body is known to be empty.
        let body = self.writer.open(has_body || head.status == StatusCode::NOT_MODIFIED);
        let mut io = self.io.lock();
        (io.is_responding, io.has_discarded) = (true, false);
        if let Some(responder) = self.responder.take() {
            let _ = without_waking_task(|| responder.send(Response::from_parts(head, body)));
        }
    }

    fn poll_eof(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StreamError>> {
        self.io.lock().is_watching = self.reader.is_finished();
        self.drive(cx, false);
        let mut io = self.io.lock();
        io.is_watching = false;
        io.end.map_or(Poll::Pending, Poll::Ready)
    }

    fn body_error(&mut self, error: StreamError) -> Option<RequestError> {
        match error {
            StreamError::Malformed(_) => Some(RequestError::Chunk),
            StreamError::TrailersTooLarge => Some(RequestError::TrailersTooLarge),
            _ => None,
        }
    }
}

impl BodyStream for ServerConn {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, StreamError>> {
        let mut reader = std::mem::take(&mut self.reader);
        let frame = reader.poll_frame(cx, |cx| self.drive(cx, true));
        self.reader = reader;
        frame
    }

    fn is_read_finished(&self) -> bool {
        self.reader.is_finished()
    }

    fn write_frame(&mut self, frame: Frame) {
        self.writer.push(frame);
    }

    fn is_full(&self) -> bool {
        self.writer.is_full() || self.io.lock().has_unflushed_output
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StreamError>> {
        if self.writer.is_open() || self.io.lock().has_unflushed_output {
            self.drive(cx, false);
        }
        let is_sent = self.writer.is_drained() && !self.io.lock().has_unflushed_output;
        match &self.parts {
            // A parse error belongs to the next request, and `next_event` reports it.
            Some(Parts { error: Some(error), .. }) if !error.is_parse() => {
                Poll::Ready(Err(StreamError::Closed))
            }
            None if !is_sent => Poll::Pending,
            _ => Poll::Ready(Ok(())),
        }
    }
}

impl Parts {
    fn last_event(&self, is_first: bool) -> ClientEvent {
        let Some(error) = &self.error else { return ClientEvent::End };
        if is_first && self.unread.first() == Some(&socks5::VERSION) {
            return ClientEvent::Socks5;
        }
        let unread = self.unread.trim_ascii_start();
        ClientEvent::Malformed(match unread {
            [4, ..] if is_first => RequestError::Socks4,
            _ if is_first && has_signature(unread) => RequestError::ProxyHeaderUnexpected,
            _ if error.is_parse_too_large() => {
                let has_line = unread.iter().take(MAX_REQUEST_HEAD_LEN).any(|&byte| byte == b'\n');
                if has_line { RequestError::HeadTooLarge } else { RequestError::UrlTooLong }
            }
            [0x16, 0x03, ..] if error.is_parse() => RequestError::TlsToProxy,
            _ if error.is_parse() => cause_of(error, unread),
            [_, ..] if is_first || error.is_incomplete_message() => RequestError::ClosedInHead,
            _ => return ClientEvent::End,
        })
    }
}

/// hyper tells its parse errors apart only in their text, so the tests cover each of these.
fn cause_of(error: &hyper::Error, unread: &[u8]) -> RequestError {
    let line = unread.split(|&byte| byte == b'\n').next().unwrap_or_default().trim_ascii_end();
    let is_http = line.ends_with(b" HTTP/1.1") || line.ends_with(b" HTTP/1.0");
    match error.to_string() {
        text if text.contains("content-length") => RequestError::ContentLength,
        text if text.contains("transfer-encoding") => RequestError::TransferCoding,
        text if text.contains("header") => RequestError::Header,
        text if text.contains("URI") && (is_http || line.is_empty()) => RequestError::Url,
        text if text.contains("version") && is_http => RequestError::Url,
        _ => RequestError::Unparsable,
    }
}

impl hyper::service::Service<Request<Incoming>> for Service {
    type Response = Response<OutgoingBody>;
    type Error = oneshot::error::RecvError;
    type Future = oneshot::Receiver<Self::Response>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let (responder, response) = oneshot::channel();
        self.io.lock().recorder.begin_body(request.body().size_hint().exact());
        *self.next_request.lock() = Some((request, responder));
        response
    }
}
