//! The value of `--upstream-proxy`: another proxy that all traffic goes out through.
//!
//! `permit` chooses the routes through it, and `outbound::upstream_proxy` speaks to it.

use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderValue;
use percent_encoding::percent_decode_str;
use url::Url;

use crate::model::Target;

#[derive(Clone)]
pub struct UpstreamProxy {
    pub(super) target: Target,
    /// The value of the `Proxy-Authorization` header, if the URL has credentials.
    pub authorization: Option<HeaderValue>,
}

impl FromStr for UpstreamProxy {
    /// The error never quotes the URL, which may hold a password.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const USAGE: &str = "write http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, with \
                            special characters in the password percent-encoded";
        let url = Url::parse(text.trim()).map_err(|_| USAGE)?;
        if url.scheme() != "http" || url.path() != "/" || url.query().or(url.fragment()).is_some() {
            return Err(USAGE);
        }
        let host = url.host_str().and_then(|host| host.parse().ok()).ok_or(USAGE)?;
        let credentials = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let basic = BASE64_STANDARD.encode(percent_decode_str(&credentials).collect::<Vec<_>>());
        let mut authorization =
            HeaderValue::try_from(format!("Basic {basic}")).map_err(|_| USAGE)?;
        authorization.set_sensitive(true);
        Ok(Self {
            target: Target { host, port: url.port().unwrap_or(80) },
            authorization: (credentials != ":").then_some(authorization),
        })
    }
}
