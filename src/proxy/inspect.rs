//! Tunnels whose HTTP requests are judged one by one. Every request must name the tunnel's host.
//!
//! On an inspected host, the proxy first decrypts the client's TLS with a certificate from its own
//! CA. A tunnel to a port that allows only plain HTTP skips that step.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::context::ProxyContext;
use super::h1::ClientEvent;
use super::h2;
use super::http_connection::{CloseAction, HttpConnection};
use super::rewind_io::RewindIo;
use crate::authz::{Lease, TunnelRequests};
use crate::model::{CloseReason, Content, Failure, RequestError, RequestLine};
use crate::outbound::{ConnectionPool, Stream, Unscreened};
use crate::wire::request::{check_framing, tunnelled_content};
use crate::wire::tls::HTTP_2;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn serve_plain(
    context: &ProxyContext,
    client: impl Stream,
    early: Bytes,
    origin: Unscreened,
) {
    let (pool, lease) = ConnectionPool::for_tunnel(origin);
    let connection = HttpConnection::new(context, client, early, lease.caller(), pool);
    serve_http1(connection, lease, false).await;
}

/// `client_hello` has already been read from the client, and names the tunnel's host.
pub async fn serve_tls(
    context: &ProxyContext,
    client: impl Stream + 'static,
    client_hello: Bytes,
    origin: Unscreened,
) {
    let (pool, mut lease) = ConnectionPool::for_tunnel(origin);
    let Some(ca) = &context.ca else {
        // A policy needs no CA if it inspects only plain HTTP. TLS is then denied, never relayed.
        return drop(lease.authorize_protocol(Content::Malformed));
    };
    let Ok(config) = ca.server_config_for(&lease.target().host) else {
        return drop(lease.fail(Failure::Internal));
    };
    let handshake = TlsAcceptor::from(config).accept(RewindIo::new(client, client_hello));
    let client = match lease.while_valid(pin!(timeout(HANDSHAKE_TIMEOUT, handshake))).await {
        Ok(Ok(Ok(client))) => client,
        Ok(_) => return drop(lease.fail(Failure::ClientTls)),
        Err(reason) => return lease.close(reason),
    };
    if client.get_ref().1.alpn_protocol() == Some(HTTP_2) {
        Box::pin(h2::serve(context, client, pool, lease)).await;
    } else {
        let connection = HttpConnection::new(context, client, Bytes::new(), lease.caller(), pool);
        Box::pin(serve_http1(connection, lease, true)).await;
    }
}

async fn serve_http1(
    mut connection: HttpConnection<'_, impl Stream>,
    mut lease: Lease,
    is_tls: bool,
) {
    let requests = lease.carry_requests(is_tls);
    let ended = lease.while_valid(pin!(forward_all(&mut connection, &requests, is_tls))).await;
    let action = match ended {
        Ok(Ok(action)) => action,
        Ok(Err(RequestError::Unparsable)) => match lease.authorize_protocol(Content::Malformed) {
            Ok(()) => CloseAction::Graceful,
            Err(refusal) => refusal.into(),
        },
        Ok(Err(error)) => lease.deny_malformed(error).into(),
        Err(reason) => CloseAction::Abort(reason),
    };
    let reason = connection.close(action).await;
    lease.close(reason);
}

async fn forward_all(
    connection: &mut HttpConnection<'_, impl Stream>,
    requests: &TunnelRequests,
    is_tls: bool,
) -> Result<CloseAction, RequestError> {
    loop {
        let exchange = match connection.next_event().await {
            ClientEvent::Request(exchange) => exchange,
            ClientEvent::Malformed(error) => return Err(error),
            ClientEvent::Socks5 => return Err(RequestError::Unparsable),
            ClientEvent::End => return Ok(CloseAction::Graceful),
            ClientEvent::Idle => return Ok(CloseAction::Abort(CloseReason::Idle)),
        };
        let request = &exchange.request;
        check_framing(request)?;
        let attempt =
            requests.attempt(tunnelled_content(request, is_tls), RequestLine::of(request));
        if let Err(action) = connection.forward(exchange, attempt).await {
            return Ok(action);
        }
    }
}
