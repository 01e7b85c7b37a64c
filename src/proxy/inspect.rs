//! Tunnels whose HTTP requests are judged one by one. Every request must name the tunnel's host.
//!
//! On an inspected host, the proxy first decrypts the client's TLS with a certificate from its own
//! CA. A tunnel to a port that allows only plain HTTP skips that step.

use std::io;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use rustls::AlertDescription::{BadCertificate, CertificateUnknown, UnknownCA};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::close::linger;
use super::context::ProxyContext;
use super::h1::ClientEvent;
use super::h2;
use super::http_connection::{CloseAction, HttpConnection};
use super::rewind_io::RewindIo;
use crate::authz::{Lease, TunnelRequests};
use crate::model::{CloseReason, Content, Failure, RequestError, RequestLine};
use crate::outbound::{ConnectionPool, Stream, Unscreened};
use crate::wire::client_hello::{ACCESS_DENIED, INTERNAL_ERROR};
use crate::wire::request::{check_framing, tunnelled_content};
use crate::wire::tls::{HTTP_2, describe_handshake_error, rustls_error};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn serve_plain(
    context: &ProxyContext,
    client: Box<dyn Stream>,
    early: Bytes,
    origin: Unscreened,
) {
    let (pool, lease) = ConnectionPool::for_tunnel(origin);
    let connection = HttpConnection::new(context, client, early, lease.caller(), pool);
    serve_http1(connection, lease, false).await;
}

/// `client_hello` has already been read from the client, and names no host but the tunnel's.
pub async fn serve_tls(
    context: &ProxyContext,
    client: Box<dyn Stream>,
    client_hello: Bytes,
    origin: Unscreened,
) {
    let (pool, mut lease) = ConnectionPool::for_tunnel(origin);
    let Some(ca) = &context.ca else {
        // A policy needs no CA if it inspects only plain HTTP. TLS is then denied, never relayed.
        let _ = lease.authorize_protocol(Content::Tls(Some(lease.target().host.clone())));
        return linger(client, &ACCESS_DENIED).await;
    };
    let Ok(config) = ca.server_config_for(&lease.target().host) else {
        lease.fail(Failure::Internal.because("its CA could not sign a certificate for the host"));
        return linger(client, &INTERNAL_ERROR).await;
    };
    let handshake = TlsAcceptor::from(config).accept(RewindIo::new(client, client_hello));
    let client = match lease.while_valid(pin!(timeout(HANDSHAKE_TIMEOUT, handshake))).await {
        Ok(Ok(Ok(client))) => client,
        Ok(Ok(Err(error))) => {
            return drop(lease.fail(Failure::ClientTls.because(describe_client_error(&error))));
        }
        Ok(Err(_)) => {
            let detail = format!("it took more than {} seconds", HANDSHAKE_TIMEOUT.as_secs());
            return drop(lease.fail(Failure::ClientTls.because(detail)));
        }
        Err(reason) => return lease.close(reason),
    };
    if client.get_ref().1.alpn_protocol() == Some(HTTP_2) {
        Box::pin(h2::serve(context, client, pool, lease)).await;
    } else {
        let connection =
            HttpConnection::new(context, Box::new(client), Bytes::new(), lease.caller(), pool);
        Box::pin(serve_http1(connection, lease, true)).await;
    }
}

fn describe_client_error(error: &io::Error) -> String {
    let what = describe_handshake_error(error, "the client");
    match rustls_error(error) {
        // Some clients, such as Node.js, reject a certificate by closing the connection.
        None
        | Some(rustls::Error::AlertReceived(UnknownCA | BadCertificate | CertificateUnknown)) => {
            format!(
                "{what}. The host is inspected, so the client must trust the proxy's CA and must \
                 not pin a certificate"
            )
        }
        Some(_) => what,
    }
}

async fn serve_http1(mut connection: HttpConnection<'_>, mut lease: Lease, is_tls: bool) {
    let requests = lease.carry_requests(is_tls);
    let ended = lease.while_valid(pin!(forward_all(&mut connection, &requests, is_tls))).await;
    let action = match ended {
        Ok(Ok(action)) => action,
        Ok(Err(RequestError::Unparsable)) => match lease.authorize_protocol(Content::Opaque) {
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
    connection: &mut HttpConnection<'_>,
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
