//! A refusal as an HTTP response.

use tokio::net::TcpStream;
use tokio::time::timeout;

use super::relay::{abort, linger};
use super::tunnel::SERVER_FIRST_AFTER;
use crate::gate::{Cause, Refusal};
use crate::model::{Failure, Flaw, Reason};
use crate::upstream::Stream;
use crate::wire::hello::{ACCESS_DENIED, HANDSHAKE_RECORD};

/// Answers and closes. The reason phrase says it all, since few clients show the body.
pub async fn refuse(client: impl Stream, refusal: &Refusal, is_head: bool) {
    linger(client, render(refusal, is_head).as_bytes()).await;
}

/// Refuses a client that believes it has reached the origin, in the protocol that it speaks.
pub async fn refuse_unasked(client: TcpStream, refusal: &Refusal) {
    let mut start = [0; 2];
    match timeout(SERVER_FIRST_AFTER, client.peek(&mut start)).await {
        Ok(Ok(1..)) if start == HANDSHAKE_RECORD => linger(client, &ACCESS_DENIED).await,
        Ok(Ok(1..)) => refuse(client, refusal, false).await,
        _ => abort(client),
    }
}

fn render(refusal: &Refusal, is_head: bool) -> String {
    let Refusal { id, cause, summary, remedy, .. } = refusal;
    let (title, error, details) = match cause {
        Cause::Denied(reason) => ("Egress denied", "http_request_denied", reason.as_str()),
        Cause::Malformed(_) => ("Bad request", "http_request_error", Reason::BadRequest.as_str()),
        Cause::Failed(failure) => ("Egress failed", failure.as_str(), failure.as_str()),
    };
    let mut body = format!("{title}: {summary}\nEvent: {id}\n");
    if let Some(remedy) = remedy {
        body += &format!("\n{remedy}\n");
    }
    let extra = match (status(*cause), refusal.retry_after) {
        (407, _) => "Proxy-Authenticate: Basic realm=\"sandgate\"\r\n".into(),
        (_, Some(wait)) => format!("Retry-After: {}\r\n", wait.as_secs() + 1),
        _ => String::new(),
    };
    format!(
        "HTTP/1.1 {} {title}: {summary}\r\n\
         Proxy-Status: sandgate; error={error}; details=\"{details}\"\r\n\
         {extra}\
         Content-Type: text/plain; charset=utf-8\r\n\
         Content-Length: {}\r\n\
         Connection: close\r\n\r\n{}",
        status(*cause),
        body.len(),
        if is_head { "" } else { &body },
    )
}

fn status(cause: Cause) -> u16 {
    use Failure::{ConnectionTimeout, DnsTimeout, ResponseTimeout};
    match cause {
        Cause::Denied(Reason::SelftestFailed) => 503,
        Cause::Denied(Reason::CredentialRequired | Reason::CredentialInvalid) => 407,
        Cause::Denied(Reason::LimitExceeded) => 429,
        // For `private_address` RFC 9209 suggests 502, which npm retries for over a minute.
        Cause::Denied(_) => 403,
        Cause::Malformed(Flaw::UrlTooLong) => 414,
        Cause::Malformed(Flaw::HeadTooLarge) => 431,
        Cause::Malformed(_) => 400,
        Cause::Failed(DnsTimeout | ConnectionTimeout | ResponseTimeout) => 504,
        Cause::Failed(_) => 502,
    }
}
