//! Going out through another proxy, which resolves names and dials by itself.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderValue;
use percent_encoding::percent_decode_str;
use tokio::time::timeout;
use url::Url;

use super::context::AuthzContext;
use super::permit::Route;
use super::refusal::Refusal;
use crate::model::{Content, Failure, Host, Target};
use crate::policy::Verdict;

/// Behind a proxy there may be no name server that knows the internet.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct UpstreamProxy {
    target: Target,
    pub authorization: Option<HeaderValue>,
}

/// What is at the other end of a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    Origin,
    /// The upstream proxy, to be asked for a tunnel.
    ProxyTunnel,
    /// The upstream proxy, to be handed requests. Few allow a tunnel to port 80.
    ProxyRequests,
}

impl FromStr for UpstreamProxy {
    /// It never quotes the URL, which may hold a password.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, with \
                            special characters in the password percent-encoded";
        let url = Url::parse(text.trim()).map_err(|_| FORM)?;
        if url.scheme() != "http" || url.path() != "/" || url.query().or(url.fragment()).is_some() {
            return Err(FORM);
        }
        let host = url.host_str().and_then(|host| host.parse().ok()).ok_or(FORM)?;
        let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let basic = BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<_>>());
        let mut authorization =
            HeaderValue::try_from(format!("Basic {basic}")).map_err(|_| FORM)?;
        authorization.set_sensitive(true);
        Ok(Self {
            target: Target { host, port: url.port().unwrap_or(80) },
            authorization: (pair != ":").then_some(authorization),
        })
    }
}

impl AuthzContext {
    /// The upstream proxy's addresses. It may pick any of the target's, so all that we can learn
    /// of must pass.
    pub(super) async fn routes_through(
        &mut self,
        proxy: &UpstreamProxy,
    ) -> Result<Vec<Route>, Box<Refusal>> {
        let known = timeout(LOOKUP_PATIENCE, self.addresses_of(&self.attempt.target.host)).await;
        let known = known.ok().and_then(Result::ok).unwrap_or_default();
        let proxy_ips = self.addresses_of(&proxy.target.host).await.unwrap_or_default();
        self.refresh();
        for &ip in known.iter().rev() {
            let route = self.route(ip);
            self.address = route.address;
            if let Verdict::Deny(reason, rule) = self.verdict_for(route) {
                return Err(self.deny(reason, rule));
            }
        }
        if let Verdict::Deny(reason, rule) = self.verdict() {
            return Err(self.deny(reason, rule));
        }
        let hop = if self.carries_only_requests() { Hop::ProxyRequests } else { Hop::ProxyTunnel };
        let sockets = proxy_ips.iter().map(|&ip| SocketAddr::new(ip, proxy.target.port));
        let routes: Vec<_> = sockets
            .filter(|&socket| !self.gate.own.is_listener(socket))
            .map(|socket| Route { address: self.address, socket, hop })
            .collect();
        if routes.is_empty() { Err(self.fail(Failure::UpstreamProxy)) } else { Ok(routes) }
    }

    async fn addresses_of(&self, host: &Host) -> Result<Arc<[IpAddr]>, Failure> {
        match host {
            Host::Ip(ip) => Ok([*ip].into()),
            Host::Name(name) => {
                self.gate.resolver.resolve(name, &self.attempt.caller.sandbox).await
            }
        }
    }

    fn carries_only_requests(&self) -> bool {
        let passes = |content| self.verdict_on(self.address, Some(&content)).passes();
        match &self.attempt.content {
            Some(content) => matches!(content, Content::Http(_)),
            None => !passes(Content::Tls(Some(self.attempt.target.host.clone()))),
        }
    }
}
