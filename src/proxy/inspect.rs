//! A tunnel whose TLS the proxy ends, so that it can judge each request.

use std::io::Cursor;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::{ProxyContext, h2, tunnelled_requests};
use crate::authz::Lease;
use crate::model::{Content, Failure};
use crate::outbound::ConnectionPool;
use crate::wire::tls::HTTP_2;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// `hello` is the ClientHello, which has been read already and names the tunnel's host.
pub async fn serve(
    context: &ProxyContext,
    client: TcpStream,
    hello: Bytes,
    pool: ConnectionPool,
    mut lease: Lease,
) {
    let config = match context.ca.as_ref().map(|own| own.server_config_for(&lease.target().host)) {
        Some(Ok(config)) => config,
        Some(Err(_)) => return drop(lease.fail(Failure::Internal)),
        // Only plain HTTP was expected here. It is never relayed unread instead.
        None => return drop(lease.screen(Content::Malformed)),
    };
    let (reader, writer) = client.into_split();
    let client = tokio::io::join(Cursor::new(hello).chain(reader), writer);
    let handshake = timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(config).accept(client));
    let client = match lease.while_valid(pin!(handshake)).await {
        Ok(Ok(Ok(client))) => client,
        Ok(_) => return drop(lease.fail(Failure::ClientTls)),
        Err(reason) => return lease.close(reason),
    };
    if client.get_ref().1.alpn_protocol() == Some(HTTP_2) {
        Box::pin(h2::serve(context, client, pool, lease)).await;
    } else {
        Box::pin(tunnelled_requests::serve(context, client, Bytes::new(), pool, lease, true)).await;
    }
}
