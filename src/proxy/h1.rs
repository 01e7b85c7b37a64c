//! hyper's HTTP/1.1 server, turned inside out: the session asks for the next request, and can
//! take the socket back at any point, to refuse in its own words or to begin a tunnel.

mod io;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1::{Builder, Connection};
use hyper_util::rt::{TokioIo, TokioTimer};
use io::{LineState, RewindIo};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::forward::ResponseSender;
use super::response_body::ResponseBody;
use crate::model::RequestError;
use crate::outbound::Stream;
use crate::wake_filter::WakeFilter;
use crate::wire::socks5;

const MAX_HEAD_LEN: usize = 64 * 1024;
/// Also how long a connection is kept alive between requests.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);

pub struct ServerConn<S: Stream> {
    connection: Option<Box<Connection<TokioIo<RewindIo<S>>, Inbox>>>,
    wake_filter: WakeFilter,
    remains: Option<Parts<S>>,
    inbox: Inbox,
    line: Arc<LineState>,
}

/// A request, and the way to answer it.
pub struct Exchange {
    pub request: Request<Incoming>,
    pub(super) reply: ResponseSender,
}

#[expect(clippy::large_enum_variant, reason = "nearly every one is a request")]
pub enum ClientEvent {
    Request(Exchange),
    RequestError(RequestError),
    /// The very first byte, which no request begins with, is that of SOCKS5.
    Socks5,
    /// The client has nothing more to ask, though it may still be sending.
    End,
    /// The client is neither sending nor reading.
    Silence,
}

/// What is left once hyper has let go.
pub struct Parts<S> {
    pub stream: S,
    pub unread: Bytes,
    error: Option<hyper::Error>,
    has_heard_request: bool,
}

#[derive(Clone)]
struct Inbox(Arc<Mutex<Option<Exchange>>>, Arc<LineState>);

impl hyper::service::Service<Request<Incoming>> for Inbox {
    type Response = Response<ResponseBody>;
    type Error = oneshot::error::RecvError;
    type Future = oneshot::Receiver<Self::Response>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let (reply, response) = oneshot::channel();
        *self.0.lock() = Some(Exchange { request, reply: Some(reply) });
        self.1.unmute();
        response
    }
}

impl<S: Stream> ServerConn<S> {
    /// `early` is what has been read from the stream already.
    pub fn new(stream: S, early: Bytes) -> Self {
        let line = Arc::new(LineState::default());
        let inbox = Inbox(Arc::default(), line.clone());
        let connection = Builder::new()
            .half_close(true)
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_header_size(MAX_HEAD_LEN)
            .max_buf_size(2 * MAX_HEAD_LEN)
            .preserve_header_case(true)
            .title_case_headers(true)
            .serve_connection(
                TokioIo::new(RewindIo::new(stream, early, line.clone())),
                inbox.clone(),
            );
        Self {
            connection: Some(Box::new(connection)),
            wake_filter: WakeFilter::new(),
            remains: None,
            inbox,
            line,
        }
    }

    /// The next request, once the last response has gone out. `patience` is for that.
    pub async fn next(&mut self, patience: Duration) -> ClientEvent {
        let mut stall = None;
        poll_fn(|cx| {
            self.drive(cx);
            if let Some(remains) = &self.remains {
                return Poll::Ready(remains.last_heard());
            }
            if self.line.is_backed_up() {
                let stall = stall.get_or_insert_with(|| Box::pin(tokio::time::sleep(patience)));
                return stall.as_mut().poll(cx).map(|()| ClientEvent::Silence);
            }
            self.inbox
                .0
                .lock()
                .take()
                .map_or(Poll::Pending, |next| Poll::Ready(ClientEvent::Request(next)))
        })
        .await
    }

    /// Keeps both bodies moving until `work` is done.
    pub async fn during<T>(&mut self, mut work: Pin<&mut impl Future<Output = T>>) -> T {
        poll_fn(|cx| {
            let progress = work.as_mut().poll(cx);
            if progress.is_pending() {
                self.drive(cx);
            }
            progress
        })
        .await
    }

    /// Waits for a `101` to go out.
    pub async fn finish(&mut self) {
        poll_fn(|cx| {
            self.drive(cx);
            if self.connection.is_some() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }

    /// Whether the end of a response is still waiting for the client to read it.
    pub fn is_backed_up(&self) -> bool {
        self.line.is_backed_up()
    }

    pub fn take_over(self) -> Option<Parts<S>> {
        self.remains.or_else(|| Some(Parts::of(*self.connection?, None, &self.line)))
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        let progress = self
            .connection
            .as_mut()
            .map(|open| self.wake_filter.poll(cx, |cx| open.poll_without_shutdown(cx)));
        if let Some(Poll::Ready(result)) = progress {
            self.remains = self.connection.take().map(|c| Parts::of(*c, result.err(), &self.line));
        }
    }
}

impl<S: Stream> Parts<S> {
    fn of(
        connection: Connection<TokioIo<RewindIo<S>>, Inbox>,
        error: Option<hyper::Error>,
        line: &LineState,
    ) -> Self {
        let parts = connection.into_parts();
        let (stream, unread) = parts.io.into_inner().into_parts(parts.read_buf);
        Self { stream, unread, error, has_heard_request: !line.is_muted() }
    }

    /// hyper answers what it cannot parse by itself, and can be muted only on a first request.
    pub fn is_answered(&self) -> bool {
        self.has_heard_request && self.error.as_ref().is_some_and(hyper::Error::is_parse)
    }

    fn last_heard(&self) -> ClientEvent {
        let Some(error) = &self.error else { return ClientEvent::End };
        let unread = self.unread.trim_ascii_start();
        let was_reading_head =
            !self.has_heard_request || error.is_timeout() || error.is_incomplete_message();
        ClientEvent::RequestError(match unread {
            _ if !self.has_heard_request && self.unread.first() == Some(&socks5::VERSION) => {
                return ClientEvent::Socks5;
            }
            [4, ..] if !self.has_heard_request => RequestError::Socks4,
            _ if error.is_parse_too_large() => {
                let has_line = unread.iter().take(MAX_HEAD_LEN).any(|&byte| byte == b'\n');
                if has_line { RequestError::HeadTooLarge } else { RequestError::UrlTooLong }
            }
            [0x16, 0x03, ..] if error.is_parse() => RequestError::TlsToProxy,
            _ if error.is_parse() => RequestError::Unparsable,
            [_, ..] if was_reading_head => RequestError::Incomplete,
            _ if error.is_timeout() => return ClientEvent::Silence,
            _ => return ClientEvent::End,
        })
    }
}
