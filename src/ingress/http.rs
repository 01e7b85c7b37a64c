//! The HTTP proxy protocol: CONNECT, and requests with a whole URL.

use std::sync::Arc;

use bytes::Bytes;
use http::Method;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::gate::{Attempt, Caller, RequestLine};
use crate::model::{CloseReason, Flaw, Target, Via};
use crate::session::{Context, Forwarder, Heard, Parting, Tunnel, refuse};
use crate::wire::request::{connect_target, url_target};

const ESTABLISHED: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";

pub async fn serve(context: &Context, client: TcpStream, caller: Arc<Caller>) {
    // Boxed, so that a tunnel does not carry the weight of HTTP for the rest of its life.
    if let Some((tunnel, client, early)) = Box::pin(until_tunnel(context, client, caller)).await {
        tunnel.carry(context, client, early).await;
    }
}

async fn until_tunnel(
    context: &Context,
    client: TcpStream,
    caller: Arc<Caller>,
) -> Option<(Tunnel, TcpStream, Bytes)> {
    let mut forwarder = Forwarder::new(context, client, Bytes::new());
    let target = match forward_until_connect(context, &mut forwarder, &caller).await {
        Ok(target) => target,
        Err(parting) => {
            forwarder.part(parting).await;
            return None;
        }
    };
    let (mut client, early) = forwarder.take_over()?;
    let attempt = Attempt::new(caller, Via::Connect, target);
    match Tunnel::open(context, attempt).await {
        Ok(tunnel) => {
            // If the client is gone, the tunnel finds out and records it.
            let _ = client.write_all(ESTABLISHED).await;
            Some((tunnel, client, early))
        }
        Err(refusal) => {
            refuse(client, &refusal, false).await;
            None
        }
    }
}

async fn forward_until_connect(
    context: &Context,
    forwarder: &mut Forwarder<'_, TcpStream>,
    caller: &Arc<Caller>,
) -> Result<Target, Parting> {
    let (via, flaw): (_, Flaw) = loop {
        let exchange = match forwarder.next().await {
            Heard::Request(exchange) => exchange,
            Heard::Flaw(flaw) => break (Via::Http, flaw),
            Heard::End => return Err(Parting::Graceful),
            Heard::Silence => return Err(Parting::Cut(CloseReason::Idle)),
        };
        if exchange.request.method() == Method::CONNECT {
            match connect_target(&exchange.request) {
                Ok(target) => return Ok(target),
                Err(flaw) => break (Via::Connect, flaw),
            }
        }
        let attempt = match url_target(&exchange.request) {
            Ok((target, content)) => Attempt {
                caller: caller.clone(),
                via: Via::Http,
                target,
                content: Some(content),
                request: Some(RequestLine::of(&exchange.request)),
            },
            Err(flaw) => break (Via::Http, flaw),
        };
        forwarder.forward(exchange, attempt).await?;
    };
    Err(context.gate.malformed(caller, via, flaw).await.into())
}
