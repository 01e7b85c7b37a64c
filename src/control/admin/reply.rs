//! The forms that the admin API answers in.

use http::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use http::{Response, StatusCode};
use serde_json::{Value, json};

pub type Reply = Response<String>;

pub fn text(status: StatusCode, line: &str) -> Reply {
    respond(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

pub fn problem(status: StatusCode, error: &str) -> Reply {
    as_json(status, &json!({ "error": error }))
}

pub fn as_json(status: StatusCode, value: &Value) -> Reply {
    respond(status, "application/json", format!("{value:#}\n"))
}

pub fn respond(status: StatusCode, content_type: &'static str, body: String) -> Reply {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn with_field(mut reply: Reply, name: HeaderName, value: &'static str) -> Reply {
    reply.headers_mut().insert(name, HeaderValue::from_static(value));
    reply
}
