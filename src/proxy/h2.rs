//! Serves HTTP/2 to the client of an inspected tunnel.
//!
//! The requests run concurrently, and each is authorized separately. They all run inside the tunnel's
//! task and under its lease, so revoking the tunnel stops every one of them.

use std::error::Error;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http::{Method, Request};
use hyper::body::Incoming;
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;

use super::context::ProxyContext;
use super::forward::{Exchange, ForwardError, forward};
use super::responses;
use crate::authz::{Attempt, Lease, TunnelRequests};
use crate::model::{CloseReason, RequestError, RequestLine};
use crate::outbound::{ConnectionPool, Observed, ScopedExecutor, Stream};
use crate::wire::http2::FrameScanner;
use crate::wire::request::tunnelled_content;

const MAX_STREAMS: usize = 100;
/// Requests that the client has already cancelled are queued too, so this is more than `MAX_STREAMS`.
const MAX_QUEUED: usize = 3 * MAX_STREAMS;
const MAX_HEAD_LEN: u32 = 64 * 1024;

/// Finds the requests that hyper rejects without calling its service, such as malformed ones.
#[derive(Default)]
struct StreamCounts {
    /// The requests whose headers have been read from the client.
    received: AtomicU32,
    /// The value of `received` when hyper last waited for more bytes, and so had handled them all.
    handled: AtomicU32,
    /// The requests that have been queued for `respond`, or logged as rejected.
    accounted_for: AtomicU32,
}

pub async fn serve(
    context: &ProxyContext,
    client: impl Stream + 'static,
    pool: ConnectionPool,
    mut lease: Lease,
) {
    let counts = Arc::new(StreamCounts::default());
    let (sender, mut exchanges) = mpsc::channel(MAX_QUEUED);
    let service = service_fn(|request| {
        let (exchange, response) = Exchange::new(request);
        // If a client resets streams faster than we finish them, its new streams are rejected.
        if sender.try_send(exchange).is_ok() {
            counts.accounted_for.fetch_add(1, Relaxed);
        }
        response
    });
    let (executor, _tasks) = ScopedExecutor::new();
    let mut builder = Builder::new(executor);
    builder.max_concurrent_streams(MAX_STREAMS as u32).max_header_list_size(MAX_HEAD_LEN);
    let client = TokioIo::new(count_streams(client, counts.clone()));
    let mut connection = pin!(builder.serve_connection(client, service));

    let requests = lease.carry_requests(true);
    let mut watcher = context.gate.watch();
    let serve_all = async {
        let mut running = FuturesUnordered::new();
        let mut is_draining = false;
        loop {
            // The result is `None` if the connection goes on, but has rejected a request.
            let progress = poll_fn(|cx| match connection.as_mut().poll(cx) {
                Poll::Pending if counts.missing(&counts.handled) > 0 => Poll::Ready(None),
                progress => progress.map(Some),
            });
            tokio::select! {
                biased;
                Some(()) = running.next() => {}
                Some(exchange) = exchanges.recv(), if running.len() < MAX_STREAMS => {
                    running.push(respond(context, exchange, &requests, &pool));
                }
                () = watcher.until_draining(), if !is_draining => {
                    is_draining = true;
                    connection.as_mut().graceful_shutdown();
                }
                progress = progress => {
                    let mut rejected = counts.take_rejected(progress.as_ref());
                    // During a drain, requests after our GOAWAY are ignored for the client to retry.
                    while rejected > 0 && !is_draining {
                        requests.deny_malformed(RequestError::Http2).await;
                        rejected -= 1;
                    }
                    let Some(result) = progress else { continue };
                    let is_clean = result.is_ok() || running.is_empty();
                    return if is_clean { CloseReason::Done } else { CloseReason::Reset };
                }
            }
        }
    };
    let (Ok(reason) | Err(reason)) = lease.while_valid(pin!(serve_all)).await;
    // Requests that were still queued can no longer be answered, but their verdicts are recorded.
    while let Ok(Exchange { request, .. }) = exchanges.try_recv() {
        context.gate.authorize(attempt_for(&request, &requests)).now_or_never();
    }
    lease.close(reason);
}

fn attempt_for(request: &Request<Incoming>, requests: &TunnelRequests) -> Attempt {
    requests.attempt(tunnelled_content(request, true), RequestLine::of(request))
}

async fn respond(
    context: &ProxyContext,
    Exchange { request, mut responder }: Exchange,
    requests: &TunnelRequests,
    pool: &ConnectionPool,
) {
    let is_head = request.method() == Method::HEAD;
    let result = match context.gate.authorize(attempt_for(&request, requests)).await {
        Ok(permit) => forward(context, request, &mut responder, permit, pool).await,
        Err(refusal) => Err(refusal.into()),
    };
    if let Err(ForwardError::Refused(refusal)) = result {
        responder.send(responses::as_response(&refusal, is_head));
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
                // hyper discards the requests that it has not passed on when it sees the end of the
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

    /// Returns how many requests hyper has rejected since the last call. `end` is the connection's
    /// result, if it has ended.
    fn take_rejected(&self, end: Option<&hyper::Result<()>>) -> u32 {
        let count = self.missing(if end.is_some() { &self.received } else { &self.handled });
        self.accounted_for.fetch_add(count, Relaxed);
        match end {
            Some(Err(error)) if is_protocol_error(error) => count.max(1),
            _ => count,
        }
    }
}

/// Returns whether hyper ended the connection because of what the client sent.
fn is_protocol_error(error: &hyper::Error) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
    cause.is_some_and(h2::Error::is_library)
}
