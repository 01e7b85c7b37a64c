//! Tests which hosts, ports and addresses the running proxy allows, and for which clients.

use std::net::{SocketAddr, TcpListener};

use serde_json::json;
use socket2::{Domain, Socket, Type};

use crate::support::*;

#[test]
fn a_denied_name_or_port_reaches_neither_dns_nor_the_origin() {
    let origin = Origin::echo();
    let port = origin.port;
    let rules = ["good.test", "*.wild.test", "bücher.test"].map(|host| rule(host, port, "tcp"));
    let proxy = Proxy::start(&format!(
        "allow: [{}, {{host: old.test, ports: {port}, expires: 2020-01-01}}]\n\
         deny: [bad.wild.test, größe.wild.test]",
        rules.join(", ")
    ));
    let cases = [
        (format!("notgood.test:{port}"), "not_listed"),
        (format!("good.test.other.test:{port}"), "not_listed"),
        (format!("payload.good.test:{port}"), "not_listed"),
        (format!("wild.test:{port}"), "not_listed"),
        (format!("127.0.0.1:{port}"), "not_listed"),
        (format!("BAD.Wild.test.:{port}"), "deny_rule"),
        (format!("xn--gre-6ka8i.wild.test:{port}"), "deny_rule"),
        (format!("old.test:{port}"), "expired"),
        ("good.test:1".into(), "port_not_allowed"),
    ];
    for (target, reason) in &cases {
        proxy.connect(target).assert_refused(403, reason);
        proxy.get(&format!("http://{target}/")).assert_refused(403, reason);
    }
    assert_eq!((proxy.dns.queries(), origin.connections()), (vec![], 0));
    proxy.events("deny", 2 * cases.len());

    for host in ["GOOD.test.", "a.b.wild.test", "xn--bcher-kva.test"] {
        proxy.tunnel(&format!("{host}:{port}")).assert_echoes();
    }
}

#[test]
fn a_refusal_suggests_a_rule_that_allows_the_host() {
    let proxy = Proxy::start("profiles: {build: {clients: [127.0.0.1]}}");
    proxy.dns.answer("pkg.test", &[], 0);
    let reply = proxy.connect("pkg.test:443");
    assert_eq!(
        reply.head.lines().next().unwrap(),
        "HTTP/1.1 403 Egress denied: pkg.test:443 is not on the allowlist of profile build"
    );
    let status = "sandgate; error=http_request_denied; details=\"not_listed\"";
    assert_eq!(
        (reply.header("proxy-status"), reply.header("connection")),
        (Some(status), Some("close"))
    );
    assert_contains(&reply.body, proxy.event("deny")["id"].as_str().unwrap());

    let suggested_rule = reply.body.lines().last().unwrap();
    proxy.apply(&format!("profiles:\n build:\n  clients: [127.0.0.1]\n  allow:\n{suggested_rule}"));
    proxy.connect("pkg.test:443").assert_refused(502, "dns_error");
}

#[test]
fn an_ambiguous_target_is_a_bad_request() {
    let origin = Origin::echo();
    let proxy = Proxy::start(&format!("allow: ['127.0.0.1:{}']", origin.port));
    let hosts = ["2130706433", "0x7f.0.0.1", "127.1", "[::1%lo]", "a..test", "user:pw@127.0.0.1"];
    let ports = ["127.0.0.1", "127.0.0.1:", "127.0.0.1:0", "127.0.0.1:70000"].map(String::from);
    for target in hosts.map(|host| format!("{host}:{}", origin.port)).iter().chain(&ports) {
        proxy.connect(target).assert_refused(400, "bad_request");
    }
    proxy.events("deny", 10);
    assert_eq!(proxy.metric("sandgate_denied_total", &[("reason", "bad_request")]), 10.0);
    assert_eq!((proxy.dns.queries(), origin.connections()), (vec![], 0));
}

