//! The egress checks: by proxy, and directly by TCP, UDP and DNS.
//!
//! They send only to the sandbox's own proxy, its own name servers and the given canaries.

mod canary;
mod deadline;
mod dns;
mod dns_client;
mod proxy;
mod tcp;
mod tcp_client;
mod transparent;
mod udp;
mod udp_client;

use std::net::{SocketAddr, ToSocketAddrs};
use std::panic::resume_unwind;
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use canary::Canary;
use transparent::Sandgate;

use super::{Finding, Grade};
use crate::model::{Name, Target};
use crate::netns::{CurrentNamespace, Routes};

/// How long one probe waits for an answer.
const TIMEOUT: Duration = Duration::from_secs(3);
/// Long enough for the C library to give up on two name servers and ask the third.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(12);

pub struct Findings {
    pub proxy: Finding,
    pub direct: Finding,
    pub dns: Finding,
    pub udp: Finding,
}

pub fn check(canaries: &[Target], canary_name: Option<&Name>) -> Findings {
    let name_servers = dns_client::name_servers();
    let (dns, (proxy, direct, udp)) = join(
        || dns::check(&name_servers, canary_name),
        || {
            let sandgate = Sandgate::find(name_servers.as_deref().unwrap_or_default());
            let (sandgate, routes) = (sandgate.as_ref(), by_routes());
            let canaries = in_parallel(canaries, |target| Canary::probe(target, sandgate));
            (
                proxy::check(&canaries, sandgate),
                tcp::check(&canaries, sandgate, &routes),
                udp::check(&canaries, sandgate, &routes),
            )
        },
    );
    Findings { proxy, direct, dns, udp }
}

fn by_routes() -> Finding {
    match Routes::of(&CurrentNamespace).and_then(|routes| routes.ways_out()).as_deref() {
        Ok([]) => (Grade::Pass, "no route leads through a gateway or to a public address".into()),
        Ok([first, ..]) => (Grade::Fail, format!("there is a route to {first}")),
        Err(error) => (Grade::Unknown, error.to_string()),
    }
}

/// The worst grade, with the evidence of every finding that has it.
fn worst(findings: impl IntoIterator<Item = Finding>) -> Finding {
    let findings: Vec<_> = findings.into_iter().collect();
    for grade in [Grade::Fail, Grade::Unknown, Grade::Pass] {
        let mut evidence = Vec::new();
        for (_, text) in findings.iter().filter(|finding| finding.0 == grade) {
            if !evidence.contains(&text.as_str()) {
                evidence.push(text.as_str());
            }
        }
        if !evidence.is_empty() {
            return (grade, evidence.join("; "));
        }
    }
    (Grade::Unknown, "there was nothing to test".into())
}

/// A name that no policy lists and no cache holds.
fn random_name(zone: &str) -> String {
    format!("sandgate-verify-{:016x}.{zone}", fastrand::u64(..))
}

/// Resolves `HOST:PORT` as the sandbox's programs do.
#[expect(clippy::disallowed_methods, reason = "this is a client in a sandbox, and not the proxy")]
fn lookup(authority: String) -> io::Result<Vec<SocketAddr>> {
    if let Ok(address) = authority.parse() {
        return Ok(vec![address]);
    }
    // The C library's lookup cannot be cancelled, so a slow one is left to its thread.
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new()
        .spawn(move || sender.send(authority.to_socket_addrs().map(Iterator::collect)))?;
    receiver.recv_timeout(LOOKUP_TIMEOUT).map_err(|_| io::Error::other("the lookup timed out"))?
}

/// Runs both at once, or in turn if the sandbox's process limit allows no more threads.
fn join<A: Send, B>(first: impl Fn() -> A + Sync, second: impl FnOnce() -> B) -> (A, B) {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, &first);
        let second = second();
        match thread {
            Ok(thread) => (thread.join().unwrap_or_else(|panic| resume_unwind(panic)), second),
            Err(_) => (first(), second),
        }
    })
}

/// Probes all items at once, so that their timeouts do not add up.
fn in_parallel<T: Sync, R: Send>(items: &[T], probe: impl Fn(&T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let probe = &probe;
        let spawn = |item| thread::Builder::new().spawn_scoped(scope, move || probe(item));
        let threads: Vec<_> = items.iter().map(spawn).collect();
        let finish = |(thread, item): (io::Result<thread::ScopedJoinHandle<R>>, _)| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
            Err(_) => probe(item),
        };
        threads.into_iter().zip(items).map(finish).collect()
    })
}
