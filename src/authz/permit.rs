//! Authorizes a connection or a request, and issues its [`Permit`].
//!
//! The name is judged first, then resolved once, and then each address is judged. The permit holds
//! the addresses that passed, and they are the only ones that get dialled.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::{Attempt, AuthzContext};
use super::denial::Refusal;
use super::lease::{ConnectionKey, Lease};
use super::limiter::ConnectionGuard;
use super::meter::TrafficMeter;
use super::quota::{LimitExceeded, QuotaGuard};
use super::resolver::{HopKind, NextHop, Route};
use super::tunnel_quota::{Slot, TunnelQuota};
use super::upstream_proxy::UpstreamProxy;
use crate::model::{
    Content, DetailedFailure, Failure, GitBody, GitEndpoint, Host, Reason, RequestError, Target,
};
use crate::policy::{Checkpoint, Facts, Verdict};

/// Behind an upstream proxy there may be no name server that knows the internet, so the lookup of
/// the target is not waited for long.
const UPSTREAM_LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

/// Permission to connect to the addresses that passed the policy.
///
/// It cannot be cloned or created outside this file, and its routes cannot be taken out of it.
pub struct Permit {
    context: Box<AuthzContext>,
    /// This is never empty.
    routes: Vec<Route>,
}

pub(super) async fn authorize(attempt: Attempt) -> Result<Permit, Box<Refusal>> {
    let mut context = AuthzContext::new(attempt).await;
    context.require(context.verdict_at(Checkpoint::Name, None))?;
    let recorder = context.recorder();
    if !recorder.is_available() || recorder.is_backlogged(&context.attempt.caller.sandbox.id) {
        return Err(context.deny(Reason::AuditUnavailable, None));
    }
    context.slot = Some(charge_limits(&context).map_err(|exceeded| context.deny_limit(exceeded))?);
    context.log_on_any_outcome();
    let routes = match upstream_proxy_for(&context) {
        Some(proxy) => {
            let proxy = proxy.target.clone();
            Box::pin(upstream_routes(&mut context, proxy)).await?
        }
        None => direct_routes(&mut context).await?,
    };
    // Until `judge_git_body` says otherwise, a body could hold anything. So a `git` rule refuses a
    // push whose refs were not read, also if a reload adds that rule while the push is being sent.
    if let Some(request) = &mut context.attempt.request {
        request.git_body = GitBody::Unread;
    }
    Ok(Permit { context, routes })
}

/// Returns the upstream proxy, unless the target bypasses it. That depends on the target alone, so
/// all connections to one target, pooled ones included, go the same way.
fn upstream_proxy_for(context: &AuthzContext) -> Option<&UpstreamProxy> {
    context.resolver().upstream_proxy().filter(|proxy| !proxy.is_bypassed(&context.attempt.target))
}

/// Takes a `connections` slot and counts the attempt against `rate`, or uses the tunnel's.
fn charge_limits(context: &AuthzContext) -> Result<Slot, LimitExceeded> {
    if let Some(limit) = context.attempt.caller.exceeded {
        return Err(LimitExceeded { limit, retry_after: None });
    }
    let usage = &context.attempt.caller.sandbox.usage;
    let tunnel = context.attempt.tunnel.as_ref();
    let (limits, now) = (context.limits(), Instant::now());
    let slot = match tunnel.and_then(TunnelQuota::lend_slot) {
        Some(slot) => slot,
        None => Slot::Own { _guard: QuotaGuard::acquire(usage, &limits)? },
    };
    usage.check_upload(&limits, now)?;
    if !tunnel.is_some_and(|tunnel| tunnel.take_prepaid_request()) {
        usage.count_request(&limits, now)?;
    }
    Ok(slot)
}

/// Returns a route for each of the target's addresses that passes.
async fn direct_routes(context: &mut AuthzContext) -> Result<Vec<Route>, Box<Refusal>> {
    let ips = match resolve(context, &context.attempt.target.host, None).await {
        Ok(ips) => ips,
        Err(failure) => return Err(context.fail(failure)),
    };
    // The policy may have changed during the lookup.
    context.refresh();
    let routes = || ips.iter().map(|&ip| context.resolver().route(ip, &context.attempt.target));
    let passing: Vec<_> = routes().filter(|&route| judge_route(context, route).passes()).collect();
    if !passing.is_empty() {
        return Ok(passing);
    }
    if let Some(route) = routes().min_by_key(|&route| judge_route(context, route).reason()) {
        context.address = route.address;
        context.require(judge_route(context, route))?;
    }
    Err(context.fail(Failure::DnsError))
}

/// Returns a route for each of the upstream proxy's addresses.
///
/// That proxy resolves the target itself and may pick any of its addresses, so every address that we
/// can learn of must pass.
async fn upstream_routes(
    context: &mut AuthzContext,
    proxy: Target,
) -> Result<Vec<Route>, Box<Refusal>> {
    let lookup = resolve(context, &context.attempt.target.host, Some(UPSTREAM_LOOKUP_TIMEOUT));
    let target_ips = lookup.await.unwrap_or_default();
    let proxy_ips = resolve(context, &proxy.host, None).await;
    context.refresh();
    for &ip in target_ips.iter().rev() {
        let route = context.resolver().route(ip, &context.attempt.target);
        context.address = route.address;
        context.require(judge_route(context, route))?;
    }
    context.require(context.verdict())?;

    let proxy_ips = match proxy_ips {
        Ok(ips) => ips,
        Err(failure) => {
            let why = failure.detail().unwrap_or("the name server did not answer");
            let detail = format!("the upstream proxy's name does not resolve: {why}");
            return Err(context.fail(Failure::UpstreamProxy.because(detail)));
        }
    };
    let kind =
        if is_plain_http_only(context) { HopKind::ProxyRequests } else { HopKind::ProxyTunnel };
    let routes: Vec<_> = (proxy_ips.iter())
        .map(|&ip| SocketAddr::new(ip, proxy.port))
        .filter(|&socket| !context.resolver().is_own_listener(socket))
        .map(|socket| Route { address: context.address, next_hop: NextHop { socket, kind } })
        .collect();
    if routes.is_empty() { Err(context.fail(Failure::UpstreamProxy)) } else { Ok(routes) }
}

