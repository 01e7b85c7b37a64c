//! Serves HTTP/2 to the client of an inspected tunnel.
//!
//! The requests run concurrently, and each is authorized separately. They all run inside the tunnel's
//! task and under its lease, so revoking the tunnel stops every one of them.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use h2::server::{Builder, Connection, SendResponse};
use h2::{Reason, RecvStream};
use http::{Method, Request, Response, response};
use parking_lot::Mutex;
use tokio::task::coop::unconstrained;
use tokio::time::timeout;

use super::batched_writes::WriteBatch;
use super::client::Client;
use super::context::ProxyContext;
use super::forward::{ForwardError, InFlight};
use super::git;
use super::raw_paths::RawPaths;
use super::responses;
use crate::authz::{Attempt, Lease, TunnelRequests};
use crate::model::{CloseReason, RequestError, RequestLine};
use crate::outbound::{
    BodyStream, ConnectionPool, Frame, Http2Stream, MAX_SEND_BUFFER_LEN, Observed, Stream,
    StreamError,
};
use crate::wire::headers::MAX_REQUEST_HEAD_LEN;
use crate::wire::http2::FrameScanner;
use crate::wire::request::tunnelled_content;

const MAX_STREAMS: usize = 100;
/// Requests that the client has already cancelled are queued too, so this is more than `MAX_STREAMS`.
const MAX_QUEUED: usize = 3 * MAX_STREAMS;
/// The windows bound what an origin that stops reading makes the proxy hold. Clients are near, so
/// small ones are enough. The connection has room for every stream, so stalled uploads stop no other.
const STREAM_WINDOW: u32 = 64 * 1024;
const CONNECTION_WINDOW: u32 = MAX_STREAMS as u32 * STREAM_WINDOW;
/// The limits on discarding an upload that continues after its response.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DISCARDED_LEN: usize = 64 * 1024 * 1024;
/// How long an idle tunnel stays open for its requests to get their 504.
const IDLE_GRACE: Duration = Duration::from_secs(1);

/// Finds the requests that `h2` rejects without passing them on, such as malformed ones.
#[derive(Default)]
struct StreamCounts {
    /// The requests whose headers have been read from the client.
    received: AtomicU32,
    /// The value of `received` when `h2` last waited for more bytes, and so had handled them all.
    handled: AtomicU32,
    /// The requests that have been queued for `respond`, or logged as rejected.
    accounted_for: AtomicU32,
    /// The causes of the rejections that are ours and not yet logged. `h2` does not report its own.
    causes: Mutex<Vec<RequestError>>,
}

/// The client's side of one request.
struct ClientStream {
    responder: SendResponse<Bytes>,
    stream: Http2Stream,
    has_responded: bool,
}

/// The requests that have been accepted, and wait for one of the `MAX_STREAMS` places.
type Queue = VecDeque<(Request<()>, ClientStream)>;

