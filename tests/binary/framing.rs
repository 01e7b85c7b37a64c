//! However a message is framed, the origin gets no request that was not judged, and no client
//! another's reply.

use std::sync::{Arc, Mutex};

use crate::support::origin::serve_http;
use crate::support::*;

const SMUGGLED: &str = "GET /smuggled HTTP/1.1\r\nHost: good.test\r\n\r\n";

#[test]
fn no_framing_smuggles_a_request() {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let record = heard.clone();
    let origin = Origin::start(move |client| {
        serve_http(client.0.into_inner(), |request| {
            record.lock().unwrap().push(request.split("\r\n\r\n").next().unwrap().to_lowercase());
            ("200 OK".into(), Vec::new())
        });
    });
    let proxy = Proxy::start(&allowing(origin.port, "http").replace('}', ", paths: /open}"));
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
            client.send(&request).finish_sending().read_rest();
        }
    }
    for field in [format!("Content-Length: {length}"), "Transfer-Encoding: chunked".into()] {
        proxy
            .request(&format!("CONNECT {} HTTP/1.1\r\n{field}\r\n\r\n{SMUGGLED}", origin.target()))
            .assert_refused(400, "bad_request");
    }

    origin.await_all_closed();
    let heard = heard.lock().unwrap();
    assert!(heard.len() > 10, "some of them are sound");
    for head in heard.iter() {
        let framing_fields =
            head.matches("content-length").count() + head.matches("transfer-encoding").count();
        assert!(head.split(' ').nth(1) == Some("/open") && framing_fields <= 1, "{head}");
        assert!(
            !head.replace("\r\n", "").contains(['\r', '\n']) && !head.contains("\r\n "),
            "{head}"
        );
    }
}

#[test]
fn an_origins_stray_bytes_are_never_taken_for_the_next_reply() {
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
            match client.read_head().contains("/first") {
                true => client.send(format!("{first}{STRAY}")),
                false => client.send("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nown"),
            };
            client.read_rest();
        });
        let proxy = Proxy::start(&allowing(origin.port, "http"));
        let get = |path| format!("GET http://{}/{path} HTTP/1.1\r\n\r\n", origin.target());
        let all = proxy.client().send(get("first") + &get("second")).finish_sending().read_rest();
        let all = String::from_utf8_lossy(&all);
        assert!(
            !all.contains("stray") && (all.ends_with("own") || all.starts_with("HTTP/1.1 502")),
            "{first}: {all}"
        );
        assert_eq!(proxy.request(&get("other")).body, "own");
    }
}
