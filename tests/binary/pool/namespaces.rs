//! Sandboxes whose network namespace is attached to the proxy.

use std::process::Command;

use serde_json::json;

use super::two_profiles;
use crate::support::netns::{Netns, isolate_for_namespaces};
use crate::support::*;

#[track_caller]
fn attach(proxy: &Proxy, netns: &Netns, profile: &str) {
    proxy.register(netns.0, json!({"profile": profile, "netns": netns.path()}));
}

fn last_result(proxy: &Proxy, count: usize) -> serde_json::Value {
    proxy.events("sandbox", count).remove(count - 1)
}

#[test]
fn an_attached_namespace_has_the_proxy_dns_and_the_transparent_path() {
    if !isolate_for_namespaces() {
        return;
    }
    let (origin, netns) = (Origin::mirror(), Netns::add("job"));
    let proxy = Proxy::start(&two_profiles(origin.port, "http"));
    let reply = proxy.put("job", json!({"profile": "red", "netns": netns.path()}));
    assert_fields(&reply.json(), json!({"state": "active", "proxy": "http://127.0.0.1:3128"}));

    for way in ["", "-x 127.0.0.1:3128", "-x socks5h://127.0.0.1:3128"] {
        assert!(netns.curl(&format!("{way} http://red.test:{}/", origin.port)).is_some(), "{way}");
        assert!(netns.curl(&format!("{way} http://blue.test:{}/", origin.port)).is_none(), "{way}");
    }
    for (event, ways) in
        [("allow", ["transparent", "http", "socks5"]), ("deny", ["dns", "http", "socks5"])]
    {
        for (line, via) in proxy.events(event, 3).iter().zip(ways) {
            assert_fields(line, json!({"via": via, "sandbox": "job", "profile": "red"}));
        }
    }
    assert!(!proxy.dns.questions().contains(&"blue.test".into()));
}

#[test]
fn a_namespace_that_is_unfit_is_refused_with_the_reason() {
    if !isolate_for_namespaces() {
        return;
    }
    let proxy = Proxy::start("allow: []");
    let (routed, down, busy) =
        (Netns::routed("routed", "sb-0", 1), Netns::add("down"), Netns::add("busy"));
    shell("ip link add sb-1 type veth peer later0 netns down && mkfifo /run/netns/fifo");
    let _squatter = busy.within(|| std::net::TcpListener::bind("0.0.0.0:3128").unwrap());
    for (path, reason) in [
        (&*routed.path(), "another way out, the link eth0, with a route to 0.0.0.0/0"),
        (&down.path(), "another way out, the link later0"),
        (&busy.path(), "cannot bind port 3128"),
        ("/proc/self/ns/net", "the proxy's own"),
        ("/proc/self/ns/uts", "no network namespace"),
        ("/run/netns/fifo", "no network namespace"),
        ("/run/netns/missing", "cannot be opened"),
    ] {
        let reply = proxy.put("job", json!({"profile": "default", "netns": path}));
        assert_eq!(reply.status, 422, "{path}");
        assert_contains(&reply.body, reason);
    }
    assert!(proxy.sandboxes().is_empty());

    let good = Netns::add("good");
    attach(&proxy, &good, "default");
    assert_eq!(proxy.put("twin", json!({"profile": "default", "netns": good.path()})).status, 409);
}

#[test]
fn removing_a_namespace_cuts_its_connections_and_frees_all() {
    if !(isolate_for_namespaces() && requires_program(&["nft", "--version"])) {
        return;
    }
    let (origin, netns) = (Origin::echo(), Netns::add("job"));
    let proxy = Proxy::start(&two_profiles(origin.port, "tcp"));
    let at_rest = proxy.descriptors();
    for profile in ["red", "blue"] {
        attach(&proxy, &netns, profile);
        let mut tunnel = netns.client().tunnel(&format!("{profile}.test:{}", origin.port));
        tunnel.assert_echoes();
        assert_eq!(proxy.api("DELETE", "/v1/sandboxes/job", "").status, 204);
        assert_eq!(tunnel.rest(), b"");
        assert_eq!(netns.stdout("ss -Hltun; nft list ruleset; ip route"), "");
    }
    eventually("the descriptors to close", || (proxy.descriptors() <= at_rest).then_some(()));
}

