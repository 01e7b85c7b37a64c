//! A tunnel that may carry only HTTP, in which every request must name the tunnel's host.

use bytes::Bytes;
use tokio::net::TcpStream;

use super::{Context, Forwarder, Heard, Parting};
use crate::gate::{Attempt, Lease, RequestLine};
use crate::model::{CloseReason, Content, Flaw};
use crate::upstream::{Metered, Origin};
use crate::wire::request::{check_framing, tunnelled_content};

pub async fn serve(
    context: &Context,
    client: TcpStream,
    early: Bytes,
    origin: Metered,
    mut lease: Lease,
) {
    let mut forwarder = Forwarder::new(context, client, early, lease.caller());
    let attempt = lease.carry_requests();
    match Origin::over(origin, &lease, None).await {
        Ok(origin) => forwarder.start_on(origin).await,
        Err(failure) => return drop(lease.fail(failure)),
    }
    let parting = match lease.while_valid(forward_all(&mut forwarder, attempt)).await {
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
    forwarder: &mut Forwarder<'_, TcpStream>,
    attempt: impl Fn(Content, RequestLine) -> Attempt,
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
        let attempt =
            attempt(tunnelled_content(&exchange.request), RequestLine::of(&exchange.request));
        if let Err(parting) = forwarder.forward(exchange, attempt).await {
            return Ok(parting);
        }
    }
}
