//! Serves `http://sandgate.internal`, where a sandbox can read its own recent denials.
//!
//! Many clients hide the text of a refusal, so this is how an agent finds out what went wrong.

use bytes::Bytes;
use http::{Method, Request};
use hyper::body::Incoming;

use crate::authz::Attempt;
use crate::outbound::{ConnectionPool, Stream};
use crate::proxy::{ClientEvent, CloseAction, HttpConnection, ProxyContext};

/// Serves one request that comes through a tunnel.
pub async fn serve(context: &ProxyContext, client: impl Stream, early: Bytes, attempt: Attempt) {
    let mut connection =
        HttpConnection::new(context, client, early, &attempt.caller, ConnectionPool::default());
    if let ClientEvent::Request(exchange) = connection.next_event().await {
        let action = respond(context, &exchange.request, &attempt).await;
        connection.close(action).await;
    }
}

pub async fn respond(
    context: &ProxyContext,
    request: &Request<Incoming>,
    attempt: &Attempt,
) -> CloseAction {
    let is_head = request.method() == Method::HEAD;
    let denials = match context.gate.recent_denials(&attempt.caller, attempt.via).await {
        Ok(denials) => serde_json::to_string_pretty(&denials).unwrap_or_default(),
        Err(refusal) => return CloseAction::Refuse { refusal, is_head },
    };
    let hint =
        || r#"{"error": "the only route is GET http://sandgate.internal/denials"}"#.to_owned();
    let (status, body) = match request.uri().path() {
        "/denials" if is_head || request.method() == Method::GET => ("200 OK", denials + "\n"),
        "/denials" => ("405 Method Not Allowed\r\nAllow: GET, HEAD", hint()),
        _ => ("404 Not Found", hint()),
    };
    CloseAction::Respond(format!(
        "HTTP/1.1 {status}\r\n\
         Content-Type: application/json\r\n\
         Content-Length: {}\r\n\
         Cache-Control: no-store\r\n\
         Connection: close\r\n\r\n{}",
        body.len(),
        if is_head { "" } else { &body },
    ))
}
