//! Connects to the first of a permit's addresses that answers (RFC 8305).

use std::io::{
    ErrorKind, {self},
};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::metered::MeteredStream;
use super::upstream_proxy;
use crate::authz::{ConnectionGuard, Hop, Lease, Permit, Refusal, Route, UpstreamProxy};
use crate::model::{Failure, Target};

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The head start of each attempt over the next (RFC 8305 §5).
const STAGGER: Duration = Duration::from_millis(250);

pub async fn dial(permit: Permit) -> Result<(MeteredStream, Lease), Box<Refusal>> {
    let (start, berth) = (Instant::now(), permit.berth()?);
    match reach(permit.routes(), permit.target(), permit.upstream_proxy()).await {
        Ok((stream, route)) => {
            let lease = permit.connected(route, start.elapsed());
            Ok((MeteredStream::new(stream, lease.meter().clone(), berth), lease))
        }
        Err(failure) => Err(permit.fail(failure)),
    }
}

/// Another connection to the address that a lease already holds.
pub(super) async fn redial(
    lease: &Lease,
    berth: ConnectionGuard,
) -> Result<MeteredStream, Failure> {
    let (stream, _) = reach(&[lease.route()], lease.target(), lease.upstream_proxy()).await?;
    Ok(MeteredStream::new(stream, lease.meter().clone(), berth))
}

async fn reach(
    routes: &[Route],
    target: &Target,
    proxy: Option<&UpstreamProxy>,
) -> Result<(TcpStream, Route), Failure> {
    let attempts = async {
        let (mut stream, route) = match routes {
            [only] => connect(*only).await?,
            _ => race(routes).await?,
        };
        if route.hop() == Hop::ProxyTunnel {
            Box::pin(upstream_proxy::open_tunnel(&mut stream, target, proxy)).await?;
        }
        Ok((stream, route))
    };
    timeout(CONNECT_TIMEOUT, attempts).await.unwrap_or(Err(Failure::ConnectionTimeout))
}

async fn race(routes: &[Route]) -> Result<(TcpStream, Route), Failure> {
    let mut waiting = alternate_families(routes).into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut failure = Failure::Unroutable;
    loop {
        attempts.extend(waiting.next().map(connect));
        let patience = if waiting.len() == 0 { CONNECT_TIMEOUT } else { STAGGER };
        match timeout(patience, attempts.next()).await {
            Ok(Some(Ok(reached))) => return Ok(reached),
            // Having no route for one family says less than whatever the other met.
            Ok(Some(Err(Failure::Unroutable))) | Err(_) => {}
            Ok(Some(Err(other))) => failure = other,
            Ok(None) => return Err(failure),
        }
    }
}

fn alternate_families(routes: &[Route]) -> Vec<Route> {
    let (v6, v4): (Vec<Route>, Vec<Route>) = routes.iter().partition(|r| r.socket().is_ipv6());
    (0..routes.len()).flat_map(|turn| [v6.get(turn), v4.get(turn)]).flatten().copied().collect()
}

#[expect(clippy::disallowed_methods, reason = "this is the one way out")]
async fn connect(route: Route) -> Result<(TcpStream, Route), Failure> {
    let stream = TcpStream::connect(route.socket()).await.map_err(|error| match route.hop() {
        Hop::Origin => failure_of(&error),
        Hop::ProxyTunnel | Hop::ProxyRequests => Failure::UpstreamProxy,
    })?;
    let _ = stream.set_nodelay(true);
    Ok((stream, route))
}

fn failure_of(error: &io::Error) -> Failure {
    match (error.kind(), error.raw_os_error()) {
        (ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset, _) => {
            Failure::ConnectionRefused
        }
        (ErrorKind::TimedOut, _) => Failure::ConnectionTimeout,
        (_, Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS)) => Failure::Internal,
        _ => Failure::Unroutable,
    }
}
