//! Serves HTTP/2 to the client of an inspected tunnel.
//!
//! The requests run concurrently, and each is authorized separately. They all run inside the tunnel's
//! task and under its lease, so revoking the tunnel stops every one of them.

use std::pin::pin;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::Method;
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;

use super::context::ProxyContext;
use super::forward::{Exchange, ForwardError, forward};
use super::responses;
use crate::authz::{Lease, TunnelRequests};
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
    let (sender, mut exchanges) = mpsc::channel(MAX_STREAMS);
    let service = service_fn(move |request| {
        let (exchange, response) = Exchange::new(request);
        // If a client resets streams faster than we finish them, its new streams are reset too.
        let _ = sender.try_send(exchange);
        response
    });
    let (executor, _tasks) = ScopedExecutor::new();
    let mut builder = Builder::new(executor);
    builder.max_concurrent_streams(MAX_STREAMS as u32).max_header_list_size(MAX_HEAD_LEN);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(client), service));

    let requests = lease.carry_requests(true);
    let mut watcher = context.gate.watch();
    let serve_all = async {
        let mut running = FuturesUnordered::new();
        let mut is_draining = false;
        loop {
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
                result = connection.as_mut() => {
                    let is_clean = result.is_ok() || running.is_empty();
                    return if is_clean { CloseReason::Done } else { CloseReason::Reset };
                }
            }
        }
    };
    let (Ok(reason) | Err(reason)) = lease.while_valid(pin!(serve_all)).await;
    lease.close(reason);
}

async fn respond(
    context: &ProxyContext,
    Exchange { request, mut responder }: Exchange,
    requests: &TunnelRequests,
    pool: &ConnectionPool,
) {
    let is_head = request.method() == Method::HEAD;
    let attempt = requests.attempt(tunnelled_content(&request, true), RequestLine::of(&request));
    let result = match context.gate.authorize(attempt).await {
        Ok(permit) => forward(context, request, &mut responder, permit, pool).await,
        Err(refusal) => Err(refusal.into()),
    };
    if let Err(ForwardError::Refused(refusal)) = result {
        responder.send(responses::as_response(&refusal, is_head));
    }
}