pub async fn serve(
    context: &ProxyContext,
    client: impl Stream + 'static,
    pool: ConnectionPool,
    mut lease: Lease,
) {
    let pool = pool.with_room_for(MAX_STREAMS);
    let counts = Arc::new(StreamCounts::default());
    let paths = RawPaths::default();
    let batch = Arc::new(WriteBatch::default());
    let handshake = Builder::new()
        .max_concurrent_streams(MAX_STREAMS as u32)
        .max_header_list_size(MAX_REQUEST_HEAD_LEN as u32)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buffer_size(MAX_SEND_BUFFER_LEN)
        .handshake(count_streams(paths.watch(batch.wrap(client)), counts.clone()));

    let requests = lease.carry_requests(true);
    let mut watcher = context.gate.watch();
    let mut queue = Queue::new();
    let has_requests = AtomicBool::new(false);
    let is_closing = AtomicBool::new(false);
    let serve_all = async {
        let mut connection = match handshake.await {
            Ok(connection) => connection,
            Err(error) if error.is_io() => return CloseReason::Done,
            Err(_) => {
                requests.deny_malformed(RequestError::Http2Handshake).await;
                return CloseReason::Done;
            }
        };
        let mut running = FuturesUnordered::new();
        let mut is_draining = false;
        loop {
            // The result is `None` if the connection goes on, but has rejected a request.
            let progress = poll_fn(|cx| {
                loop {
                    while let Poll::Ready(Some(())) = running.poll_next_unpin(cx) {}
                    let places = if is_closing.load(Relaxed) { 0 } else { MAX_STREAMS };
                    let room = places.saturating_sub(running.len()).min(queue.len());
                    running.extend(queue.drain(..room).map(|(request, client)| {
                        respond(context, request, client, &requests, &pool)
                    }));
                    has_requests.store(!running.is_empty(), Relaxed);
                    if room > 0 {
                        continue;
                    }
                    match batch
                        .poll(|| poll_requests(cx, &mut connection, &mut queue, &counts, &paths))
                    {
                        Poll::Pending if running.len() < places && !queue.is_empty() => {}
                        Poll::Pending if counts.missing(&counts.handled) > 0 => {
                            return Poll::Ready(None);
                        }
                        progress => return progress.map(Some),
                    }
                }
            });
            tokio::select! {
                biased;
                () = watcher.until_draining(), if !is_draining => {
                    is_draining = true;
                    connection.graceful_shutdown();
                }
                never = pool.close_unused_spares() => match never {},
                progress = progress => {
                    // During a drain, `h2` also ignores the requests that come after our GOAWAY.
                    let error =
                        if is_draining { RequestError::Http2Draining } else { RequestError::Http2 };
                    for _ in 0..counts.take_rejected(progress.as_ref()) {
                        let cause = counts.causes.lock().pop();
                        requests.deny_malformed(cause.unwrap_or(error)).await;
                    }
                    let Some(result) = progress else { continue };
                    let is_clean = result.is_ok() || running.is_empty();
                    return if is_clean { CloseReason::Done } else { CloseReason::Reset };
                }
            }
        }
    };
    let reason = {
        let mut serve_all = pin!(serve_all);
        let ended = lease.while_valid(serve_all.as_mut()).await;
        // The requests share the tunnel's meter, so their own leases are ending too.
        if ended == Err(CloseReason::Idle) && has_requests.load(Relaxed) {
            is_closing.store(true, Relaxed);
            let _ = timeout(IDLE_GRACE, serve_all).await;
        }
        ended.unwrap_or_else(|reason| reason)
    };
    // Requests that were still queued can no longer be answered, but their verdicts are recorded.
    for (request, _) in queue {
        // Past the task's time slice, the future would yield before it has recorded anything.
        unconstrained(context.gate.authorize(attempt_for(&request, &requests))).now_or_never();
    }
    lease.close(reason);
}

/// Reads and writes the connection, and queues its new requests. Is ready when it has ended.
fn poll_requests(
    cx: &mut Context<'_>,
    connection: &mut Connection<impl Stream, Bytes>,
    queue: &mut Queue,
    counts: &StreamCounts,
    paths: &RawPaths,
) -> Poll<Result<(), h2::Error>> {
    while let Poll::Ready(accepted) = connection.poll_accept(cx) {
        let Some((request, mut responder)) = accepted.transpose()? else {
            return Poll::Ready(Ok(()));
        };
        let (mut head, body) = request.into_parts();
        if paths.restore(responder.stream_id().into(), &mut head).is_none() {
            responder.send_reset(Reason::PROTOCOL_ERROR);
            counts.causes.lock().push(RequestError::Url);
        } else if queue.len() == MAX_QUEUED {
            responder.send_reset(Reason::REFUSED_STREAM);
            counts.causes.lock().push(RequestError::Http2Backlog);
        } else {
            queue.push_back((Request::from_parts(head, ()), ClientStream::new(responder, body)));
            counts.accounted_for.fetch_add(1, Relaxed);
        }
    }
    paths.forget_rejected();
    Poll::Pending
}

fn attempt_for(request: &Request<()>, requests: &TunnelRequests) -> Attempt {
    requests.attempt(tunnelled_content(request, true), RequestLine::of(request))
}

async fn respond(
    context: &ProxyContext,
    mut request: Request<()>,
    mut client: ClientStream,
    requests: &TunnelRequests,
    pool: &ConnectionPool,
) {
    let is_head = request.method() == Method::HEAD;
    let exchange = async {
        let permit = unconstrained(context.gate.authorize(attempt_for(&request, requests))).await?;
        let has_body = !client.is_read_finished();
        let Some((permit, mut client)) = git::check(&mut request, permit, &mut client).await?
        else {
            return Ok(());
        };
        let mut request = InFlight::start(context, request, has_body, permit, pool).await?;
        let response = request.send(&mut client, pool).await?;
        request.respond(response, &mut client, pool).await
    };
    if let Err(ForwardError::Refused(refusal)) = exchange.await {
        let (head, body) = responses::as_response(&refusal, is_head).into_parts();
        let text = (!body.is_empty()).then(|| Frame::Data(body.into()));
        client.send_head(head, text.is_some(), false);
        for frame in text.into_iter().chain([Frame::End(None)]) {
            client.write_frame(frame);
        }
        let _ = poll_fn(|cx| client.poll_flush(cx)).await;
    }
    if client.has_whole_response() && !client.is_read_finished() {
        let _ = timeout(DISCARD_TIMEOUT, client.discard_upload()).await;
    }
}

