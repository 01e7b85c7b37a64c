//! A tunnel that may carry only HTTP, in which every request must name the tunnel's host.

use std::pin::pin;

use bytes::Bytes;

use super::ProxyContext;
use super::h1::ClientEvent;
use super::http_connection::{CloseAction, HttpConnection};
use crate::authz::{Attempt, Lease};
use crate::model::{CloseReason, Content, RequestError, RequestLine};
use crate::outbound::{ConnectionPool, Stream};
use crate::wire::request::{check_framing, tunnelled_content};

pub async fn serve(
    context: &ProxyContext,
    client: impl Stream,
    early: Bytes,
    pool: ConnectionPool,
    mut lease: Lease,
    is_tls: bool,
) {
    let mut forwarder = HttpConnection::new(context, client, early, lease.caller()).with_pool(pool);
    let attempt = lease.carry_requests(is_tls);
    let ended = lease.while_valid(pin!(forward_all(&mut forwarder, attempt, is_tls))).await;
    let parting = match ended {
        Ok(Ok(parting)) => parting,
        Ok(Err(RequestError::Unparsable)) => {
            lease.screen(Content::Malformed).err().map_or(CloseAction::Graceful, CloseAction::from)
        }
        Ok(Err(flaw)) => lease.deny_flaw(flaw).into(),
        Err(reason) => CloseAction::Cut(reason),
    };
    let reason = forwarder.part(parting).await;
    lease.close(reason);
}

async fn forward_all(
    forwarder: &mut HttpConnection<'_, impl Stream>,
    attempt: impl Fn(Content, RequestLine) -> Attempt,
    is_tls: bool,
) -> Result<CloseAction, RequestError> {
    loop {
        let exchange = match forwarder.next().await {
            ClientEvent::Request(exchange) => exchange,
            ClientEvent::RequestError(flaw) => return Err(flaw),
            ClientEvent::Socks5 => return Err(RequestError::Unparsable),
            ClientEvent::End => return Ok(CloseAction::Graceful),
            ClientEvent::Silence => return Ok(CloseAction::Cut(CloseReason::Idle)),
        };
        check_framing(&exchange.request)?;
        let attempt = attempt(
            tunnelled_content(&exchange.request, is_tls),
            RequestLine::of(&exchange.request),
        );
        if let Err(parting) = forwarder.forward(exchange, attempt).await {
            return Ok(parting);
        }
    }
}
