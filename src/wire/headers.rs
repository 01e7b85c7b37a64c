//! What a proxy must do to a message's fields as it passes them on (RFC 9110 §7.6).

use http::header::{
    HeaderMap, HeaderName, HeaderValue, {self},
};
use http::{Version, request, response};

use super::request::host_field;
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

/// With these, some servers act on another method, path or host than the one that was judged.
const OVERRIDES: [&str; 6] = [
    "x-forwarded-host",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

/// Readies a request for the origin. `implied_port` is its scheme's.
pub fn forward_request(head: &mut request::Parts, target: &Target, implied_port: u16) {
    let fields = &mut head.headers;
    let is_chunked = fields.contains_key(header::TRANSFER_ENCODING);
    let takes_trailers = lists(fields, header::TE, "trailers");
    let is_websocket = head.version == Version::HTTP_11 && is_websocket(fields);
    // The client's own spelling is kept where it is true, since signatures cover it.
    let host = host_field(fields)
        .filter(|host| Target::parse(host, Some(implied_port)).as_ref() == Ok(target))
        .and(fields.get(header::HOST).cloned())
        .or_else(|| target.authority(implied_port).try_into().ok());

    remove_hop_by_hop(fields);
    if let Some(host) = host {
        fields.insert(header::HOST, host);
    }
    if is_chunked {
        fields.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if takes_trailers {
        fields.insert(header::TE, HeaderValue::from_static("trailers"));
        fields.append(header::CONNECTION, HeaderValue::from_static("TE"));
    }
    // No other upgrade is passed on: after `h2c`, requests would go by unjudged.
    if is_websocket {
        upgrade_to_websocket(fields);
    }
    if head.version == Version::HTTP_2 {
        join_cookies(fields);
    }
    add_via(fields, std::mem::replace(&mut head.version, Version::HTTP_11));
    head.uri = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
}

pub fn remove_overrides(fields: &mut HeaderMap) {
    OVERRIDES.into_iter().for_each(|name| drop(fields.remove(name)));
}

/// Turns a request that is ready for an origin into HTTP/2's form (RFC 9113 §8.2.2, §8.3.1).
pub fn into_http_2(head: &mut request::Parts) -> Option<()> {
    let host = head.headers.remove(header::HOST)?;
    head.headers.remove(header::CONNECTION);
    head.headers.remove(header::TRANSFER_ENCODING);
    let url = http::Uri::builder().scheme("https").authority(host.as_bytes());
    head.uri = url.path_and_query(head.uri.path_and_query()?.clone()).build().ok()?;
    head.version = Version::HTTP_2;
    Some(())
}

/// Readies a response for the client.
pub fn forward_response(head: &mut response::Parts) {
    let fields = &mut head.headers;
    // RFC 9112 §6.3: the coding overrides the length, which must not be passed on.
    if fields.contains_key(header::TRANSFER_ENCODING) {
        fields.remove(header::CONTENT_LENGTH);
    }
    remove_hop_by_hop(fields);
    if head.status == http::StatusCode::SWITCHING_PROTOCOLS {
        upgrade_to_websocket(fields);
    }
    add_via(fields, std::mem::replace(&mut head.version, Version::HTTP_11));
}

pub fn remove_hop_by_hop(fields: &mut HeaderMap) {
    let is_hop_by_hop = |name: &&HeaderName| HOP_BY_HOP.contains(&name.as_str());
    let named = tokens(fields, header::CONNECTION).filter_map(|name| name.try_into().ok());
    let names: Vec<HeaderName> =
        fields.keys().filter(is_hop_by_hop).cloned().chain(named).collect();
    for name in names {
        fields.remove(name);
    }
}

/// Whether the body is in a transfer coding that we would take off without undoing.
pub fn has_unsupported_transfer_coding(fields: &HeaderMap) -> bool {
    let mut codings = tokens(fields, header::TRANSFER_ENCODING);
    codings.next().is_some_and(|first| !first.eq_ignore_ascii_case(b"chunked"))
        || codings.next().is_some()
}

pub fn is_websocket(fields: &HeaderMap) -> bool {
    lists(fields, header::CONNECTION, "upgrade") && lists(fields, header::UPGRADE, "websocket")
}

pub fn expects_continue(fields: &HeaderMap) -> bool {
    lists(fields, header::EXPECT, "100-continue")
}

fn upgrade_to_websocket(fields: &mut HeaderMap) {
    fields.append(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    fields.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

/// HTTP/2 may split the field, and HTTP/1.1 may not (RFC 9113 §8.2.3).
fn join_cookies(fields: &mut HeaderMap) {
    let crumbs: Vec<_> = fields.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if crumbs.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))
    {
        fields.insert(header::COOKIE, joined);
    }
}

fn add_via(fields: &mut HeaderMap, received: Version) {
    let via = match received {
        Version::HTTP_10 => const { HeaderValue::from_static("1.0 sandgate") },
        Version::HTTP_2 => const { HeaderValue::from_static("2 sandgate") },
        _ => const { HeaderValue::from_static("1.1 sandgate") },
    };
    fields.append(header::VIA, via);
}

fn lists(fields: &HeaderMap, name: HeaderName, token: &str) -> bool {
    tokens(fields, name).any(|listed| listed.eq_ignore_ascii_case(token.as_bytes()))
}

fn tokens(fields: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let values = fields.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}
