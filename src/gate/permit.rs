//! Admission: judge the name, resolve it once, and judge each address.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::case::Case;
use super::{Attempt, Flow, Gate, Lease, Refusal};
use crate::model::{Address, Failure, Host, Reason, Target};
use crate::policy::Verdict;

/// Leave to dial some addresses. It cannot be cloned, or made outside the gate.
pub struct Permit {
    case: Case,
    routes: Vec<Route>,
    /// The tunnel that the attempt was made inside.
    tunnel: Option<Arc<Flow>>,
}

/// An address that has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    address: Address,
    socket: SocketAddr,
}

impl Gate {
    pub async fn admit(self: &Arc<Self>, attempt: Attempt) -> Result<Permit, Box<Refusal>> {
        let mut case = Case::open(self, attempt).await;
        // Before any look-up, since a query is itself a way to carry data out.
        if let Verdict::Deny(reason, rule) = case.verdict() {
            return Err(case.deny(reason, rule));
        }
        let ips = match (&case.attempt.target.host, case.probe()) {
            (Host::Ip(ip), _) => Arc::from([*ip]),
            (Host::Name(_), Some(probe)) => Arc::from([probe.script.resolves_to]),
            (Host::Name(name), None) => match self.resolver.resolve(name).await {
                Ok(ips) => ips,
                Err(failure) => return Err(case.fail(failure)),
            },
        };
        case.refresh();
        let routes: Vec<_> = ips.iter().map(|&ip| case.route(ip)).collect();
        let passing = routes.iter().copied().filter(|&route| case.verdict_for(route).passes());
        let passing: Vec<_> = passing.collect();
        if !passing.is_empty() {
            return Ok(Permit { case, routes: passing, tunnel: None });
        }
        let worst = routes.into_iter().min_by_key(|&route| case.verdict_for(route).reason());
        case.address = worst.map(|route| route.address);
        Err(match worst.map(|route| case.verdict_for(route)) {
            Some(Verdict::Deny(reason, rule)) => case.deny(reason, rule),
            _ => case.fail(Failure::DnsError),
        })
    }
}

impl Case {
    fn route(&self, ip: IpAddr) -> Route {
        let address = Address::new(ip);
        match self.probe() {
            // Whatever a probe asks for, and whatever the verdict, it can reach only the canary.
            Some(probe) => Route { address, socket: probe.script.canary },
            None => Route {
                address: address.owned_if(self.gate.own.holds(address)),
                socket: SocketAddr::new(address.ip(), self.attempt.target.port),
            },
        }
    }

    fn verdict_for(&self, route: Route) -> Verdict<'_> {
        let verdict = self.verdict_on(Some(route.address), self.attempt.content.as_ref());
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
}

impl Permit {
    pub fn target(&self) -> &Target {
        &self.case.attempt.target
    }

    /// Never empty.
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// Counts the attempt's bytes to a tunnel that it was made inside.
    pub fn inside(self, tunnel: Option<Arc<Flow>>) -> Self {
        Self { tunnel, ..self }
    }

    /// Records that no route led anywhere.
    pub fn fail(mut self, failure: Failure) -> Box<Refusal> {
        self.case.address = self.routes.first().map(|route| route.address);
        self.case.fail(failure)
    }

    /// Takes up the permit on a new connection, which took this long to make.
    pub fn connected(self, route: Route, took: Duration) -> Lease {
        if self.case.probe().is_none() {
            self.case.gate.metrics.connect_duration.observe(took.as_secs_f64());
        }
        let flow = self.tunnel.clone().unwrap_or_else(|| Arc::new(Flow::new(&self.case)));
        self.resume(route, flow)
    }

    /// Whether a connection that is already open may serve this attempt too.
    pub fn covers(&self, route: Route, flow: &Flow) -> bool {
        self.routes.contains(&route) && flow.belongs_to(&self.case)
    }

    /// Takes up the permit on a connection that it `covers`.
    pub fn resume(mut self, route: Route, flow: Arc<Flow>) -> Lease {
        self.case.address = Some(route.address);
        flow.touch();
        Lease { case: self.case, route, flow, is_inside_tunnel: self.tunnel.is_some() }
    }
}
