//! Serves `http://sandgate.internal`, where a sandbox can read its own recent denials and ask for a
//! grant.
//!
//! Many clients hide the text of a refusal, so this is how an agent finds out what went wrong.

use std::fmt::Display;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::timeout;

use crate::authz::{Attempt, Refusal, RequestRefusal};
use crate::model::{Note, parse_json_object};
use crate::outbound::{ConnectionPool, Stream};
use crate::policy::GrantRule;
use crate::proxy::{ClientEvent, CloseAction, HttpConnection, ProxyContext};

const MAX_BODY_LEN: usize = 8 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const EXPECTED_BODY: &str = r#"send {"rule": "HOST:PORT", "reason": "WHY"}"#;

/// The body of `POST /requests`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RequestBody {
    rule: GrantRule,
    reason: Option<Note>,
}

struct Reply {
    status: StatusCode,
    /// The methods that the route takes, if the request used another.
    allow: Option<&'static str>,
    body: String,
}

/// Serves one request that comes through a tunnel.
pub async fn serve(
    context: &ProxyContext,
    client: Box<dyn Stream>,
    early: Bytes,
    attempt: Attempt,
) {
    let mut connection =
        HttpConnection::new(context, client, early, &attempt.caller, ConnectionPool::default());
    if let ClientEvent::Request(exchange) = connection.next_event().await {
        let action = respond(context, &mut connection, exchange.request, &attempt).await;
        connection.close(action).await;
    }
}

pub async fn respond(
    context: &ProxyContext,
    connection: &mut HttpConnection<'_>,
    request: Request<Incoming>,
    attempt: &Attempt,
) -> CloseAction {
    let is_head = request.method() == Method::HEAD;
    match connection.drive_until(pin!(route(context, request, attempt))).await {
        Ok(reply) => CloseAction::Respond(reply.render(is_head)),
        Err(refusal) => CloseAction::Refuse { refusal, is_head },
    }
}

async fn route(
    context: &ProxyContext,
    request: Request<Incoming>,
    Attempt { caller, via, .. }: &Attempt,
) -> Result<Reply, Box<Refusal>> {
    let gate = &context.gate;
    gate.require_auth(caller, *via).await?;
    let (head, body) = request.into_parts();
    Ok(match (head.uri.path(), head.method) {
        ("/denials", Method::GET | Method::HEAD) => {
            Reply::new(StatusCode::OK, gate.recent_denials(caller))
        }
        ("/requests", Method::GET | Method::HEAD) => {
            let requests = gate.requests.of_sandbox(caller.sandbox());
            Reply::new(
                StatusCode::OK,
                json!({"sandbox": caller.sandbox().id, "requests": requests}),
            )
        }
        ("/requests", Method::POST) => match read_request(body).await {
            Ok(RequestBody { rule, reason }) => {
                match gate.request_grant(caller, *via, rule, reason).await? {
                    Ok(request) => Reply::new(StatusCode::ACCEPTED, request),
                    Err(refusal) => Reply::error(status_of(&refusal), refusal),
                }
            }
            Err(reply) => reply,
        },
        ("/denials", _) => Reply::wrong_method("GET, HEAD"),
        ("/requests", _) => Reply::wrong_method("GET, HEAD, POST"),
        _ => Reply::error(StatusCode::NOT_FOUND, "no such route: try /denials or /requests"),
    })
}

async fn read_request(body: Incoming) -> Result<RequestBody, Reply> {
    let bad_request = |cause: &dyn Display| {
        Reply::error(StatusCode::BAD_REQUEST, format_args!("{cause}: {EXPECTED_BODY}"))
    };
    match timeout(BODY_TIMEOUT, Limited::new(body, MAX_BODY_LEN).collect()).await {
        Ok(Ok(body)) => parse_json_object(&body.to_bytes()).map_err(|it| bad_request(&it)),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(Reply::error(
            StatusCode::PAYLOAD_TOO_LARGE,
            "the request body is larger than 8 KiB",
        )),
        Ok(Err(_)) | Err(_) => {
            Err(bad_request(&"the request body did not arrive within 10 seconds"))
        }
    }
}

fn status_of(refusal: &RequestRefusal) -> StatusCode {
    match refusal {
        RequestRefusal::NoOperator
        | RequestRefusal::NotGrantable(_)
        | RequestRefusal::Denied(_) => StatusCode::FORBIDDEN,
        RequestRefusal::AlreadyAllowed(_) => StatusCode::CONFLICT,
        RequestRefusal::QueueFull => StatusCode::TOO_MANY_REQUESTS,
    }
}

impl Reply {
    fn new(status: StatusCode, body: impl Serialize) -> Self {
        Self {
            status,
            allow: None,
            body: serde_json::to_string_pretty(&body).unwrap_or_default() + "\n",
        }
    }

    fn error(status: StatusCode, message: impl Display) -> Self {
        Self::new(status, json!({"error": message.to_string()}))
    }

    fn wrong_method(allow: &'static str) -> Self {
        let message = format!("this route takes {allow}");
        Self { allow: Some(allow), ..Self::error(StatusCode::METHOD_NOT_ALLOWED, message) }
    }

    fn render(&self, is_head: bool) -> String {
        let allow = self.allow.map(|methods| format!("Allow: {methods}\r\n")).unwrap_or_default();
        format!(
            "HTTP/1.1 {}\r\n{allow}\
             Content-Type: application/json\r\n\
             Content-Length: {}\r\n\
             Cache-Control: no-store\r\n\
             Connection: close\r\n\r\n{}",
            self.status,
            self.body.len(),
            if is_head { "" } else { &self.body },
        )
    }
}