#[test]
fn a_denied_address_in_an_allowed_range_is_denied_by_address_and_by_name() {
    let origin = Origin::echo();
    let port = origin.port;
    let names = rule("*.test", port, "tcp");
    let proxy =
        Proxy::start(&format!("allow: ['127.0.0.0/24:{port}', {names}]\ndeny: [127.0.0.5]"));
    proxy.dns.answer("five.test", &["127.0.0.5"], 60);
    for host in ["127.0.0.5", "[::ffff:127.0.0.5]", "five.test"] {
        proxy.connect(&format!("{host}:{port}")).assert_refused(403, "deny_rule");
    }
    assert!(proxy.events("deny", 3).iter().all(|line| line["rule"] == "127.0.0.5"));
    proxy.tunnel(&format!("127.0.0.1:{port}")).assert_echoes();
}

#[test]
fn an_allowed_name_may_not_resolve_to_a_private_address() {
    let origin = Origin::echo();
    let proxy = Proxy::start(&format!("allow: ['{}']", origin.target()));
    let reply = proxy.connect(&origin.target());
    reply.assert_refused(403, "private_address");
    assert!(!reply.body.contains("127.0.0.1"), "the response reveals an internal address");
    assert_fields(&proxy.event("deny"), json!({"address": "127.0.0.1"}));
    assert_eq!(origin.connections(), 0);
}

#[test]
fn no_rule_can_allow_the_proxys_own_listeners() {
    let proxy = Proxy::start("allow: []");
    let ports = [proxy.address.port(), proxy.admin.port()];
    let hosts = ["127.0.0.1", "0.0.0.0", "good.test"];
    let rules =
        hosts.map(|host| format!("{{host: {host}, ports: {ports:?}, networks: 127.0.0.1}}"));
    proxy.apply(&format!("allow: [{}]", rules.join(", ")));
    for (host, port) in hosts.into_iter().flat_map(|host| ports.map(|port| (host, port))) {
        proxy.get(&format!("http://{host}:{port}/metrics")).assert_refused(403, "private_address");
    }
}

#[test]
fn the_client_address_selects_the_profile() {
    let origin = Origin::echo();
    let proxy = Proxy::start(&format!(
        "profiles:
           base: {{allow: [{}]}}
           wide: {{clients: [127.0.1.0/24], extends: [base]}}
           narrow: {{clients: [127.0.1.9]}}",
        rule("good.test", origin.port, "tcp")
    ));
    let status_from = |source: [u8; 4]| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from((source, 0)).into()).unwrap();
        socket.connect(&proxy.address.into()).unwrap();
        let request = format!("CONNECT {} HTTP/1.1\r\n\r\n", origin.target());
        Client::over(socket.into()).send(request).response().status
    };
    assert_eq!([[127, 0, 1, 8], [127, 0, 1, 9], [127, 0, 2, 1]].map(status_from), [200, 403, 403]);
    assert_fields(&proxy.event("allow"), json!({"profile": "wide", "sandbox": "127.0.1.8"}));
    let denied = proxy.events("deny", 2);
    assert_eq!([&denied[0]["profile"], &denied[1]["profile"]], ["narrow", "default"]);
}

#[test]
fn observe_mode_records_what_it_would_deny_and_relaxes_nothing_else() {
    let origin = Origin::echo();
    let proxy = Proxy::start("profiles: {default: {mode: observe, deny: [bad.test]}}");
    proxy.dns.answer("gone.test", &[], 0);
    proxy.connect("gone.test:443").assert_refused(502, "dns_error");
    assert_fields(&proxy.event("observe"), json!({"host": "gone.test", "reason": "not_listed"}));

    proxy.connect("bad.test:443").assert_refused(403, "deny_rule");
    proxy.connect(&origin.target()).assert_refused(403, "private_address");
    assert_eq!(proxy.metric("sandgate_requests_total", &[("decision", "observe")]), 1.0);
    assert_eq!(proxy.metric("sandgate_profile_enforcing", &[]), 0.0);
    assert_eq!(origin.connections(), 0);
}

#[test]
fn ipv6_works_for_clients_and_origins() {
    if !requires_ipv6() {
        return;
    }
    let origin = Origin::on(TcpListener::bind("[::1]:0").unwrap(), "", origin::echo);
    let target = format!("[::1]:{}", origin.port);
    let proxy = Proxy::with_flags(&format!("allow: ['{target}']"), &["--listen", "[::1]:0"]);
    proxy.tunnel(&target).assert_echoes();
    assert_fields(&proxy.event("allow"), json!({"host": "::1", "sandbox": "::1"}));
}
