//! Tests CONNECT tunnels: which protocols a rule lets them carry, and how they close.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::support::tls::{ACCESS_DENIED, TestCa, client_hello_in_records, hello};
use crate::support::*;

fn start_proxy_for(origin: Origin, protocol: &str) -> (Proxy, Origin) {
    (Proxy::start(&policy_allowing(origin.port, protocol)), origin)
}

#[test]
fn a_tls_tunnel_is_logged_and_counted_while_it_is_open() {
    let ca = TestCa::new();
    let (proxy, origin) = start_proxy_for(ca.origin(&["good.test"], |s| origin::mirror(s)), "tls");
    let mut stream = ca.client(proxy.tunnel(&origin.target()), "good.test");
    stream.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let mut status = [0; 15];
    stream.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200 OK");

    let allow = proxy.event("allow");
    assert_fields(
        &allow,
        json!({"via": "connect", "rule": origin.target(), "address": "127.0.0.1"}),
    );
    assert_eq!(proxy.metric("sandgate_open_connections", &[]), 1.0);
    assert!(proxy.metric("sandgate_bytes_total", &[("direction", "down")]) > 500.0);
    drop(stream);
    assert_eq!(proxy.event("close")["follows"], allow["id"]);
    eventually("the count of open connections to reach 0", || {
        (proxy.metric("sandgate_open_connections", &[]) == 0.0).then_some(())
    });
}

#[test]
fn a_connect_is_authorized_by_its_target_and_not_its_host_header() {
    let (proxy, origin) = start_proxy_for(Origin::echo(), "tcp");
    for rest in [
        "HTTP/1.0\r\n",
        "HTTP/1.1\r\nHost: good.test\r\n",
        "HTTP/1.1\r\nHost: 127.0.0.1:3128\r\nContent-Length: 0\r\n",
    ] {
        let mut client = proxy.client();
        assert_eq!(
            client.send(format!("CONNECT {} {rest}\r\n", origin.target())).response().status,
            200
        );
        client.assert_echoes();
    }
    let misleading_host =
        format!("CONNECT bad.test:{} HTTP/1.1\r\nHost: {}\r\n\r\n", origin.port, origin.target());
    proxy.request(&misleading_host).assert_refused(403, "not_listed");
}

#[test]
fn bytes_sent_with_the_connect_are_checked_and_then_delivered_once() {
    let (proxy, origin) = start_proxy_for(Origin::echo(), "tls");
    let send = |host: &str, name| {
        let mut client = proxy.client();
        let connect = format!("CONNECT {host}:{} HTTP/1.1\r\n\r\n", origin.port);
        let status = client.send([connect.into(), hello(Some(name))].concat()).response().status;
        (status, client.half_close().read_rest())
    };
    assert_eq!(send("bad.test", "good.test"), (403, vec![]));
    assert_eq!(send("good.test", "bad.test"), (200, ACCESS_DENIED.into()));
    origin.assert_received_nothing();
    assert_eq!(send("good.test", "good.test"), (200, hello(Some("good.test"))));
}

#[test]
fn a_long_fragmented_client_hello_with_grease_ech_is_allowed() {
    let (proxy, origin) = start_proxy_for(Origin::echo(), "tls");
    // Browsers send a dummy Encrypted Client Hello extension (0xfe0d). Extension 21 is padding.
    let grease_ech = [&[0, 0, 1, 0, 1, 42, 0, 32][..], &[1; 32], &[0, 144], &[2; 144]].concat();
    let hello = client_hello_in_records(
        Some("Good.Test."),
        &[(21, &[0; 1800]), (0xfe0d, &grease_ech)],
        300,
    );
    let mut client = proxy.tunnel(&origin.target());
    for piece in [&hello[..1], &hello[1..4]].into_iter().chain(hello[4..].chunks(450)) {
        client.send(piece);
        sleep(Duration::from_millis(20));
    }
    assert_eq!(client.read_exactly(hello.len()), hello);
}

#[test]
fn a_tls_tunnel_carries_nothing_but_tls_for_its_host() {
    let (proxy, origin) = start_proxy_for(Origin::echo(), "tls");
    let response_to =
        |bytes: &[u8]| proxy.tunnel(&origin.target()).send(bytes).half_close().read_rest();
    let whole = hello(Some("good.test"));
    assert_eq!(response_to(&hello(Some("other.test"))), ACCESS_DENIED);
    assert_eq!(response_to(&hello(None)), ACCESS_DENIED);
    assert_eq!(response_to(&whole[..whole.len() - 1]), ACCESS_DENIED);
    assert!(
        response_to(b"GET / HTTP/1.1\r\nHost: good.test\r\n\r\n").starts_with(b"HTTP/1.1 403 ")
    );

    let denials = proxy.events("deny", 4);
    let reasons: Vec<_> = denials.iter().map(|line| &line["reason"]).collect();
    assert_eq!(reasons, ["sni_mismatch", "sni_mismatch", "protocol_mismatch", "protocol_mismatch"]);
    assert_eq!(denials[0]["server_name"], "other.test");
    proxy.events("allow", 0);
    origin.assert_received_nothing();
}

