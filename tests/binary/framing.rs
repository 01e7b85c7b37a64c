//! Tests request and response smuggling through ambiguous HTTP/1 framing.
//!
//! The origin must receive only requests that the policy allowed, and a client must receive only
//! the responses to its own requests.

use std::sync::{Arc, Mutex};

use crate::support::origin::serve_http;
use crate::support::*;

const SMUGGLED: &str = "GET /smuggled HTTP/1.1\r\nHost: good.test\r\n\r\n";

#[test]
fn no_framing_smuggles_a_request() {
    let received = Arc::new(Mutex::new(Vec::new()));
    let origin_log = received.clone();
    let origin = Origin::start(move |client| {
        serve_http(client.0.into_inner(), |request| {
            origin_log
                .lock()
                .unwrap()
                .push(request.split("\r\n\r\n").next().unwrap().to_lowercase());
            ("200 OK".into(), Vec::new())
        });
    });
    let proxy = Proxy::start(&policy_allowing(origin.port, "http").replace('}', ", paths: /open}"));
    let length = SMUGGLED.len();
    let framings = [
        format!("Content-Length: 0\r\nContent-Length: {length}\r\n\r\n"),
        format!("Content-Length: {length}, 0\r\n\r\n"),
        format!("Content-Length: +{length}\r\n\r\n"),
        format!("Content-Length: {length}\r\nConnection: Content-Length\r\n\r\n"),
        format!("Content-Length : {length}\r\n\r\n"),
        format!("Content-Length: {}\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", length + 5),
        format!("Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n{length:x}\r\n"),
        format!(
            "Transfer-Encoding: chunked\r\nConnection: Transfer-Encoding\r\n\r\n{length:x}\r\n"
        ),
        "Transfer-Encoding: xchunked\r\n\r\n".into(),
        "Transfer-Encoding: chunked, identity\r\n\r\n0\r\n\r\n".into(),
        "Transfer-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n".into(),
        "Transfer-Encoding:\r\n chunked\r\n\r\n0\r\n\r\n".into(),
        "Transfer-Encoding: chunked\r\n\r\n1;x\nA\r\n0\r\n\r\n".into(),
        "Transfer-Encoding: chunked\r\n\r\n10000000000000000\r\n\r\n".into(),
        "A: b\nC: d\n\n".into(),
        "A: b\rContent-Length: 1\r\n\r\n".into(),
        "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n".into(),
    ];
    for (framing, method) in
        framings.iter().flat_map(|framing| [(framing, "GET"), (framing, "POST")])
    {
        let request = format!(
            "{method} http://{}/open HTTP/1.1\r\nHost: good.test\r\n{framing}{SMUGGLED}\r\n0\r\n\r\n",
            origin.target()
        );
        for mut client in [proxy.client(), proxy.tunnel(&origin.target())] {
            client.send(&request).half_close().read_rest();
        }
    }
    for header in [format!("Content-Length: {length}"), "Transfer-Encoding: chunked".into()] {
        proxy
            .request(&format!("CONNECT {} HTTP/1.1\r\n{header}\r\n\r\n{SMUGGLED}", origin.target()))
            .assert_refused(400, "bad_request");
    }

    origin.await_all_closed();
    let received = received.lock().unwrap();
    assert!(received.len() > 10, "the requests with valid framing must reach the origin");
    for head in received.iter() {
        let framing_headers =
            head.matches("content-length").count() + head.matches("transfer-encoding").count();
        assert!(head.split(' ').nth(1) == Some("/open") && framing_headers <= 1, "{head}");
        assert!(
            !head.replace("\r\n", "").contains(['\r', '\n']) && !head.contains("\r\n "),
            "{head}"
        );
    }
}

#[test]
fn extra_bytes_from_an_origin_never_become_the_next_response() {
    const STRAY: &str = "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nstray";
    for first in [
        "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n",
        "HTTP/1.1 204 No Content\r\nContent-Length: 43\r\n\r\n",
        "HTTP/1.1 304 Not Modified\r\nTransfer-Encoding: chunked\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 0\r\nContent-Length: 43\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 48\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "HTTP/1.1 101 Switching Protocols\r\n\r\n",
        "HTTP/1.1 200 OK\r\nA: b\r\n folded\r\nContent-Length: 0\r\n\r\n",
        "nonsense\r\n\r\n",
    ] {
        let origin = Origin::start(move |mut client| {
            if client.read_head().contains("/first") {
                client.send(format!("{first}{STRAY}"));
            } else {
                client.send("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nown");
            }
            client.read_rest();
        });
        let proxy = Proxy::start(&policy_allowing(origin.port, "http"));
        let get = |path| format!("GET http://{}/{path} HTTP/1.1\r\n\r\n", origin.target());
        let responses = proxy.client().send(get("first") + &get("second")).half_close().read_rest();
        let responses = String::from_utf8_lossy(&responses);
        assert!(
            !responses.contains("stray")
                && (responses.ends_with("own") || responses.starts_with("HTTP/1.1 502")),
            "{first}: {responses}"
        );
        assert_eq!(proxy.request(&get("other")).body, "own");
    }
}
