//! One sandbox sends mixed traffic in every protocol, during reloads, resets and DNS outages.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use crate::fixture::{FORBIDDEN, Fixture};
use crate::support::netns::isolate_for_namespaces;
use crate::support::{Proxy, eventually};
use crate::traffic;

const CLIENTS: u64 = 6;
const RELOAD_PERIOD: Duration = Duration::from_millis(200);
/// This is longer than the proxy waits for a DNS answer.
const OUTAGE: Duration = Duration::from_secs(6);
/// The heap may grow this much in the second half, for the allocator and for tables that are not full yet.
const SLACK_KIB: u64 = 3 * 1024;

#[test]
fn nothing_leaks_and_nothing_is_lost() {
    let _machine = crate::MACHINE.lock();
    if !isolate_for_namespaces() {
        return;
    }
    let seconds = crate::duration().as_secs();
    let fixture = Fixture::new();
    let (proxy, at_rest) = (&fixture.proxy, fixture.proxy.descriptors());

    let [(first_reloads, midway_kib), (second_reloads, final_kib)] = [0, 1].map(|half| {
        let reloads = run_until(&fixture, half, Instant::now() + Duration::from_secs(seconds) / 2);
        eventually("the descriptors to close", || (proxy.descriptors() <= at_rest).then_some(()));
        (reloads, proxy.memory_kib("RssAnon"))
    });
    let (allowed, denied) = (fixture.allowed.load(SeqCst), fixture.denied.load(SeqCst));
    println!(
        "{seconds} s: {allowed} allowed, {denied} denied, {} reset, {} lost to outages, {} reloads; \
         {midway_kib} KiB of heap midway, {final_kib} KiB at the end",
        fixture.reset.load(SeqCst),
        fixture.unresolved.load(SeqCst),
        first_reloads + second_reloads,
    );

    assert_eq!(fixture.leaks.load(SeqCst), 0, "forbidden requests reached an origin");
    fixture.unreachable.assert_received_nothing();
    assert!(proxy.dns.queries().iter().all(|name| !name.contains(FORBIDDEN)));
    assert!(fixture.unresolved.load(SeqCst) > 0, "no request failed during an outage");
    assert_eq!(proxy.metric("sandgate_denied_total", &[]), denied as f64);
    let lines = eventually("the log", || Some(denial_lines(proxy)).filter(|&n| n >= denied));
    assert_eq!(lines, denied);
    assert_eq!(proxy.metric("sandgate_audit_dropped_total", &[]), 0.0);
    assert_eq!(proxy.metric("sandgate_open_connections", &[]), 0.0);
    assert!(final_kib <= midway_kib + SLACK_KIB, "memory grew");
}

/// Runs the traffic, the outages and the reloads until `end`, and returns the number of reloads.
fn run_until(fixture: &Fixture, half: u64, end: Instant) -> usize {
    let is_on = move || Instant::now() < end;
    scope(|scope| {
        for seed in half * CLIENTS..(half + 1) * CLIENTS {
            scope.spawn(move || fixture.netns.within(|| traffic::mixed(fixture, seed, is_on)));
        }
        scope.spawn(move || fixture.netns.within(|| traffic::steady(fixture, is_on)));
        scope.spawn(move || fixture.netns.within(|| traffic::new_names(fixture, half, is_on)));
        scope.spawn(move || {
            while is_on() {
                for is_down in [true, false] {
                    fixture.proxy.dns.set_down(is_down);
                    sleep(OUTAGE.min(end.saturating_duration_since(Instant::now())));
                }
            }
        });
        let (start, mut reloads) = (Instant::now(), 0);
        while is_on() {
            reloads += 1;
            fixture.reload(reloads % 2 == 0);
            sleep((RELOAD_PERIOD * reloads).saturating_sub(start.elapsed()));
        }
        reloads as usize
    })
}

/// Counts the denials in the log, whether they have a line of their own or are in a summary.
fn denial_lines(proxy: &Proxy) -> usize {
    let log = BufReader::new(File::open(proxy.path("audit.log")).unwrap());
    let lines = log.lines().filter_map(|line| line.unwrap().parse::<serde_json::Value>().ok());
    let counts = lines.map(|line| match line["event"].as_str() {
        Some("deny") => 1,
        Some("deny_summary") => line["count"].as_u64().unwrap() as usize,
        _ => 0,
    });
    counts.sum()
}