impl ClientStream {
    fn new(responder: SendResponse<Bytes>, body: RecvStream) -> Self {
        let mut stream = Http2Stream::default();
        stream.receive_from(body);
        Self { responder, stream, has_responded: false }
    }

    fn has_whole_response(&self) -> bool {
        self.has_responded && !self.stream.is_sending()
    }

    /// A reset during the upload makes curl drop the response, although RFC 9113 §8.1 allows one.
    async fn discard_upload(&mut self) {
        let mut discarded = 0;
        while discarded < MAX_DISCARDED_LEN
            && let Ok(Frame::Data(data)) = poll_fn(|cx| self.poll_frame(cx)).await
        {
            discarded += data.len();
        }
    }
}

impl Drop for ClientStream {
    /// `h2` would send `CANCEL`, which some clients do not report as an error.
    fn drop(&mut self) {
        if !self.has_responded {
            self.responder.send_reset(Reason::INTERNAL_ERROR);
        }
    }
}

impl Client for ClientStream {
    fn send_interim(&mut self, head: response::Parts) {
        let _ = self.responder.send_informational(Response::from_parts(head, ()));
    }

    fn send_head(&mut self, head: response::Parts, has_body: bool, _: bool) {
        match self.responder.send_response(Response::from_parts(head, ()), !has_body) {
            Ok(sender) if has_body => self.stream.send_to(sender, Reason::INTERNAL_ERROR),
            Ok(_) => {}
            // The next flush reports the reset, whether it is this one or the client's.
            Err(_) => return self.responder.send_reset(Reason::INTERNAL_ERROR),
        }
        self.has_responded = true;
    }

    fn body_error(&mut self, _: StreamError) -> Option<RequestError> {
        // A client may end its upload short once it has the response.
        let is_malformed = !self.has_whole_response() && self.stream.has_malformed_body();
        is_malformed.then_some(RequestError::Http2Body)
    }

    fn poll_cut(&mut self, cx: &mut Context<'_>, reset_code: Option<Reason>) -> Poll<()> {
        self.stream.poll_cut(cx, reset_code)
    }
}

impl BodyStream for ClientStream {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, StreamError>> {
        self.stream.poll_frame(cx)
    }

    fn is_read_finished(&self) -> bool {
        self.stream.is_read_finished()
    }

    fn write_frame(&mut self, frame: Frame) {
        self.stream.write_frame(frame);
    }

    fn is_full(&self) -> bool {
        self.stream.is_full()
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StreamError>> {
        if !self.has_responded && self.responder.poll_reset(cx).is_ready() {
            return Poll::Ready(Err(StreamError::Closed));
        }
        self.stream.poll_flush(cx)
    }
}

fn count_streams(client: impl Stream, counts: Arc<StreamCounts>) -> impl Stream {
    let mut scanner = FrameScanner::for_client_bytes();
    let mut last_stream_id = 0;
    Observed::new(client, move |waker, read| {
        match read {
            Poll::Ready(Ok(bytes @ [_, ..])) => scanner.scan(bytes, |frame| {
                // Headers on a stream that is already known are trailers.
                if frame.ends_headers() && frame.stream_id > last_stream_id {
                    last_stream_id = frame.stream_id;
                    counts.received.fetch_add(1, Relaxed);
                }
            }),
            Poll::Pending | Poll::Ready(_) => {
                counts.handled.store(counts.received.load(Relaxed), Relaxed);
                // `h2` discards the requests that it has not passed on when it sees the end of the
                // stream. The end is held back until then, so that they are judged and logged.
                if read.is_ready() && counts.missing(&counts.handled) > 0 {
                    waker.wake_by_ref();
                    return Poll::Pending;
                }
            }
        }
        read
    })
}

impl StreamCounts {
    fn missing(&self, total: &AtomicU32) -> u32 {
        total.load(Relaxed).saturating_sub(self.accounted_for.load(Relaxed))
    }

    /// Returns how many requests `h2` has rejected since the last call. `end` is the connection's
    /// result, if it has ended.
    fn take_rejected(&self, end: Option<&Result<(), h2::Error>>) -> u32 {
        let count = self.missing(if end.is_some() { &self.received } else { &self.handled });
        self.accounted_for.fetch_add(count, Relaxed);
        match end {
            Some(Err(error)) if error.is_library() => count.max(1),
            _ => count,
        }
    }
}
