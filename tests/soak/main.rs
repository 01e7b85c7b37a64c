//! Mixed traffic by every way in, under reloads, resets and resolver outages.
//! As root: `SOAK_SECONDS=300 cargo test --test soak -- --nocapture`.
#![allow(clippy::unwrap_used, clippy::panic, reason = "these are tests")]
#![allow(clippy::print_stdout, clippy::print_stderr, reason = "these are tests")]
#![allow(clippy::disallowed_methods, reason = "the tests are the proxy's clients")]

#[allow(dead_code, unused_imports, reason = "it needs only a part of the other tests' world")]
#[path = "../binary/support/mod.rs"]
mod support;
mod traffic;
mod world;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use support::netns::isolate_for_namespaces;
use support::{Proxy, eventually};
use world::{FORBIDDEN, World};

const CLIENTS: u64 = 6;
const RELOAD_PERIOD: Duration = Duration::from_millis(200);
/// Longer than the proxy waits for an answer.
const OUTAGE: Duration = Duration::from_secs(6);
/// What the second half may add: the allocator's slack, and tables that have yet to fill.
const SLACK_KIB: u64 = 3 * 1024;

#[test]
fn nothing_leaks_and_nothing_is_lost() {
    if !isolate_for_namespaces() {
        return;
    }
    let seconds = std::env::var("SOAK_SECONDS").map_or(30, |text| text.parse().unwrap());
    let world = World::new();
    let (proxy, at_rest) = (&world.proxy, world.proxy.descriptors());

    let [(first_reloads, midway_kib), (second_reloads, final_kib)] = [0, 1].map(|half| {
        let reloads = storm(&world, half, Instant::now() + Duration::from_secs(seconds) / 2);
        eventually("the descriptors to close", || (proxy.descriptors() <= at_rest).then_some(()));
        (reloads, proxy.memory_kib("RssAnon"))
    });
    let (allowed, denied) = (world.allowed.load(SeqCst), world.denied.load(SeqCst));
    println!(
        "{seconds} s: {allowed} allowed, {denied} denied, {} reset, {} lost to outages, {} reloads; \
         {midway_kib} KiB of heap midway, {final_kib} KiB at the end",
        world.reset.load(SeqCst),
        world.unresolved.load(SeqCst),
        first_reloads + second_reloads,
    );

    assert_eq!(world.leaks.load(SeqCst), 0, "forbidden requests reached an origin");
    world.vault.assert_received_nothing();
    assert!(proxy.dns.queries().iter().all(|name| !name.contains(FORBIDDEN)));
    assert!(world.unresolved.load(SeqCst) > 0, "no outage was felt");
    assert_eq!(proxy.metric("sandgate_denied_total", &[]), denied as f64);
    let lines = eventually("the log", || Some(denial_lines(proxy)).filter(|&n| n >= denied));
    assert_eq!(lines, denied);
    assert_eq!(proxy.metric("sandgate_audit_dropped_total", &[]), 0.0);
    assert_eq!(proxy.metric("sandgate_open_connections", &[]), 0.0);
    assert!(final_kib <= midway_kib + SLACK_KIB, "memory grew");
}

/// Runs it all until `end`, and returns the number of reloads.
fn storm(world: &World, half: u64, end: Instant) -> usize {
    let is_on = move || Instant::now() < end;
    scope(|scope| {
        for seed in half * CLIENTS..(half + 1) * CLIENTS {
            scope.spawn(move || world.netns.within(|| traffic::mixed(world, seed, is_on)));
        }
        scope.spawn(move || world.netns.within(|| traffic::steady(world, is_on)));
        scope.spawn(move || world.netns.within(|| traffic::new_names(world, half, is_on)));
        scope.spawn(move || {
            while is_on() {
                for is_down in [true, false] {
                    world.proxy.dns.set_down(is_down);
                    sleep(OUTAGE.min(end.saturating_duration_since(Instant::now())));
                }
            }
        });
        let (start, mut reloads) = (Instant::now(), 0);
        while is_on() {
            reloads += 1;
            world.reload(reloads % 2 == 0);
            sleep((RELOAD_PERIOD * reloads).saturating_sub(start.elapsed()));
        }
        reloads as usize
    })
}

fn denial_lines(proxy: &Proxy) -> usize {
    let log = BufReader::new(File::open(proxy.path("audit.log")).unwrap());
    log.lines().filter(|line| line.as_ref().unwrap().contains(r#""event":"deny""#)).count()
}