async fn resolve(
    context: &AuthzContext,
    host: &Host,
    max_time: Option<Duration>,
) -> Result<Arc<[IpAddr]>, DetailedFailure> {
    let sandbox = &context.attempt.caller.sandbox;
    match host {
        Host::Ip(ip) => Ok([*ip].into()),
        Host::Name(name) => context.resolver().resolve(name, sandbox, max_time).await,
    }
}

fn judge_route(context: &AuthzContext, route: Route) -> Verdict<'_> {
    let verdict = context.verdict_at(Checkpoint::Address, route.address);
    if verdict.passes() && context.resolver().is_own_listener(route.next_hop.socket) {
        return Verdict::Deny(Reason::PrivateAddress, None);
    }
    verdict
}

fn is_plain_http_only(context: &AuthzContext) -> bool {
    if let Some(content) = &context.attempt.content {
        return matches!(content, Content::Http(_));
    }
    let tls = Content::Tls(Some(context.attempt.target.host.clone()));
    !context.verdict_on(Facts { content: Some(&tls), ..context.facts() }).passes()
}

impl Permit {
    pub fn target(&self) -> &Target {
        &self.context.attempt.target
    }

    /// Returns whether a request must be sent to the origin over TLS.
    pub fn needs_tls(&self) -> bool {
        matches!(self.context.attempt.content, Some(Content::Tls(_) | Content::Https(_)))
            && self.next_hops().any(|hop| hop.kind != HopKind::Canary)
    }

    /// Returns the kind of the request, if a `git` rule needs the start of its body to be judged.
    pub fn git_body_to_read(&self) -> Option<GitEndpoint> {
        let request = self.context.attempt.request.as_ref()?.git()?;
        let mut rules = self.context.binding.profile_or_default().git_rules(self.target());
        let has_body = matches!(request.endpoint, GitEndpoint::ReceivePack | GitEndpoint::LfsBatch);
        (has_body && rules.any(|(_, git)| git.lists(&request.repository)))
            .then_some(request.endpoint)
    }

    pub fn sandbox_id(&self) -> &Arc<str> {
        &self.context.attempt.caller.sandbox.id
    }

    /// Judges the request again, with what its body says.
    pub fn judge_git_body(mut self, body: GitBody) -> Result<Self, Box<Refusal>> {
        if let Some(request) = &mut self.context.attempt.request {
            request.git_body = body;
        }
        self.context.refresh();
        self.context.require(self.context.verdict())?;
        Ok(self)
    }

    pub fn deny_malformed(self, error: RequestError) -> Box<Refusal> {
        self.context.deny_malformed(error)
    }

    pub fn upstream_proxy(&self) -> Option<&UpstreamProxy> {
        upstream_proxy_for(&self.context)
    }

    /// Returns the sockets that may be dialled. There is at least one.
    pub fn next_hops(&self) -> impl ExactSizeIterator<Item = NextHop> + Clone {
        self.routes.iter().map(|route| route.next_hop)
    }

    pub fn acquire_connection(&self) -> Result<ConnectionGuard, Box<Refusal>> {
        self.context.acquire_connection()
    }

    /// Records that no connection could be made.
    pub fn fail(mut self, failure: impl Into<DetailedFailure>) -> Box<Refusal> {
        self.context.address = self.routes.first().and_then(|route| route.address);
        self.context.fail(failure)
    }

    /// Starts a lease on a new connection. It fails if `next_hop` is not one of this permit's.
    pub fn connected(self, next_hop: NextHop, duration: Duration) -> Result<Lease, Box<Refusal>> {
        let Some(&route) = self.routes.iter().find(|route| route.next_hop == next_hop) else {
            return Err(self.fail(Failure::Internal));
        };
        let AuthzContext { attempt, binding, .. } = &*self.context;
        if let Some(metrics) = self.context.recorder().metrics() {
            metrics.connect_duration.observe(duration.as_secs_f64());
        }
        let meter = match &attempt.tunnel {
            Some(tunnel) => tunnel.meter.clone(),
            None => Arc::new(TrafficMeter::new(
                attempt.caller.sandbox.clone(),
                binding.profile_name().clone(),
                binding.metrics().cloned(),
                &attempt.target,
            )),
        };
        Ok(Lease::new(self.context, route, meter))
    }

    /// Returns whether an open connection has this permit's target, sandbox and profile, and leads
    /// to one of its addresses.
    pub fn covers(&self, key: &ConnectionKey) -> bool {
        let AuthzContext { attempt, binding, .. } = &*self.context;
        key.target == attempt.target
            && self.routes.contains(&key.route)
            && key.meter.belongs_to(&attempt.caller.sandbox, binding.profile_name())
    }

    /// Starts a lease on an open connection. It fails unless this permit `covers` the connection.
    pub fn reuse(self, key: &ConnectionKey) -> Result<Lease, Box<Refusal>> {
        if !self.covers(key) {
            return Err(self.fail(Failure::Internal));
        }
        Ok(Lease::new(self.context, key.route, key.meter.clone()))
    }
}
