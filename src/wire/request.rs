//! Where an HTTP request asks to go.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{
    HeaderMap, {self},
};
use http::uri::{Authority, Scheme};
use http::{Method, Request, Version};

use super::headers::has_unsupported_transfer_coding;
use crate::model::{Content, Host, RequestError, Target, split_port};

/// The target of a CONNECT. Its `Host` field counts for nothing: clients put anything there.
pub fn connect_target<B>(request: &Request<B>) -> Result<Target, RequestError> {
    let fields = request.headers();
    if fields.contains_key(header::TRANSFER_ENCODING)
        || fields.get(header::CONTENT_LENGTH).is_some_and(|length| length != "0")
    {
        return Err(RequestError::ConnectBody);
    }
    let authority = request.uri().authority().filter(|_| request.uri().scheme().is_none());
    target_of(authority, None)
}

/// The target of a request with a whole URL, and what the proxy would send there.
pub fn url_target<B>(request: &Request<B>) -> Result<(Target, Content), RequestError> {
    check_framing(request)?;
    let url = request.uri();
    let (port, content): (_, fn(_) -> _) = match url.scheme().ok_or(RequestError::NoDestination)? {
        scheme if *scheme == Scheme::HTTP => (80, Content::Http),
        scheme if *scheme == Scheme::HTTPS => (443, Content::Tls),
        _ => return Err(RequestError::Scheme),
    };
    let target = target_of(url.authority(), Some(port))?;
    let content = content(Some(target.host.clone()));
    Ok((target, content))
}

/// What a request inside a tunnel is. It names a host only if all its ways of doing so agree.
pub fn tunnelled_content<B>(request: &Request<B>, is_tls: bool) -> Content {
    if request.method() == Method::CONNECT {
        return Content::Malformed;
    }
    let host_of = |authority| split_port(authority).0.parse::<Host>().ok();
    let in_url = request.uri().authority().map(|url| host_of(url.as_str()));
    let host = match (request.version(), request.headers().contains_key(header::HOST)) {
        (Version::HTTP_2, false) => in_url.flatten(),
        _ => host_field(request.headers())
            .and_then(host_of)
            .filter(|host| in_url.is_none_or(|url| url.as_ref() == Some(host))),
    };
    if is_tls { Content::Https(host) } else { Content::Http(host) }
}

/// The password or bearer token that was sent to the proxy. One that cannot be read is empty,
/// and so is wrong rather than missing.
pub fn credential<B>(request: &Request<B>) -> Option<Vec<u8>> {
    let field = request.headers().get(header::PROXY_AUTHORIZATION)?;
    let read = || {
        let (scheme, value) = field.to_str().ok()?.split_once(' ')?;
        if scheme.eq_ignore_ascii_case("bearer") {
            return Some(value.trim().into());
        }
        let pair = BASE64_STANDARD.decode(value.trim()).ok()?;
        let password = pair.splitn(2, |&byte| byte == b':').nth(1)?;
        scheme.eq_ignore_ascii_case("basic").then(|| password.to_vec())
    };
    Some(read().unwrap_or_default())
}

pub fn check_framing<B>(request: &Request<B>) -> Result<(), RequestError> {
    if has_unsupported_transfer_coding(request.headers()) {
        Err(RequestError::TransferCoding)
    } else {
        Ok(())
    }
}

/// The `Host` field, if there is exactly one.
pub(super) fn host_field(fields: &HeaderMap) -> Option<&str> {
    let mut values = fields.get_all(header::HOST).into_iter();
    values.next().filter(|_| values.next().is_none())?.to_str().ok()
}

fn target_of(
    authority: Option<&Authority>,
    default_port: Option<u16>,
) -> Result<Target, RequestError> {
    let authority = authority.ok_or(RequestError::NoDestination)?.as_str();
    if authority.contains('@') {
        return Err(RequestError::Userinfo);
    }
    Ok(Target::parse(authority, default_port)?)
}
