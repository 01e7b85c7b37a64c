//! Admission: judge the name, resolve it once, and judge each address.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Gate;
use super::capacity::{ConnectionGuard, Side};
use super::context::{Attempt, AuthzContext};
use super::lease::Lease;
use super::meter::TrafficMeter;
use super::quota::{LimitExceeded, QuotaGuard};
use super::refusal::Refusal;
use super::upstream_proxy::{Hop, UpstreamProxy};
use crate::model::{Address, Content, Failure, Host, Reason, Target};
use crate::policy::Verdict;

/// Leave to dial some addresses. It cannot be cloned, or made outside the gate.
pub struct Permit {
    case: AuthzContext,
    routes: Vec<Route>,
}

/// An address that has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The target's, which an upstream proxy may be alone in knowing.
    pub(super) address: Option<Address>,
    pub(super) socket: SocketAddr,
    pub(super) hop: Hop,
}

impl Gate {
    pub async fn admit(self: &Arc<Self>, attempt: Attempt) -> Result<Permit, Box<Refusal>> {
        let mut case = AuthzContext::open(self, attempt).await;
        // Before any look-up, since a query is itself a way to carry data out.
        if let Verdict::Deny(reason, rule) = case.verdict() {
            return Err(case.deny(reason, rule));
        }
        if case.probe().is_none() && self.is_audit_unavailable() {
            return Err(case.deny(Reason::AuditUnavailable, None));
        }
        case.slot = case.make_room().map_err(|excess| case.deny_excess(excess))?;
        let routes = match self.options.upstream_proxy.as_ref().filter(|_| case.probe().is_none()) {
            Some(proxy) => Box::pin(case.routes_through(proxy)).await?,
            None => case.direct_routes().await?,
        };
        Ok(Permit { case, routes })
    }
}

impl AuthzContext {
    pub(super) fn berth(&self) -> Result<ConnectionGuard, Box<Refusal>> {
        self.gate
            .berth(&self.attempt.caller, Side::Origin)
            .map_err(|excess| self.deny_excess(excess))
    }

    fn make_room(&self) -> Result<Option<QuotaGuard>, LimitExceeded> {
        let Attempt { caller, has_slot, .. } = &self.attempt;
        let limits = self.binding.limits(caller);
        let slot = (!has_slot).then(|| QuotaGuard::take(&caller.sandbox, &limits)).transpose()?;
        caller.sandbox.usage.book_request(&limits, Instant::now())?;
        Ok(slot)
    }

    async fn direct_routes(&mut self) -> Result<Vec<Route>, Box<Refusal>> {
        let ips = match (&self.attempt.target.host, self.probe()) {
            (Host::Ip(ip), _) => Arc::from([*ip]),
            (Host::Name(_), Some(probe)) => Arc::from([probe.overrides.resolves_to]),
            (Host::Name(name), None) => {
                match self.gate.resolver.resolve(name, &self.attempt.caller.sandbox).await {
                    Ok(ips) => ips,
                    Err(failure) => return Err(self.fail(failure)),
                }
            }
        };
        self.refresh();
        let routes = || ips.iter().map(|&ip| self.route(ip));
        let passing: Vec<_> = routes().filter(|&route| self.verdict_for(route).passes()).collect();
        if !passing.is_empty() {
            return Ok(passing);
        }
        let worst = routes().min_by_key(|&route| self.verdict_for(route).reason());
        self.address = worst.and_then(|route| route.address);
        Err(match worst.map(|route| self.verdict_for(route)) {
            Some(Verdict::Deny(reason, rule)) => self.deny(reason, rule),
            _ => self.fail(Failure::DnsError),
        })
    }

    pub(super) fn route(&self, ip: IpAddr) -> Route {
        let address = Address::new(ip);
        let (address, socket) = match self.probe() {
            // Whatever a probe asks for, and whatever the verdict, it can reach only the canary.
            Some(probe) => (address, probe.overrides.canary),
            None => (
                address.owned_if(self.gate.own.holds(address)),
                SocketAddr::new(address.ip(), self.attempt.target.port),
            ),
        };
        Route { address: Some(address), socket, hop: Hop::Origin }
    }

    pub(super) fn verdict_for(&self, route: Route) -> Verdict<'_> {
        let verdict = self.verdict_on(route.address, self.attempt.content.as_ref());
        let is_inward = || self.probe().is_none() && self.gate.own.is_listener(route.socket);
        if verdict.passes() && is_inward() {
            Verdict::Deny(Reason::PrivateAddress, None)
        } else {
            verdict
        }
    }
}

impl Route {
    pub fn socket(self) -> SocketAddr {
        self.socket
    }

    pub fn hop(self) -> Hop {
        self.hop
    }
}

impl Permit {
    pub fn target(&self) -> &Target {
        &self.case.attempt.target
    }

    /// Whether the origin is to be spoken to in TLS. The canary speaks none.
    pub fn needs_tls(&self) -> bool {
        matches!(self.case.attempt.content, Some(Content::Tls(_) | Content::Https(_)))
            && self.case.probe().is_none()
    }

    pub fn upstream_proxy(&self) -> Option<&UpstreamProxy> {
        self.case.gate.options.upstream_proxy.as_ref()
    }

    /// Never empty.
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// Room for a new connection to the origin.
    pub fn berth(&self) -> Result<ConnectionGuard, Box<Refusal>> {
        self.case.berth()
    }

    /// Records that no route led anywhere.
    pub fn fail(mut self, failure: Failure) -> Box<Refusal> {
        self.case.address = self.routes.first().and_then(|route| route.address);
        self.case.fail(failure)
    }

    /// Takes up the permit on a new connection, which took this long to make.
    pub fn connected(self, route: Route, took: Duration) -> Lease {
        if self.case.probe().is_none() {
            self.case.gate.metrics.connect_duration.observe(took.as_secs_f64());
        }
        let tunnel = self.case.attempt.tunnel.clone();
        let meter = tunnel.unwrap_or_else(|| Arc::new(TrafficMeter::new(&self.case)));
        self.resume(route, meter)
    }

    /// Whether a connection that is already open may serve this attempt too.
    pub fn covers(&self, route: Route, meter: &TrafficMeter) -> bool {
        self.routes.contains(&route) && meter.belongs_to(&self.case)
    }

    /// Takes up the permit on a connection that it `covers`.
    pub fn resume(mut self, route: Route, meter: Arc<TrafficMeter>) -> Lease {
        self.case.address = route.address;
        meter.touch();
        meter.follow(&self.case);
        Lease { case: self.case, route, meter }
    }
}