#[test]
fn a_client_that_closes_without_sending_is_not_denied() {
    let (proxy, origin) = start_proxy_for(Origin::echo(), "tls");
    drop(proxy.tunnel(&origin.target()));
    assert_fields(&proxy.event("close"), json!({"reason": "done", "bytes_up": 0}));
    assert_eq!(proxy.metric("sandgate_denied_total", &[]), 0.0);
}

#[test]
fn an_address_rule_allows_any_server_name() {
    let origin = Origin::echo();
    let proxy = Proxy::start(&format!("allow: [{}]", rule("127.0.0.1", origin.port, "tls")));
    for hello in [hello(Some("any.test")), hello(None)] {
        let mut client = proxy.tunnel(&format!("127.0.0.1:{}", origin.port));
        assert_eq!(client.send(&hello).read_exactly(hello.len()), hello);
    }
}

#[test]
fn a_tcp_rule_lets_the_server_send_first_but_denies_a_client_hello_for_another_host() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (proxy, origin) =
        start_proxy_for(Origin::on(listener, "SSH-2.0-test\r\n", origin::echo), "tcp");
    let mut client = proxy.tunnel(&origin.target());
    assert_eq!(client.read_until("\n"), "SSH-2.0-test\r\n");
    proxy.event("allow");
    assert_eq!(client.send(hello(Some("other.test"))).read_rest(), ACCESS_DENIED);
    assert_fields(&proxy.event("deny"), json!({"reason": "sni_mismatch"}));
    assert_fields(&proxy.event("close"), json!({"reason": "denied"}));
    origin.assert_received_nothing();

    let mut client = proxy.tunnel(&origin.target());
    client.read_until("\n");
    client.assert_echoes();
}

#[test]
fn every_request_in_an_http_tunnel_must_name_its_host() {
    let (proxy, origin) = start_proxy_for(Origin::mirror(), "http");
    for (request, reason) in [
        ("GET / HTTP/1.1\r\nHost: other.test\r\n\r\n", "host_mismatch"),
        ("GET / HTTP/1.0\r\n\r\n", "host_mismatch"),
        ("GET / HTTP/1.1\r\nHost: good.test\r\nHost: other.test\r\n\r\n", "host_mismatch"),
        ("GET http://other.test/ HTTP/1.1\r\nHost: good.test\r\n\r\n", "host_mismatch"),
        ("CONNECT other.test:80 HTTP/1.1\r\nHost: good.test\r\n\r\n", "protocol_mismatch"),
        ("SSH-2.0-test\r\n", "protocol_mismatch"),
    ] {
        proxy.tunnel(&origin.target()).send(request).response().assert_refused(403, reason);
    }
    origin.assert_received_nothing();

    let mut client = proxy.tunnel(&origin.target());
    for path in ["/one", "/two"] {
        let response =
            client.send(format!("GET {path} HTTP/1.1\r\nHost: good.test\r\n\r\n")).response();
        assert!(response.body.starts_with(&format!("GET {path} ")), "{response:?}");
    }
    client
        .send("GET / HTTP/1.1\r\nHost: other.test\r\n\r\n")
        .response()
        .assert_refused(403, "host_mismatch");
    drop(client);
    proxy.events("deny", 7);
    proxy.events("close", 7);
    assert_fields(&proxy.events("allow", 2)[1], json!({"via": "connect", "path": "/two"}));
}

#[test]
fn a_response_after_a_half_close_arrives_in_full() {
    let origin = Origin::start(|mut client| {
        let request = client.read_rest();
        client.send(request.repeat(1 << 20));
    });
    let (proxy, origin) = start_proxy_for(origin, "tcp");
    let mut client = proxy.tunnel(&origin.target());
    client.send("12345678").half_close();
    // The pause fills the socket buffers, so the relay has to handle backpressure.
    sleep(Duration::from_millis(200));
    assert!(client.read_rest() == b"12345678".repeat(1 << 20));
    assert_fields(
        &proxy.event("close"),
        json!({"reason": "done", "bytes_up": 8, "bytes_down": 8 << 20}),
    );
}

#[test]
fn a_reset_by_the_origin_is_logged_as_a_reset() {
    let origin = Origin::start(Client::reset);
    let (proxy, origin) = start_proxy_for(origin, "tcp");
    assert_eq!(proxy.tunnel(&origin.target()).send("x").read_rest(), b"");
    assert_fields(&proxy.event("close"), json!({"reason": "reset"}));
}

#[test]
fn the_idle_timeout_closes_only_idle_tunnels_including_half_closed_ones() {
    let echo = Origin::echo();
    let silent = Origin::start(|_client| sleep(TIMEOUT));
    let policy = format!(
        "allow: [{}, {}]",
        rule("good.test", echo.port, "tcp"),
        rule("good.test", silent.port, "tcp")
    );
    let proxy = Proxy::with_flags(&policy, &["--idle-timeout", "2s"]);
    let mut busy = proxy.tunnel(&echo.target());
    let mut half_closed = proxy.tunnel(&silent.target());
    half_closed.send("x").half_close();
    for _ in 0..30 {
        busy.assert_echoes();
        sleep(Duration::from_millis(100));
    }
    assert_eq!((half_closed.read_rest(), busy.read_rest()), (vec![], vec![]));
    assert!(proxy.events("close", 2).iter().all(|line| line["reason"] == "idle"));
}