#[test]
fn a_namespace_whose_owner_is_gone_is_let_go() {
    if !isolate_for_namespaces() {
        return;
    }
    let proxy = Proxy::start("allow: []");
    let at_rest = proxy.descriptors();
    let mut owner = Command::new("unshare").args(["--net", "sleep", "60"]).spawn().unwrap();
    let registration =
        json!({"profile": "default", "netns": format!("/proc/{}/ns/net", owner.id())});
    eventually("the process to unshare", || {
        (proxy.put("process", registration.clone()).status == 201).then_some(())
    });
    attach(&proxy, &Netns::add("named"), "default");

    owner.kill().and(owner.wait()).unwrap();
    // Another namespace under the same name is not the one that was registered.
    shell("ip netns delete named && ip netns add named");
    eventually("both to be let go", || {
        let gone = proxy.written("sandbox").iter().filter(|line| line["result"] == "gone").count();
        (gone == 2 && proxy.sandboxes().is_empty() && proxy.descriptors() <= at_rest).then_some(())
    });
}

#[test]
fn a_namespace_that_fails_after_a_change_is_cut_off_and_the_change_goes_ahead() {
    if !(isolate_for_namespaces() && requires_program(&["nft", "--version"])) {
        return;
    }
    let origin = Origin::echo();
    let (policy, red) = (two_profiles(origin.port, "tcp"), format!("red.test:{}", origin.port));
    let proxy = Proxy::start(&policy);
    let [sound, linked, unwired] = ["sound", "linked", "unwired"].map(Netns::add);
    let [mut kept, cut @ ..] = [&sound, &linked, &unwired].map(|netns| {
        attach(&proxy, netns, "red");
        netns.client().tunnel(&red)
    });
    shell("ip link add sb-0 type veth peer eth0 netns linked");
    unwired.stdout("nft flush ruleset");

    proxy.apply(&format!("{policy}# changed"));
    cut.into_iter().for_each(|mut tunnel| assert_eq!(tunnel.rest(), b""));
    kept.assert_echoes();
    assert_eq!(last_result(&proxy, 5)["result"], "cut_off");
    eventually("the gauge", || {
        (proxy.metric("sandgate_sandboxes", &[("state", "cut_off")]) == 2.0).then_some(())
    });
    let errors: Vec<_> =
        proxy.sandboxes().iter().map(|sandbox| sandbox["error"].to_string()).collect();
    assert_contains(&errors[0], "another way out");
    assert_contains(&errors[2], "the self-test failed inside the namespace");

    proxy.apply(&policy);
    assert_fields(&last_result(&proxy, 6), json!({"sandbox": "unwired", "result": "registered"}));
    unwired.client().tunnel(&red).assert_echoes();
    assert_eq!(proxy.sandboxes()[0]["state"], "cut_off");
}

#[test]
fn after_a_kill_a_namespace_is_attached_again_unless_its_name_was_reused() {
    if !isolate_for_namespaces() {
        return;
    }
    let (origin, [kept, reused]) = (Origin::mirror(), ["kept", "reused"].map(Netns::add));
    let mut proxy =
        Proxy::with_flags(&two_profiles(origin.port, "http"), &["--state-dir", "state"]);
    let url = format!("http://red.test:{}/", origin.port);
    for netns in [&kept, &reused] {
        attach(&proxy, netns, "red");
        assert!(netns.curl(&url).is_some());
    }
    proxy.restart_after(|_| {
        assert!(kept.curl(&url).is_none(), "offline while the proxy is down");
        shell("ip netns delete reused && sleep 0.2 && ip netns add reused");
    });
    assert!(kept.curl(&url).is_some());
    assert!(reused.curl(&url).is_none());
    assert_eq!(proxy.sandboxes().len(), 1);
    assert_fields(&proxy.events("sandbox", 2)[0], json!({"sandbox": "reused", "result": "gone"}));
}
