//! Rewrites the headers of requests and responses as a proxy must when it forwards them (RFC 9110
//! §7.6).
//!
//! `proxy::forward` calls this after the request has been authorized.

use bytes::{BufMut, BytesMut};
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::uri::Authority;
use http::{Request, StatusCode, Version, request, response};

use crate::model::Target;

pub const MAX_REQUEST_HEAD_LEN: usize = 64 * 1024;
pub const MAX_RESPONSE_HEAD_LEN: usize = 128 * 1024;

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
pub fn forward_request(
    head: &mut request::Parts,
    has_body: bool,
    target: &Target,
    implied_port: u16,
) {
    let headers = &mut head.headers;
    let accepts_trailers = has_token(headers, header::TE, "trailers");
    let is_websocket = head.version == Version::HTTP_11 && is_websocket(headers);
    // The client's own `Host` or `:authority` is kept if it names the target, because request
    // signatures cover its exact bytes.
    let names_target = |host: &&str| target.is_named_by(host, implied_port);
    let authority = head.uri.authority().filter(|_| head.version == Version::HTTP_2);
    let host = host_header(headers)
        .filter(names_target)
        .and(headers.get(header::HOST).cloned())
        .or_else(|| authority.map(Authority::as_str).filter(names_target)?.try_into().ok())
        .or_else(|| target.authority(implied_port).try_into().ok());

    remove_hop_by_hop(headers);
    if let Some(host) = host {
        headers.insert(header::HOST, host);
    }
    if has_body && !headers.contains_key(header::CONTENT_LENGTH) {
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
    normalize_length(headers);
    add_via(headers, std::mem::replace(&mut head.version, Version::HTTP_11));
    head.uri = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
}

pub fn remove_overrides(headers: &mut HeaderMap) {
    remove_listed(headers, &OVERRIDE_HEADERS);
}

/// Reads the names that are present, because that is faster than looking up each name in the list.
fn remove_listed(headers: &mut HeaderMap, list: &[&str]) {
    while let Some(name) = headers.keys().find(|name| list.contains(&name.as_str())) {
        headers.remove(name.clone());
    }
}

/// Converts the result of `forward_request` to HTTP/2 (RFC 9113 §8.2.2, §8.3.1).
pub fn to_http2(head: &request::Parts) -> Option<Request<()>> {
    let mut request = Request::new(());
    let is_kept = |name: &HeaderName| {
        !matches!(*name, header::HOST | header::CONNECTION | header::TRANSFER_ENCODING)
    };
    let headers = request.headers_mut();
    headers.try_reserve(head.headers.keys_len()).ok()?;
    for (name, value) in head.headers.iter().filter(|(name, _)| is_kept(name)) {
        headers.append(name, value.clone());
    }
    let host = head.headers.get(header::HOST)?;
    let url = http::Uri::builder().scheme("https").authority(host.as_bytes());
    let mut path = head.uri.path_and_query()?.clone();
    if path.as_str().starts_with('?') {
        path = path.to_string().try_into().ok()?;
    }
    *request.uri_mut() = url.path_and_query(path).build().ok()?;
    *request.method_mut() = head.method.clone();
    *request.version_mut() = Version::HTTP_2;
    Some(request)
}

/// Returns whether a final response follows this one on the same connection.
pub fn is_interim(status: StatusCode) -> bool {
    status.is_informational() && status != StatusCode::SWITCHING_PROTOCOLS
}

/// Writes an interim response in HTTP/1.1, which hyper's server cannot send.
pub fn write_interim(head: &response::Parts, output: &mut BytesMut) {
    let reason = head.status.canonical_reason().unwrap_or_default();
    for part in ["HTTP/1.1 ", head.status.as_str(), " ", reason, "\r\n"] {
        output.put_slice(part.as_bytes());
    }
    for (name, value) in &head.headers {
        for part in [name.as_ref(), &b": "[..], value.as_bytes(), b"\r\n"] {
            output.put_slice(part);
        }
    }
    output.put_slice(b"\r\n");
}

/// Rewrites a `Content-Length` such as `5, 5` or `05` as `5` (RFC 9110 §8.6). hyper and `h2` have
/// checked that the numbers agree, wherever a body depends on them.
fn normalize_length(headers: &mut HeaderMap) {
    let is_canonical = |digits: &[u8]| !matches!(digits, [b'0', _, ..]);
    let (digits, is_single) = {
        let mut all = tokens(headers, header::CONTENT_LENGTH);
        let Some(first) = all.next() else { return };
        (first, all.next().is_none())
    };
    match str::from_utf8(digits).ok().and_then(|digits| digits.parse::<u64>().ok()) {
        Some(_) if is_single && is_canonical(digits) => {}
        Some(length) => drop(headers.insert(header::CONTENT_LENGTH, length.into())),
        None => drop(headers.remove(header::CONTENT_LENGTH)),
    }
}

/// Removes the trailers that could change a message's framing or destination, if the next hop merged
/// them into its headers (RFC 9110 §6.5.1).
pub fn forward_trailers(trailers: &mut HeaderMap) {
    remove_hop_by_hop(trailers);
    for name in [header::CONTENT_LENGTH, header::CONTENT_ENCODING, header::HOST] {
        trailers.remove(name);
    }
}

pub fn forward_request_trailers(trailers: &mut HeaderMap) {
    forward_trailers(trailers);
    remove_overrides(trailers);
    for name in [header::AUTHORIZATION, header::MAX_FORWARDS] {
        trailers.remove(name);
    }
}

/// Prepares a response for the client.
pub fn forward_response(head: &mut response::Parts) {
    let headers = &mut head.headers;
    // hyper has removed a `Content-Length` beside `Transfer-Encoding` (RFC 9112 §6.3).
    normalize_length(headers);
    // A client might wait for the body that these cannot have (RFC 9110 §8.6).
    let has_length = headers.get(header::CONTENT_LENGTH).is_some_and(|length| length != "0");
    if head.status.is_informational() || (head.status == StatusCode::NO_CONTENT && has_length) {
        headers.remove(header::CONTENT_LENGTH);
    }
    remove_hop_by_hop(headers);
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        upgrade_to_websocket(headers);
    }
    add_via(headers, std::mem::replace(&mut head.version, Version::HTTP_11));
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    if headers.contains_key(header::CONNECTION) {
        let named = tokens(headers, header::CONNECTION).filter_map(|name| name.try_into().ok());
        for name in named.collect::<Vec<HeaderName>>() {
            headers.remove(name);
        }
    }
    remove_listed(headers, &HOP_BY_HOP);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_authority_keeps_its_spelling_if_it_names_the_target() {
        let target = Target::parse("a.test", Some(443)).unwrap();
        for (sent, forwarded) in [("a.test:443", "a.test:443"), ("a.test:1", "a.test")] {
            let request = Request::get(format!("https://{sent}/")).version(Version::HTTP_2);
            let mut head = request.body(()).unwrap().into_parts().0;
            forward_request(&mut head, false, &target, 443);
            assert_eq!(head.headers[header::HOST], forwarded);
        }
    }
}
