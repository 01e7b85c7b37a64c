//! Measures what a pool costs, as root: `cargo bench --bench pool`.
//!
//! Each round attaches 200 namespaces to one proxy, sends a request from each, and removes them. The
//! descriptors and memory after each round show whether anything leaks.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a failure must stop the benchmark")]
#![allow(clippy::print_stdout, clippy::print_stderr, reason = "the figures are the output")]
#![allow(clippy::disallowed_methods, reason = "the benchmark is the proxy's client")]

#[allow(dead_code, unused_imports, reason = "only part of the test support code is needed")]
#[path = "../tests/binary/support/mod.rs"]
mod support;

use std::sync::Barrier;
use std::time::{Duration, Instant};

use serde_json::json;
use support::netns::{Netns, isolate_for_namespaces};
use support::{Origin, Proxy, policy_allowing};

const SANDBOXES: usize = 200;
const ROUNDS: usize = 3;

fn main() {
    if !isolate_for_namespaces() {
        return;
    }
    let origin = Origin::mirror();
    let proxy = Proxy::with_flags(&policy_allowing(origin.port, "http"), &["--state-dir", "state"]);
    let namespaces: Vec<_> =
        (0..SANDBOXES).map(|number| Netns::add(format!("job-{number}").leak())).collect();
    let usage = || {
        std::thread::sleep(Duration::from_secs(2));
        format!("{} descriptors, {} KiB resident", proxy.descriptors(), proxy.memory_kib("VmRSS"))
    };
    println!("at the start: {}", usage());

    for round in 1..=ROUNDS {
        let attach = |netns: &Netns| {
            timed(|| proxy.register(netns.0, json!({"profile": "default", "netns": netns.path()})))
        };
        let mut times: Vec<_> = namespaces.iter().map(attach).collect();
        times.sort();
        let median = times[SANDBOXES / 2];
        let p95 = times[SANDBOXES * 95 / 100];
        println!("round {round}: attaching takes {median:.1?}, {p95:.1?} at the 95th percentile");
        println!("  all fetch at once in {:.0?}", timed(|| fetch_at_once(&namespaces, &origin)));
        println!("  attached: {}", usage());
        for netns in &namespaces {
            assert_eq!(proxy.api("DELETE", &format!("/v1/sandboxes/{}", netns.0), "").status, 204);
        }
        println!("  removed:  {}", usage());
    }
}

/// Sends one request from each sandbox, once all of them have a tunnel open.
fn fetch_at_once(namespaces: &[Netns], origin: &Origin) {
    let all_open = &Barrier::new(namespaces.len());
    std::thread::scope(|scope| {
        for netns in namespaces {
            scope.spawn(move || {
                let mut tunnel = netns.client().tunnel(&origin.target());
                all_open.wait();
                assert_eq!(
                    tunnel.send("GET / HTTP/1.1\r\nHost: good.test\r\n\r\n").response().status,
                    200
                );
            });
        }
    });
}

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}
