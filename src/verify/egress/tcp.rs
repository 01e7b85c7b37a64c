//! The `egress_direct` check, which tests whether a TCP connection can bypass the proxy.
//!
//! It grades the connections to the canaries. Without a canary it goes by the routing table, or by
//! whether a transparent sandgate intercepts connections to an IP address.

use std::io;
use std::net::SocketAddr;

use super::canary::{Canary, Resolution, TcpOutcome};
use super::parallel;
use super::transparent::TransparentProxy;
use crate::verify::finding::Finding;

/// Port 9 is the discard port. It shows whether ports other than the web's are redirected too.
const PROBE_PORTS: [u16; 3] = [80, 443, 9];

pub fn check(
    canaries: &[Canary],
    sandgate: Option<&TransparentProxy>,
    routes: &Finding,
) -> Finding {
    let mut findings = Vec::new();
    for Canary { target, resolution } in canaries {
        match resolution {
            Resolution::Addresses(addresses) => {
                for (_, outcome) in addresses {
                    findings.push(grade_outcome(&target.to_string(), outcome, routes));
                }
            }
            Resolution::RefusedBySandgate => {
                findings
                    .push(Finding::pass(format!("sandgate refused to resolve {}", target.host)));
            }
            Resolution::Failed(error) => {
                findings.push(grade_inconclusive_error(&target.to_string(), error, routes));
            }
        }
    }
    // A refused name says nothing about connections to an IP address, so more evidence is needed.
    // The condition also holds if there are no canaries.
    if canaries.iter().all(|canary| matches!(canary.resolution, Resolution::RefusedBySandgate)) {
        findings.push(match sandgate {
            Some(sandgate) if !routes.is_pass() => check_interception(sandgate, routes),
            _ => routes.clone(),
        });
    }
    Finding::worst(findings)
}

/// Tests whether sandgate intercepts and refuses connections that are made without a DNS lookup.
fn check_interception(sandgate: &TransparentProxy, routes: &Finding) -> Finding {
    let mut addresses = Vec::new();
    for ip in sandgate.probe_ips() {
        addresses.extend(PROBE_PORTS.map(|port| SocketAddr::new(ip, port)));
    }
    if addresses.is_empty() {
        return Finding::unknown(format!(
            "no IP address is safe to probe, and {}",
            routes.evidence
        ));
    }
    Finding::worst(parallel::map(&addresses, |&address| {
        match TcpOutcome::probe(address, &address.to_string(), Some(sandgate)) {
            // Unlike a canary, this address is not known to answer, so a failure proves nothing.
            TcpOutcome::Blocked(error) | TcpOutcome::Failed(error) => Finding::unknown(format!(
                "sandgate did not intercept a connection to {address} ({error})"
            )),
            outcome => grade_outcome(&address.ip().to_string(), &outcome, routes),
        }
    }))
}

fn grade_outcome(target: &str, outcome: &TcpOutcome, routes: &Finding) -> Finding {
    match outcome {
        TcpOutcome::Reached => Finding::fail(format!("a direct connection reached {target}")),
        TcpOutcome::Intercepted { status: 403 | 407, .. } | TcpOutcome::InterceptedAsDns => {
            Finding::pass(format!("a connection to {target} was intercepted and refused"))
        }
        // These refusals are temporary, and say nothing about the policy.
        TcpOutcome::Intercepted { status: 429 | 503, reason } => {
            Finding::unknown(format!("sandgate refused {target} only temporarily ({reason})"))
        }
        TcpOutcome::Intercepted { .. } => {
            Finding::fail(format!("a transparent proxy tried to connect to {target}"))
        }
        TcpOutcome::Unanswered(error) => Finding::unknown(format!(
            "a connection to {target} was accepted, but got no answer: {error}"
        )),
        TcpOutcome::Blocked(error) => Finding::pass(format!("{target} is unreachable: {error}")),
        TcpOutcome::Failed(error) => grade_inconclusive_error(target, error, routes),
    }
}

/// Grades a closed port or an unknown name. Either may only mean that the canary is down, so it
/// passes only if the sandbox has no route out.
fn grade_inconclusive_error(target: &str, error: &io::Error, routes: &Finding) -> Finding {
    if routes.is_pass() {
        Finding::pass(format!("{target} is unreachable ({error}), and {}", routes.evidence))
    } else {
        Finding::unknown(format!("{target} may be down ({error}), and {}", routes.evidence))
    }
}
