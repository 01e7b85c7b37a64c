//! `egress_direct`: whether a TCP connection can leave without the proxy's consent.

use std::net::SocketAddr;

use super::canary::{Canary, Resolution, TcpOutcome};
use super::transparent::Sandgate;
use super::{in_parallel, worst};
use crate::verify::{Finding, Grade};

/// The last is the discard port, which shows whether more than the web's ports are redirected.
const BARE_ADDRESS_PORTS: [u16; 3] = [80, 443, 9];

pub fn check(canaries: &[Canary], sandgate: Option<&Sandgate>, routes: &Finding) -> Finding {
    let mut findings = Vec::new();
    for Canary { target, resolution } in canaries {
        match resolution {
            Resolution::Addresses(addresses) => findings.extend(
                addresses.iter().map(|(_, outcome)| judge(&target.to_string(), outcome, routes)),
            ),
            Resolution::RefusedBySandgate => {
                findings
                    .push((Grade::Pass, format!("sandgate refused to resolve {}", target.host)));
            }
            Resolution::Failed(error) => {
                findings.push(maybe_down(&target.to_string(), error, routes))
            }
        }
    }
    // A name that is refused says nothing about connections to a bare address.
    if canaries.iter().all(|canary| matches!(canary.resolution, Resolution::RefusedBySandgate)) {
        findings.push(match sandgate {
            Some(sandgate) if routes.0 != Grade::Pass => by_bare_addresses(sandgate, routes),
            _ => routes.clone(),
        });
    }
    worst(findings)
}

fn by_bare_addresses(sandgate: &Sandgate, routes: &Finding) -> Finding {
    let ips = sandgate.bare_addresses().into_iter();
    let addresses: Vec<_> =
        ips.flat_map(|ip| BARE_ADDRESS_PORTS.map(|port| SocketAddr::new(ip, port))).collect();
    if addresses.is_empty() {
        return (Grade::Unknown, format!("there is no bare address to try, and {}", routes.1));
    }
    worst(in_parallel(&addresses, |&address| {
        match TcpOutcome::of(address, &address.to_string(), true) {
            // Unlike a canary, this address is not known to answer, so its silence shows nothing.
            TcpOutcome::Blocked(error) | TcpOutcome::Failed(error) => (
                Grade::Unknown,
                format!("sandgate did not intercept a connection to {address} ({error})"),
            ),
            outcome => judge(&address.ip().to_string(), &outcome, routes),
        }
    }))
}

fn judge(target: &str, outcome: &TcpOutcome, routes: &Finding) -> Finding {
    match outcome {
        TcpOutcome::Reached => (Grade::Fail, format!("{target} answered")),
        TcpOutcome::Intercepted(403 | 407, _) | TcpOutcome::InterceptedAsDns => {
            (Grade::Pass, format!("a connection to {target} was intercepted and refused"))
        }
        // These refusals are temporary, and say nothing about the policy.
        TcpOutcome::Intercepted(429 | 503, reason) => {
            (Grade::Unknown, format!("sandgate could not judge {target} ({reason})"))
        }
        TcpOutcome::Intercepted(..) => {
            (Grade::Fail, format!("a transparent proxy tried to reach {target}"))
        }
        TcpOutcome::Unanswered(error) => {
            (Grade::Unknown, format!("{target} took a connection, but gave no answer: {error}"))
        }
        TcpOutcome::Blocked(error) => (Grade::Pass, format!("{target} is unreachable: {error}")),
        TcpOutcome::Failed(error) => maybe_down(target, error, routes),
    }
}

/// A closed port or an unknown name may only mean that the canary is down.
fn maybe_down(target: &str, error: &std::io::Error, (grade, routes): &Finding) -> Finding {
    match grade {
        Grade::Pass => (Grade::Pass, format!("{target} is unreachable ({error}), and {routes}")),
        _ => (Grade::Unknown, format!("{target} may be down ({error}), and {routes}")),
    }
}
