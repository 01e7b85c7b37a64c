//! A tunnel that may carry only HTTP, in which every request must name the tunnel's host.

use std::pin::pin;

use bytes::Bytes;

use super::Context;
use super::h1::Heard;
use super::http_connection::{Forwarder, Parting};
use crate::authz::{Attempt, Lease};
use crate::model::{CloseReason, Content, Flaw, RequestLine};
use crate::outbound::{Pool, Stream};
use crate::wire::request::{check_framing, tunnelled_content};

pub async fn serve(
    context: &Context,
    client: impl Stream,
    early: Bytes,
    pool: Pool,
    mut lease: Lease,
    is_tls: bool,
) {
    let mut forwarder = Forwarder::new(context, client, early, lease.caller()).with_pool(pool);
    let attempt = lease.carry_requests(is_tls);
    let ended = lease.while_valid(pin!(forward_all(&mut forwarder, attempt, is_tls))).await;
    let parting = match ended {
        Ok(Ok(parting)) => parting,
        Ok(Err(Flaw::Unparsable)) => {
            lease.screen(Content::Malformed).err().map_or(Parting::Graceful, Parting::from)
        }
        Ok(Err(flaw)) => lease.deny_flaw(flaw).into(),
        Err(reason) => Parting::Cut(reason),
    };
    let reason = forwarder.part(parting).await;
    lease.close(reason);
}

async fn forward_all(
    forwarder: &mut Forwarder<'_, impl Stream>,
    attempt: impl Fn(Content, RequestLine) -> Attempt,
    is_tls: bool,
) -> Result<Parting, Flaw> {
    loop {
        let exchange = match forwarder.next().await {
            Heard::Request(exchange) => exchange,
            Heard::Flaw(flaw) => return Err(flaw),
            Heard::Socks5 => return Err(Flaw::Unparsable),
            Heard::End => return Ok(Parting::Graceful),
            Heard::Silence => return Ok(Parting::Cut(CloseReason::Idle)),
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
