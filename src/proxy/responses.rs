//! Turns a `Refusal` into an HTTP response, and sends it.
//!
//! The reason is in the status line as well as the body, because few clients show the body of a
//! failed CONNECT. The `Proxy-Status` header (RFC 9209) has it for programs.

use std::fmt::Write;

use http::Response;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::client_socket::ClientSocket;
use super::close::{linger, reset, send_with_fin};
use super::sniff::SERVER_FIRST_DELAY;
use crate::authz::{Cause, Refusal};
use crate::model::{Failure, Reason, RequestError};
use crate::outbound::Stream;
use crate::wire::client_hello::{ACCESS_DENIED, HANDSHAKE_RECORD, INTERNAL_ERROR};

/// Sends the response, and waits for the client to close.
pub async fn refuse(client: impl Stream, refusal: &Refusal, is_head: bool) {
    linger(client, render(refusal, is_head).as_bytes()).await;
}

/// Sends the response without waiting, so that the socket can be dropped at once.
pub fn refuse_immediately(client: &TcpStream, refusal: &Refusal) {
    send_with_fin(client, render(refusal, false).as_bytes());
}

/// Refuses a client that believes it has reached the origin, in the protocol that it speaks.
pub async fn refuse_transparent(client: ClientSocket, refusal: &Refusal) {
    let alert = match refusal.cause {
        Cause::Denied(_) | Cause::Malformed(_) => &ACCESS_DENIED,
        Cause::Failed(_) => &INTERNAL_ERROR,
    };
    let mut start = [0; 2];
    match timeout(SERVER_FIRST_DELAY, client.peek(&mut start)).await {
        Ok(Ok(1..)) if start == HANDSHAKE_RECORD => linger(client, alert).await,
        Ok(Ok(1..)) => refuse(client, refusal, false).await,
        _ => reset(client),
    }
}

/// Builds the response for HTTP/2, which has no reason phrase and keeps the connection open.
pub(super) fn as_response(refusal: &Refusal, is_head: bool) -> Response<String> {
    let (_, body) = body_text(refusal);
    let mut response = Response::builder().status(status(refusal.cause));
    for (name, value) in headers(refusal, &body) {
        response = response.header(name, value);
    }
    response.body(if is_head { String::new() } else { body }).unwrap_or_default()
}

fn render(refusal: &Refusal, is_head: bool) -> String {
    let (phrase_len, body) = body_text(refusal);
    let mut text = String::with_capacity(2 * body.len() + 256);
    let _ = write!(text, "HTTP/1.1 {} {}\r\n", status(refusal.cause), &body[..phrase_len]);
    headers(refusal, &body).for_each(|(name, value)| text.extend([name, ": ", &value, "\r\n"]));
    text + "Connection: close\r\n\r\n" + if is_head { "" } else { &body }
}

/// Returns the length of the body's first line, which is also the reason phrase, and the body.
fn body_text(Refusal { id, cause, summary, remedy, .. }: &Refusal) -> (usize, String) {
    let title = match cause {
        Cause::Denied(_) => "Egress denied: ",
        Cause::Malformed(_) => "Bad request: ",
        Cause::Failed(_) => "Egress failed: ",
    };
    let mut body =
        String::with_capacity(64 + summary.len() + remedy.as_ref().map_or(0, String::len));
    let _ = writeln!(body, "{title}{summary}\nEvent: {id}");
    body.extend(remedy.iter().flat_map(|remedy| ["\n", remedy, "\n"]));
    (title.len() + summary.len(), body)
}

fn headers(refusal: &Refusal, body: &str) -> impl Iterator<Item = (&'static str, String)> + use<> {
    let (error, details) = match refusal.cause {
        Cause::Denied(reason) => ("http_request_denied", reason.into_str()),
        Cause::Malformed(_) => ("http_request_error", Reason::BadRequest.into_str()),
        Cause::Failed(failure) => (failure.into_str(), failure.into_str()),
    };
    let extra = match (status(refusal.cause), refusal.retry_after) {
        (407, _) => Some(("Proxy-Authenticate", r#"Basic realm="sandgate""#.into())),
        (_, wait) => wait.map(|wait| ("Retry-After", (wait.as_secs() + 1).to_string())),
    };
    let usual = [
        ("Proxy-Status", ["sandgate; error=", error, "; details=\"", details, "\""].concat()),
        ("Content-Type", "text/plain; charset=utf-8".into()),
        ("Content-Length", body.len().to_string()),
    ];
    usual.into_iter().chain(extra)
}

fn status(cause: Cause) -> u16 {
    use Failure::{ConnectionTimeout, DnsTimeout, ResponseTimeout};
    match cause {
        Cause::Denied(reason) => reason.info().status,
        Cause::Malformed(RequestError::UrlTooLong) => 414,
        Cause::Malformed(RequestError::HeadTooLarge) => 431,
        Cause::Malformed(_) => 400,
        Cause::Failed(DnsTimeout | ConnectionTimeout | ResponseTimeout) => 504,
        Cause::Failed(_) => 502,
    }
}
