//! Floods of connections, and traffic that is costly without being answered.

use std::io::{BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;

use rustls::StreamOwned;
use serde_json::json;

use crate::support::http2::{END_HEADERS, END_STREAM, HEADERS, SETTINGS, frame};
use crate::support::tls::{ClientStream, TestCa};
use crate::support::*;

fn with_limits(policy: &str, limits: &str) -> String {
    format!("{policy}profiles: {{default: {{limits: {{{limits}}}}}}}")
}

fn inspected(port: u16) -> String {
    let rule = rule("good.test", port, "tls").replace('}', ", methods: GET}");
    format!("allow:\n  - {rule}\n")
}

fn http2_client(proxy: &Proxy, origin: &Origin) -> Client<ClientStream> {
    let mut client = http2::negotiate(&proxy.path("ca/ca.pem"), proxy.tunnel(&origin.target()));
    client.send(http2::preface());
    client
}

/// Accepts connections, and never answers a TLS handshake.
fn silent_origin() -> Origin {
    Origin::start(|mut client| drop(client.read_rest()))
}

#[test]
fn a_tunnel_that_sends_no_request_counts_against_the_rate_and_leaves_a_line() {
    for first_bytes in ["", "\r\n"] {
        let origin = Origin::mirror();
        let proxy = Proxy::start(&with_limits(&policy_allowing(origin.port, "http"), "rate: 3/h"));
        for _ in 0..3 {
            proxy.tunnel(&origin.target()).send(first_bytes).half_close().read_rest();
        }
        proxy.connect(&origin.target()).assert_refused(429, "limit_exceeded");
        let closed = proxy.events("close", 3);
        assert!(proxy.events("allow", 3).iter().any(|line| line["id"] == closed[0]["follows"]));
        assert_eq!(origin.connections(), 3);
    }
}

#[test]
fn an_inspected_tunnel_that_sends_no_request_counts_and_leaves_a_line() {
    let (ca, origin) = (TestCa::new(), silent_origin());
    let proxy = Proxy::inspecting(&ca, |_, _| with_limits(&inspected(origin.port), "rate: 1/h"));
    drop(http2_client(&proxy, &origin));
    assert_fields(&proxy.event("allow"), json!({"via": "connect", "host": "good.test"}));
    proxy.connect(&origin.target()).assert_refused(429, "limit_exceeded");
}

#[test]
fn http2_requests_are_logged_and_counted_even_if_the_client_leaves() {
    for waits_for_dials in [true, false] {
        let (ca, origin) = (TestCa::new(), silent_origin());
        let proxy = Proxy::inspecting(&ca, |_, _| inspected(origin.port));
        let mut client = http2_client(&proxy, &origin);
        let methods = ["GET", "GET", "GET", "POST"].into_iter().cycle();
        let requests =
            (1..).step_by(2).zip(methods).map(|(id, method)| http2::request(id, method, &[]));
        client.send(requests.take(40).collect::<Vec<_>>().concat());
        if waits_for_dials {
            eventually("the dials", || (origin.connections() == 30).then_some(()));
        }
        client.0.get_ref().sock.shutdown(std::net::Shutdown::Write).unwrap();
        proxy.event("close");
        assert_eq!(proxy.events("allow", 30)[0]["via"], "inspect");
        assert_eq!(proxy.events("deny", 10)[0]["reason"], "method_not_allowed");
        assert_eq!(proxy.metric("sandgate_requests_total", &[("decision", "allow")]), 30.0);
    }
}

#[test]
fn each_malformed_http2_request_is_a_denial() {
    let ca = TestCa::new();
    let origin = ca.origin(&["good.test"], |stream| origin::mirror(stream));
    let proxy = Proxy::inspecting(&ca, |_, _| inspected(origin.port));
    let mut client = http2_client(&proxy, &origin);
    let malformed = [("connection", "close"), ("content-length", "x"), (":status", "200")];
    for (index, header) in malformed.into_iter().enumerate() {
        client.send(http2::request(2 * index as u32 + 1, "GET", &[header]));
        assert_fields(
            &proxy.events("deny", index + 1)[index],
            json!({"via": "inspect", "host": "good.test", "reason": "bad_request"}),
        );
    }
    client.send(http2::request(7, "GET", &[]));
    proxy.event("allow");

    // Each of these is an error that ends the whole connection.
    client.send(frame(HEADERS, END_STREAM | END_HEADERS, 9, &[0xff; 9])).read_rest();
    proxy.events("deny", 4);
    http2::negotiate(&proxy.path("ca/ca.pem"), proxy.tunnel(&origin.target()))
        .send("GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        .read_rest();
    proxy.events("deny", 5);
}

#[test]
fn endless_interim_responses_get_a_502_and_a_few_do_not() {
    let origin = Origin::start(|mut client| {
        let count = if client.read_head().contains("/endless") { 1_000_000 } else { 20 };
        let stream = client.0.get_mut();
        if (0..count).all(|_| stream.write_all(b"HTTP/1.1 102 Processing\r\n\r\n").is_ok()) {
            let _ = stream.write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n");
        }
    });
    let proxy = Proxy::start(&policy_allowing(origin.port, "http"));
    let get = |path| proxy.get(&format!("http://{}/{path}", origin.target()));
    get("endless").assert_refused(502, "http_protocol_error");
    assert_eq!(get("few").status, 204);
}

#[test]
fn endless_interim_responses_in_http2_get_a_502() {
    let ca = TestCa::new();
    let config = ca.server(&["good.test"], &["h2"]);
    let origin = Origin::on(TcpListener::bind("127.0.0.1:0").unwrap(), "", move |client| {
        let connection = rustls::ServerConnection::new(Arc::clone(&config)).unwrap();
        let mut stream = StreamOwned::new(connection, client.0.into_inner());
        stream.write_all(&frame(SETTINGS, 0, 0, &[])).unwrap();
        stream.read_exact(&mut [0; 24]).unwrap();
        let mut header = [0; 9];
        while header[3] != HEADERS {
            stream.read_exact(&mut header).unwrap();
            stream.read_exact(&mut vec![0; header[2].into()]).unwrap();
        }
        let early_hints = frame(HEADERS, END_HEADERS, 1, b"\x08\x03103");
        let _ = (0..1_000_000).try_for_each(|_| stream.write_all(&early_hints));
    });
    let proxy = Proxy::inspecting(&ca, |_, _| inspected(origin.port));
    let mut client = Client(BufReader::new(tls::client(
        &proxy.path("ca/ca.pem"),
        proxy.tunnel(&origin.target()),
        "good.test",
    )));
    let response = client.send("GET / HTTP/1.1\r\nHost: good.test\r\n\r\n").response();
    response.assert_refused(502, "http_protocol_error");
}

#[test]
fn silent_sockets_count_against_their_sandbox() {
    let origin = Origin::echo();
    let policy = with_limits(&policy_allowing(origin.port, "tcp"), "connections: 5");
    let proxy = Proxy::with_flags(&policy, &["--max-connections", "200"]);
    let _silent: Vec<_> =
        (0..200).map(|n| proxy.client_from(["127.0.0.2", "127.0.0.3"][n % 2])).collect();
    // Each sandbox may keep 2 × 5 + 16 sockets.
    let denials = proxy.events("deny", 200 - 2 * 26);
    assert!(denials.iter().all(|line| line["limit"] == "connections"));
    proxy.tunnel(&origin.target()).assert_echoes();
}

#[test]
fn sandboxes_with_tokens_are_counted_apart_behind_one_address() {
    let origin = Origin::echo();
    let proxy = Proxy::custom(|command, folder| {
        std::fs::write(folder.join("policy.yaml"), policy_allowing(origin.port, "tcp")).unwrap();
        std::fs::write(folder.join("key"), "k".repeat(32)).unwrap();
        command.args("--policy policy.yaml --token-key-file key --max-connections 20".split(' '));
    });
    let connect_as = |sandbox: &str| {
        let mut command = sandgate();
        command.args(["token", "--profile", "default", "--sandbox", sandbox, "--key-file"]);
        let token = text_of(&command.arg(proxy.path("key")).output().unwrap());
        let header = format!("Proxy-Authorization: Bearer {}", token.trim());
        let mut client = proxy.client();
        client.send(format!("CONNECT {} HTTP/1.1\r\n{header}\r\n\r\n", origin.target()));
        (client.response().status, client)
    };
    let noisy: Vec<_> = (0..12).map(|_| connect_as("noisy")).collect();
    assert_eq!(noisy.iter().filter(|(status, _)| *status == 200).count(), 10);
    assert_eq!(proxy.events("deny", 2)[0]["sandbox"], "noisy");
    let (status, mut quiet) = connect_as("quiet");
    assert_eq!(status, 200);
    quiet.assert_echoes();
}
