//! Extracts the target, the host and the proxy credential from an HTTP request.
//!
//! These are the inputs to authorization. `headers` rewrites the request once it is allowed.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::uri::{Authority, Scheme};
use http::{Method, Request, Uri, Version, header};

use super::headers::{has_unsupported_transfer_coding, host_header};
use crate::model::{Content, Host, RequestError, Target, split_port};

/// Returns the target of a CONNECT request. The `Host` header is ignored, because clients put
/// arbitrary values in it.
pub fn connect_target<B>(request: &Request<B>) -> Result<Target, RequestError> {
    let headers = request.headers();
    if headers.contains_key(header::TRANSFER_ENCODING)
        || headers.get(header::CONTENT_LENGTH).is_some_and(|length| length != "0")
    {
        return Err(RequestError::ConnectBody);
    }
    authority_target(request.uri())
}

/// Returns the target that a CONNECT request's `HOST:PORT` names.
pub(super) fn authority_target(uri: &Uri) -> Result<Target, RequestError> {
    target_of(uri.authority().filter(|_| uri.scheme().is_none()), None)
}

/// Returns the target of a request with an absolute URL, and the content that the proxy would send
/// to it.
pub fn url_target<B>(request: &Request<B>) -> Result<(Target, Content), RequestError> {
    check_framing(request)?;
    let url = request.uri();
    let scheme = url.scheme().ok_or(RequestError::NoDestination)?;
    let is_https = *scheme == Scheme::HTTPS;
    if !is_https && *scheme != Scheme::HTTP {
        return Err(RequestError::Scheme);
    }
    let target = target_of(url.authority(), Some(if is_https { 443 } else { 80 }))?;
    let host = Some(target.host.clone());
    let content = if is_https { Content::Tls(host) } else { Content::Http(host) };
    Ok((target, content))
}

/// Classifies a request inside a tunnel. The result has a host only if the URL and the `Host`
/// header do not disagree about it.
pub fn tunnelled_content<B>(request: &Request<B>, is_tls: bool) -> Content {
    if request.method() == Method::CONNECT {
        return Content::Malformed;
    }
    let host_of = |authority| split_port(authority).0.parse::<Host>().ok();
    let in_url = request.uri().authority().map(|url| host_of(url.as_str()));
    let host = match (request.version(), request.headers().contains_key(header::HOST)) {
        (Version::HTTP_2, false) => in_url.flatten(),
        _ => host_header(request.headers())
            .and_then(host_of)
            .filter(|host| in_url.is_none_or(|url| url.as_ref() == Some(host))),
    };
    if is_tls { Content::Https(host) } else { Content::Http(host) }
}

/// Returns the password or bearer token in `Proxy-Authorization`. A header that cannot be parsed
/// gives an empty credential, so that it is reported as invalid and not as missing.
pub fn credential<B>(request: &Request<B>) -> Option<Vec<u8>> {
    request.headers().get(header::PROXY_AUTHORIZATION).map(|it| parse_credential(it.as_bytes()))
}

pub(super) fn parse_credential(authorization: &[u8]) -> Vec<u8> {
    let read = || {
        let text = str::from_utf8(authorization).ok().filter(|text| text.is_ascii())?;
        let (scheme, value) = text.split_once(' ')?;
        if scheme.eq_ignore_ascii_case("bearer") {
            return Some(value.trim().into());
        }
        let pair = BASE64_STANDARD.decode(value.trim()).ok()?;
        let password = pair.splitn(2, |&byte| byte == b':').nth(1)?;
        scheme.eq_ignore_ascii_case("basic").then(|| password.to_vec())
    };
    read().unwrap_or_default()
}

/// Rejects a request whose body the proxy could not forward unchanged.
pub fn check_framing<B>(request: &Request<B>) -> Result<(), RequestError> {
    if has_unsupported_transfer_coding(request.headers()) {
        Err(RequestError::TransferCoding)
    } else {
        Ok(())
    }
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
