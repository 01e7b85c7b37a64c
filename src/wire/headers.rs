//! Rewrites the headers of requests and responses as a proxy must when it forwards them (RFC 9110
//! §7.6).
//!
//! `proxy::forward` calls this after the request has been authorized.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Version, request, response};

use crate::model::Target;

const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authentication-info",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// These headers make some servers act on a different method, path or host from the one that the
/// policy checked.
const OVERRIDE_HEADERS: [&str; 6] = [
    "x-forwarded-host",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

/// Prepares a request for the origin. `implied_port` is the default port of the request's scheme.
pub fn forward_request(head: &mut request::Parts, target: &Target, implied_port: u16) {
    let headers = &mut head.headers;
    let is_chunked = headers.contains_key(header::TRANSFER_ENCODING);
    let accepts_trailers = has_token(headers, header::TE, "trailers");
    let is_websocket = head.version == Version::HTTP_11 && is_websocket(headers);
    // The client's own `Host` value is kept if it names the target, because request signatures
    // cover its exact bytes.
    let host = host_header(headers)
        .filter(|host| Target::parse(host, Some(implied_port)).as_ref() == Ok(target))
        .and(headers.get(header::HOST).cloned())
        .or_else(|| target.authority(implied_port).try_into().ok());

    remove_hop_by_hop(headers);
    if let Some(host) = host {
        headers.insert(header::HOST, host);
    }
    if is_chunked {
        headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if accepts_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
        headers.append(header::CONNECTION, HeaderValue::from_static("TE"));
    }
    // Only WebSocket upgrades are forwarded. After an upgrade to `h2c`, later requests would reach
    // the origin without being checked.
    if is_websocket {
        upgrade_to_websocket(headers);
    }
    if head.version == Version::HTTP_2 {
        join_cookies(headers);
    }
    add_via(headers, std::mem::replace(&mut head.version, Version::HTTP_11));
    head.uri = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
}

pub fn remove_overrides(headers: &mut HeaderMap) {
    for name in OVERRIDE_HEADERS {
        headers.remove(name);
    }
}

/// Converts the result of `forward_request` to HTTP/2 (RFC 9113 §8.2.2, §8.3.1).
pub fn into_http2(head: &mut request::Parts) -> Option<()> {
    let host = head.headers.remove(header::HOST)?;
    head.headers.remove(header::CONNECTION);
    head.headers.remove(header::TRANSFER_ENCODING);
    let url = http::Uri::builder().scheme("https").authority(host.as_bytes());
    head.uri = url.path_and_query(head.uri.path_and_query()?.clone()).build().ok()?;
    head.version = Version::HTTP_2;
    Some(())
}

/// Prepares a response for the client.
pub fn forward_response(head: &mut response::Parts) {
    let headers = &mut head.headers;
    // `Transfer-Encoding` overrides `Content-Length`, which must then not be forwarded (RFC 9112
    // §6.3).
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    remove_hop_by_hop(headers);
    if head.status == http::StatusCode::SWITCHING_PROTOCOLS {
        upgrade_to_websocket(headers);
    }
    add_via(headers, std::mem::replace(&mut head.version, Version::HTTP_11));
}

pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let is_hop_by_hop = |name: &&HeaderName| HOP_BY_HOP.contains(&name.as_str());
    let named = tokens(headers, header::CONNECTION).filter_map(|name| name.try_into().ok());
    let names: Vec<HeaderName> =
        headers.keys().filter(is_hop_by_hop).cloned().chain(named).collect();
    for name in names {
        headers.remove(name);
    }
}

/// Returns whether the body has a transfer coding other than `chunked`. The proxy would remove the
/// header without decoding such a body.
pub fn has_unsupported_transfer_coding(headers: &HeaderMap) -> bool {
    let mut codings = tokens(headers, header::TRANSFER_ENCODING);
    codings.next().is_some_and(|first| !first.eq_ignore_ascii_case(b"chunked"))
        || codings.next().is_some()
}

/// Returns the value of the `Host` header, if there is exactly one.
pub(super) fn host_header(headers: &HeaderMap) -> Option<&str> {
    let mut values = headers.get_all(header::HOST).into_iter();
    match (values.next(), values.next()) {
        (Some(only), None) => only.to_str().ok(),
        _ => None,
    }
}

pub fn is_websocket(headers: &HeaderMap) -> bool {
    has_token(headers, header::CONNECTION, "upgrade")
        && has_token(headers, header::UPGRADE, "websocket")
}

pub fn expects_continue(headers: &HeaderMap) -> bool {
    has_token(headers, header::EXPECT, "100-continue")
}

fn upgrade_to_websocket(headers: &mut HeaderMap) {
    headers.append(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

/// Joins `Cookie` headers, because HTTP/2 allows several and HTTP/1.1 only one (RFC 9113 §8.2.3).
fn join_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<_> =
        headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}

fn add_via(headers: &mut HeaderMap, received: Version) {
    let via = match received {
        Version::HTTP_10 => const { HeaderValue::from_static("1.0 sandgate") },
        Version::HTTP_2 => const { HeaderValue::from_static("2 sandgate") },
        _ => const { HeaderValue::from_static("1.1 sandgate") },
    };
    headers.append(header::VIA, via);
}

fn has_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|listed| listed.eq_ignore_ascii_case(token.as_bytes()))
}

/// Returns the comma-separated items of every header with this name.
fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}
