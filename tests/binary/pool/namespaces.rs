//! Tests sandboxes whose network namespace is attached to the proxy.

use std::process::Command;

use serde_json::json;

use super::{attach, two_profiles};
use crate::support::netns::{Netns, isolate_for_namespaces};
use crate::support::*;

fn nth_sandbox_event(proxy: &Proxy, count: usize) -> serde_json::Value {
    proxy.events("sandbox", count).remove(count - 1)
}

#[test]
fn an_attached_namespace_has_the_proxy_dns_and_the_transparent_path() {
    if !isolate_for_namespaces() {
        return;
    }
    let origin = Origin::mirror();
    let netns = Netns::add("job");
    let proxy = Proxy::start(&two_profiles(origin.port, "http"));
    let reply = proxy.put("job", json!({"profile": "red", "netns": netns.path()}));
    assert_fields(&reply.json(), json!({"state": "active", "proxy": "http://127.0.0.1:3128"}));

    for proxy_flag in ["", "-x 127.0.0.1:3128", "-x socks5h://127.0.0.1:3128"] {
        assert!(
            netns.curl(&format!("{proxy_flag} http://red.test:{}/", origin.port)).is_some(),
            "{proxy_flag}"
        );
        assert!(
            netns.curl(&format!("{proxy_flag} http://blue.test:{}/", origin.port)).is_none(),
            "{proxy_flag}"
        );
    }
    for (event, vias) in
        [("allow", ["transparent", "http", "socks5"]), ("deny", ["dns", "http", "socks5"])]
    {
        for (line, via) in proxy.events(event, 3).iter().zip(vias) {
            assert_fields(line, json!({"via": via, "sandbox": "job", "profile": "red"}));
        }
    }
    assert!(!proxy.dns.queries().contains(&"blue.test".into()));
}

#[test]
fn an_unusable_namespace_is_refused_with_the_reason() {
    if !isolate_for_namespaces() {
        return;
    }
    let proxy = Proxy::start("allow: []");
    let routed = Netns::routed("routed", "sb-0", 1);
    let down = Netns::add("down");
    let busy = Netns::add("busy");
    shell("ip link add sb-1 type veth peer later0 netns down && mkfifo /run/netns/fifo");
    let _port_holder = busy.within(|| std::net::TcpListener::bind("0.0.0.0:3128").unwrap());
    for (path, reason) in [
        (&*routed.path(), "its namespace has the link eth0, with a route to 0.0.0.0/0"),
        (&down.path(), "its namespace has the link later0"),
        (&busy.path(), "cannot bind port 3128"),
        ("/proc/self/ns/net", "the proxy's own"),
        ("/proc/self/ns/uts", "not a network namespace"),
        ("/run/netns/fifo", "not a network namespace"),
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
fn removing_a_namespace_closes_its_connections_and_frees_its_resources() {
    if !(isolate_for_namespaces() && requires_program(&["nft", "--version"])) {
        return;
    }
    let origin = Origin::echo();
    let netns = Netns::add("job");
    let proxy = Proxy::start(&two_profiles(origin.port, "tcp"));
    let idle_descriptors = proxy.descriptors();
    for profile in ["red", "blue"] {
        attach(&proxy, &netns, profile);
        let mut tunnel = netns.client().tunnel(&format!("{profile}.test:{}", origin.port));
        tunnel.assert_echoes();
        assert_eq!(proxy.api("DELETE", "/v1/sandboxes/job", "").status, 204);
        assert_eq!(tunnel.read_rest(), b"");
        assert_eq!(netns.stdout("ss -Hltun; nft list ruleset; ip route"), "");
    }
    eventually("the descriptors to close", || {
        (proxy.descriptors() <= idle_descriptors).then_some(())
    });
}

#[test]
fn a_namespace_whose_owner_is_gone_is_removed() {
    if !isolate_for_namespaces() {
        return;
    }
    let proxy = Proxy::start("allow: []");
    let idle_descriptors = proxy.descriptors();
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
    eventually("both to be removed", || {
        let gone =
            proxy.logged_so_far("sandbox").iter().filter(|line| line["result"] == "gone").count();
        (gone == 2 && proxy.sandboxes().is_empty() && proxy.descriptors() <= idle_descriptors)
            .then_some(())
    });
}

#[test]
fn a_namespace_that_fails_after_a_change_is_cut_off_and_the_change_still_applies() {
    if !(isolate_for_namespaces() && requires_program(&["nft", "--version"])) {
        return;
    }
    let origin = Origin::echo();
    let policy = two_profiles(origin.port, "tcp");
    let red = format!("red.test:{}", origin.port);
    let proxy = Proxy::start(&policy);
    let [ok, linked, rules_flushed] = ["ok", "linked", "rules_flushed"].map(Netns::add);
    let [mut kept, cut @ ..] = [&ok, &linked, &rules_flushed].map(|netns| {
        attach(&proxy, netns, "red");
        netns.client().tunnel(&red)
    });
    shell("ip link add sb-0 type veth peer eth0 netns linked");
    rules_flushed.stdout("nft flush ruleset");

    proxy.apply(&format!("{policy}# changed"));
    for mut tunnel in cut {
        assert_eq!(tunnel.read_rest(), b"");
    }
    kept.assert_echoes();
    assert_eq!(nth_sandbox_event(&proxy, 5)["result"], "cut_off");
    eventually("the gauge", || {
        (proxy.metric("sandgate_sandboxes", &[("state", "cut_off")]) == 2.0).then_some(())
    });
    let errors: Vec<_> =
        proxy.sandboxes().iter().map(|sandbox| sandbox["error"].to_string()).collect();
    assert_contains(&errors[0], "could bypass the proxy");
    assert_contains(&errors[2], "the self-test failed inside the namespace");

    proxy.apply(&policy);
    assert_fields(
        &nth_sandbox_event(&proxy, 6),
        json!({"sandbox": "rules_flushed", "result": "registered"}),
    );
    rules_flushed.client().tunnel(&red).assert_echoes();
    assert_eq!(proxy.sandboxes()[0]["state"], "cut_off");
}

#[test]
fn after_a_kill_a_namespace_is_attached_again_unless_its_name_was_reused() {
    if !isolate_for_namespaces() {
        return;
    }
    let origin = Origin::mirror();
    let [kept, reused] = ["kept", "reused"].map(Netns::add);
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
