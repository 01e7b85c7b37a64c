//! HTTP/2 from a client, whose requests run side by side and are each judged by themselves.

use std::pin::pin;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::Method;
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::sync::{mpsc, oneshot};

use super::forward::{ForwardError, exchange};
use super::h1::Exchange;
use super::{ProxyContext, responses};
use crate::authz::{Attempt, Lease};
use crate::model::{CloseReason, RequestLine};
use crate::outbound::{ConnectionPool, ScopedExecutor, Stream};
use crate::wire::request::tunnelled_content;

const MAX_STREAMS: usize = 100;
const MAX_HEAD_LEN: u32 = 64 * 1024;

pub async fn serve(
    context: &ProxyContext,
    client: impl Stream + 'static,
    pool: ConnectionPool,
    mut lease: Lease,
) {
    let (inbox, mut requests) = mpsc::channel(MAX_STREAMS);
    let service = service_fn(move |request| {
        let (reply, response) = oneshot::channel();
        // A client that resets streams faster than they end has its new ones reset in turn.
        let _ = inbox.try_send(Exchange { request, reply: Some(reply) });
        response
    });
    let (executor, _tasks) = ScopedExecutor::new();
    let mut builder = Builder::new(executor);
    builder.max_concurrent_streams(MAX_STREAMS as u32).max_header_list_size(MAX_HEAD_LEN);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(client), service));

    let (attempt, mut watcher) = (lease.carry_requests(true), context.gate.watch());
    let serve_all = async {
        let (mut running, mut is_draining) = (FuturesUnordered::new(), false);
        loop {
            tokio::select! {
                biased;
                Some(()) = running.next() => {}
                Some(next) = requests.recv(), if running.len() < MAX_STREAMS => {
                    let Exchange { request, .. } = &next;
                    let mut attempt = attempt(tunnelled_content(request, true), RequestLine::of(request));
                    attempt.has_slot = running.is_empty();
                    running.push(answer(context, next, attempt, &pool));
                }
                () = watcher.until_draining(), if !is_draining => {
                    is_draining = true;
                    connection.as_mut().graceful_shutdown();
                }
                ending = connection.as_mut() => {
                    return if ending.is_ok() || running.is_empty() { CloseReason::Done } else { CloseReason::Reset };
                }
            }
        }
    };
    let (Ok(reason) | Err(reason)) = lease.while_valid(pin!(serve_all)).await;
    lease.close(reason);
}

async fn answer(context: &ProxyContext, next: Exchange, attempt: Attempt, pool: &ConnectionPool) {
    let Exchange { request, mut reply } = next;
    let is_head = request.method() == Method::HEAD;
    let outcome = match context.gate.admit(attempt).await {
        Ok(permit) => exchange(context, request, &mut reply, permit, pool).await,
        Err(refusal) => Err(refusal.into()),
    };
    if let (Err(ForwardError::Refused(refusal)), Some(reply)) = (outcome, reply) {
        let _ = reply.send(responses::as_response(&refusal, is_head));
    }
}
