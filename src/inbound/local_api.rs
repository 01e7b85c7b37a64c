//! `http://sandgate.internal`, where a sandbox whose client hides a refusal can ask why.

use bytes::Bytes;
use http::{Method, Request};
use hyper::body::Incoming;
use tokio::net::TcpStream;

use crate::authz::Attempt;
use crate::proxy::{ClientEvent, CloseAction, HttpConnection, ProxyContext};

/// Serves one request that comes through a tunnel.
pub async fn serve(context: &ProxyContext, client: TcpStream, early: Bytes, attempt: Attempt) {
    let mut forwarder = HttpConnection::new(context, client, early, &attempt.caller);
    if let ClientEvent::Request(exchange) = forwarder.next().await {
        let parting = answer(context, &exchange.request, &attempt).await;
        forwarder.part(parting).await;
    }
}

pub async fn answer(
    context: &ProxyContext,
    request: &Request<Incoming>,
    attempt: &Attempt,
) -> CloseAction {
    let is_head = request.method() == Method::HEAD;
    let denials = match context.gate.denials_of(&attempt.caller, attempt.via).await {
        Ok(denials) => serde_json::to_string_pretty(&denials).unwrap_or_default(),
        Err(refusal) => return CloseAction::Refused { refusal, is_head },
    };
    let hint = || r#"{"error": "ask for GET http://sandgate.internal/denials"}"#.to_owned();
    let (status, body) = match request.uri().path() {
        "/denials" if is_head || request.method() == Method::GET => ("200 OK", denials + "\n"),
        "/denials" => ("405 Method Not Allowed\r\nAllow: GET, HEAD", hint()),
        _ => ("404 Not Found", hint()),
    };
    CloseAction::Answered(format!(
        "HTTP/1.1 {status}\r\n\
         Content-Type: application/json\r\n\
         Content-Length: {}\r\n\
         Cache-Control: no-store\r\n\
         Connection: close\r\n\r\n{}",
        body.len(),
        if is_head { "" } else { &body },
    ))
}
