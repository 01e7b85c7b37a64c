//! Parses the destination or request that a policy's `tests` and `sandgate explain` ask about.

use http::Method;

use super::inspection::{MethodError, parse_method};
use super::pattern::{PatternError, parse_destination};
use crate::model::{RequestLine, Target};

#[derive(Clone, Debug)]
pub struct TestRequest {
    pub target: Target,
    /// The method and path, or `None` to ask only about the connection.
    pub request: Option<RequestLine>,
}

#[derive(Debug, thiserror::Error)]
pub enum TestRequestError {
    #[error("a path needs a full URL: begin with https:// or http://, or write only the host")]
    PathWithoutScheme,
    #[error("the path has a character that a URL cannot contain: percent-encode it")]
    InvalidPath,
    #[error("write the port after a colon, with no space, as in app.example.com:8000")]
    PortAfterSpace,
    #[error(transparent)]
    Method(#[from] MethodError),
    #[error(transparent)]
    Destination(#[from] PatternError),
}

/// Parses `HOST[:PORT]` or `[METHOD] URL`. A URL with a path and no method is a GET.
pub fn parse_test_request(text: &str) -> Result<TestRequest, TestRequestError> {
    let (method, url) = match text.trim().split_once(' ') {
        Some((_, port)) if port.trim().parse::<u16>().is_ok() => {
            return Err(TestRequestError::PortAfterSpace);
        }
        Some((method, url)) => (Some(parse_method(method)?), url.trim()),
        None => (None, text.trim()),
    };
    let host_start = url.find("://").map_or(0, |at| at + "://".len());
    let path_start =
        url[host_start..].find(['/', '?', '#']).map_or(url.len(), |at| host_start + at);
    let (destination, path) = url.split_at(path_start);
    if host_start == 0 && method.is_none() && !path.is_empty() {
        return Err(TestRequestError::PathWithoutScheme);
    }
    let path = path.split(['?', '#']).next().filter(|path| !path.is_empty()).unwrap_or("/");
    let method = method.or((path != "/").then_some(Method::GET));
    let path = path.parse().map_err(|_| TestRequestError::InvalidPath)?;
    Ok(TestRequest {
        target: parse_destination(destination)?,
        request: method.map(|method| RequestLine::new(method, path)),
    })
}
