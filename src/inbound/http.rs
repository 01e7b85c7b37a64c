//! The HTTP proxy protocol: CONNECT, and requests with a whole URL.

use std::sync::Arc;

use bytes::Bytes;
use http::Method;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::connect::ConnectTarget;
use super::socks5;
use crate::authz::{Attempt, Caller};
use crate::model::{CloseReason, RequestLine, Via};
use crate::proxy::{
    ClientEvent, CloseAction, HttpConnection, ProxyContext, refuse, refuse_at_once,
};
use crate::wire::request::{connect_target, credential, url_target};

const ESTABLISHED: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";

/// Why a connection stops carrying requests, and goes on.
enum Switch {
    Connect(Attempt),
    Socks5,
}

pub async fn serve(context: &ProxyContext, client: TcpStream, caller: Arc<Caller>) {
    // Boxed, so that a tunnel does not carry the weight of HTTP for the rest of its life.
    if let Some((passage, client, early)) = Box::pin(negotiate(context, client, caller)).await {
        passage.carry(context, client, early).await;
    }
}

async fn negotiate(
    context: &ProxyContext,
    client: TcpStream,
    caller: Arc<Caller>,
) -> Option<(ConnectTarget, TcpStream, Bytes)> {
    let mut forwarder = HttpConnection::new(context, client, Bytes::new(), &caller);
    let switch = match forward_until_switch(context, &mut forwarder, &caller).await {
        Ok(switch) => switch,
        Err(parting) => {
            forwarder.part(parting).await;
            return None;
        }
    };
    let (mut client, early) = forwarder.take_over()?;
    let Switch::Connect(attempt) = switch else {
        return socks5::negotiate(context, client, early, caller).await;
    };
    match ConnectTarget::open(context, attempt).await {
        Ok(passage) => {
            // If the client is gone, the tunnel finds out and records it.
            let _ = client.write_all(ESTABLISHED).await;
            Some((passage, client, early))
        }
        Err(refusal) if early.is_empty() => {
            refuse_at_once(client, &refusal);
            None
        }
        Err(refusal) => {
            refuse(client, &refusal, false).await;
            None
        }
    }
}

async fn forward_until_switch(
    context: &ProxyContext,
    forwarder: &mut HttpConnection<'_, TcpStream>,
    peer: &Arc<Caller>,
) -> Result<Switch, CloseAction> {
    let (caller, via, flaw) = loop {
        let exchange = match forwarder.next().await {
            ClientEvent::Request(exchange) => exchange,
            ClientEvent::Socks5 => return Ok(Switch::Socks5),
            ClientEvent::RequestError(flaw) => break (peer.clone(), Via::Http, flaw),
            ClientEvent::End => return Err(CloseAction::Graceful),
            ClientEvent::Silence => return Err(CloseAction::Cut(CloseReason::Idle)),
        };
        // For each request, since a load balancer may put several clients' on one connection.
        let request = &exchange.request;
        let caller = context.gate.authenticate(peer, credential(request).as_deref());
        if request.method() == Method::CONNECT {
            match connect_target(request) {
                Ok(target) => {
                    return Ok(Switch::Connect(Attempt::new(caller, Via::Connect, target)));
                }
                Err(flaw) => break (caller, Via::Connect, flaw),
            }
        }
        let attempt = match url_target(request) {
            Ok((target, content)) => Attempt::new(caller, Via::Http, target)
                .of_request(content, RequestLine::of(request)),
            Err(flaw) => break (caller, Via::Http, flaw),
        };
        forwarder.forward(exchange, attempt).await?;
    };
    Err(context.gate.malformed(&caller, via, flaw).await.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_tunnel_keeps_a_small_future() {
        fn size<'c, F>(_: fn(&'c ProxyContext, TcpStream, Arc<Caller>) -> F) -> usize {
            size_of::<F>()
        }
        assert!(size(serve) <= 1536, "{} bytes", size(serve));
    }
}
