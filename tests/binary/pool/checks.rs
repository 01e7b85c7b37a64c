//! Tests when attached namespaces are probed, and which failures cut one off.

use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit};
use serde_json::json;

use super::{attach, two_profiles};
use crate::support::netns::{Netns, isolate_for_namespaces};
use crate::support::*;

/// This makes every probe in a namespace time out.
const DROP_ALL: &str = "nft add table inet other
    nft add chain inet other input '{ type filter hook input priority 0; policy drop; }'";

fn isolate_with_nft() -> bool {
    isolate_for_namespaces() && requires_program(&["nft", "--version"])
}

fn count_cut_off(proxy: &Proxy) -> usize {
    proxy.logged_so_far("sandbox").iter().filter(|line| line["result"] == "cut_off").count()
}

/// Attaches 20 namespaces, and then gives each a link, so that every check cuts one off.
fn attach_20_that_fail(proxy: &Proxy) {
    let all: Vec<_> = (0..20).map(|number| Netns::add(format!("job-{number}").leak())).collect();
    all.iter().for_each(|netns| attach(proxy, netns, "default"));
    for Netns(name) in all {
        shell(&format!("ip link add {name} type veth peer eth0 netns {name}"));
    }
}

#[test]
fn a_policy_change_probes_only_a_sample() {
    if !isolate_for_namespaces() {
        return;
    }
    let proxy = Proxy::start("allow: []");
    attach_20_that_fail(&proxy);
    proxy.apply("allow: [good.test]");
    eventually("the sample", || (count_cut_off(&proxy) >= 16).then_some(()));
    sleep(Duration::from_millis(300));
    assert_eq!(count_cut_off(&proxy), 16);
}

#[test]
fn the_periodic_round_reaches_every_namespace() {
    if !isolate_for_namespaces() {
        return;
    }
    let proxy = Proxy::with_flags("allow: []", &["--selftest-interval", "1s"]);
    attach_20_that_fail(&proxy);
    eventually("the round", || (count_cut_off(&proxy) == 20).then_some(()));
}

#[test]
fn a_proxy_without_free_descriptors_cuts_off_only_a_broken_namespace() {
    if !isolate_with_nft() {
        return;
    }
    let origin = Origin::echo();
    let flags = ["--selftest-interval", "100ms"];
    let proxy = Proxy::with_flags(&two_profiles(origin.port, "tcp"), &flags);
    let netns = Netns::add("job");
    attach(&proxy, &netns, "red");
    let mut tunnel = netns.client().tunnel(&format!("red.test:{}", origin.port));
    let limit_to = |current| {
        let limit = Rlimit { current, ..getrlimit(Resource::Nofile) };
        prlimit(Pid::from_raw(proxy.id() as i32), Resource::Nofile, limit).unwrap();
    };
    let at_rest = (0..20).map(|_| (sleep(Duration::from_millis(10)), proxy.descriptors()).1).min();
    // With none free the check of the links fails, and with a few the probes do.
    for (limit, seconds) in [(3, 1), (at_rest.unwrap() as u64 + 2, 4)] {
        limit_to(Some(limit));
        sleep(Duration::from_secs(seconds));
    }
    limit_to(getrlimit(Resource::Nofile).maximum);
    tunnel.assert_echoes();
    assert_eq!(count_cut_off(&proxy), 0);

    netns.stdout("nft flush ruleset");
    assert_eq!(tunnel.read_rest(), b"");
}

#[test]
fn probes_that_fail_across_a_pause_do_not_cut_off_a_namespace() {
    if !isolate_with_nft() {
        return;
    }
    let proxy = Proxy::start("allow: []");
    let netns = Netns::add("job");
    attach(&proxy, &netns, "default");
    // Without the rules every probe fails at once, so each of the two runs takes about 0.3 s. The
    // proxy never runs for that long without a pause, and therefore must trust neither.
    netns.stdout("nft flush ruleset");
    assert_eq!(proxy.api("POST", "/v1/reload", "").status, 200);
    for _ in 0..5 {
        sleep(Duration::from_millis(50));
        proxy.signal(Signal::STOP);
        sleep(Duration::from_millis(1100));
        proxy.signal(Signal::CONT);
    }
    assert_eq!(proxy.sandboxes()[0]["state"], "active");
    eventually("the check to be repeated", || (count_cut_off(&proxy) == 1).then_some(()));
}

#[test]
fn after_a_restart_it_is_unready_until_the_namespaces_are_back_and_accepts_changes() {
    if !isolate_with_nft() {
        return;
    }
    let mut first = Proxy::with_flags("allow: []", &["--state-dir", "state"]);
    let [slow, deleted] = ["slow", "deleted"].map(Netns::add);
    for netns in [&slow, &deleted] {
        attach(&first, netns, "default");
        netns.stdout(DROP_ALL);
    }
    first.signal(Signal::KILL);
    first.exit_status();

    let [policy, state, token] =
        ["policy.yaml", "state", "admin.token"].map(|name| first.path(name).display().to_string());
    let flags = ["--policy", &policy, "--state-dir", &state, "--admin-token-file", &token];
    let proxy = Proxy::unready("true", "127.0.0.1:9128", &flags);
    eventually("the first policy", || (proxy.status()["state"] != "starting").then_some(()));
    let change = proxy.policy_event_after(|| first.replace_policy("allow: [good.test]"));
    assert_eq!(change["result"], "applied");
    proxy.register("new", json!({"profile": "default", "client": "127.0.0.2"}));
    assert_eq!(proxy.api("DELETE", "/v1/sandboxes/deleted", "").status, 204);
    let readiness = proxy.admin_get("/readyz");
    assert_eq!((readiness.status, readiness.body.trim()), (503, "restoring"));
    assert!(!proxy.stderr().contains("ready:"));

    slow.stdout("nft delete table inet other");
    eventually("the ready line", || proxy.stderr().contains("ready:").then_some(()));
    assert_eq!(proxy.admin_get("/readyz").status, 200);
    assert_fields(&proxy.sandboxes()[1], json!({"id": "slow", "state": "active"}));
    assert_eq!(count_cut_off(&proxy), 0);
}

#[test]
fn a_move_to_a_namespace_that_fails_leaves_the_old_registration_in_force() {
    if !isolate_for_namespaces() {
        return;
    }
    let origin = Origin::echo();
    let red = format!("red.test:{}", origin.port);
    let mut proxy = Proxy::with_flags(&two_profiles(origin.port, "tcp"), &["--state-dir", "state"]);
    let [home, busy, free] = ["home", "busy", "free"].map(Netns::add);
    let _port_holder = busy.within(|| std::net::TcpListener::bind("0.0.0.0:3128").unwrap());
    attach(&proxy, &home, "red");
    proxy.register("address", json!({"profile": "blue", "client": "127.0.0.2"}));
    let (before, mut tunnel) = (proxy.sandboxes(), home.client().tunnel(&red));
    let move_both = |netns: &Netns| {
        ["home", "address"]
            .map(|id| proxy.put(id, json!({"profile": "red", "netns": netns.path()})).status)
    };
    assert_eq!(move_both(&busy), [422, 422]);
    std::fs::create_dir(proxy.path("state/sandboxes.new")).unwrap();
    assert_eq!(move_both(&free), [500, 500]);
    assert_eq!(free.stdout("ss -Hltun"), "");
    tunnel.assert_echoes();
    proxy.client_from("127.0.0.2").connect(&red).assert_refused(403, "not_listed");
    assert_eq!(proxy.event("deny")["sandbox"], "address");
    proxy.restart_after(|_| {});
    assert_eq!(proxy.sandboxes(), before);
}
