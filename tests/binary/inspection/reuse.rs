//! Origin connections and TLS sessions are used again, but never for another sandbox.

use std::fs;
use std::io::BufReader;
use std::sync::Barrier;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http::Request;
use http_body_util::{BodyExt, StreamBody};
use hyper::client::conn::http2::SendRequest;

use super::{Fixture, SECRET, http2, policy, request};
use crate::support::origin::serve_http;
use crate::support::tls::{self, TestCa};
use crate::support::*;

const STREAMS: usize = 12;
const KEPT: usize = 4;

/// Starts an origin that sends no response until every stream has a connection of its own.
fn origin_for_all_streams(ca: &TestCa) -> Origin {
    let all_arrived = Barrier::new(STREAMS);
    ca.origin(&["good.test"], move |stream| {
        serve_http(stream, |_| {
            all_arrived.wait();
            ("200 OK".into(), b"page".into())
        });
    })
}

async fn fetch_on_all_streams(client: &SendRequest<http2::RequestBody>) {
    let fetch = async || {
        let body = StreamBody::new(stream::empty().boxed());
        let request = Request::get("https://good.test/").body(body).unwrap();
        let response = client.clone().send_request(request).await.unwrap();
        assert_eq!(response.collect().await.unwrap().to_bytes(), "page");
    };
    tokio::time::timeout(TIMEOUT, join_all((0..STREAMS).map(|_| fetch()))).await.unwrap();
}

#[tokio::test]
async fn concurrent_streams_keep_their_origin_connections_until_they_are_left_idle() {
    let fixture = Fixture::new("methods: GET", origin_for_all_streams);
    let client = http2::connect(&fixture).await;
    for _ in 0..3 {
        fetch_on_all_streams(&client).await;
    }
    assert_eq!(fixture.origin.connections(), STREAMS);

    eventually("the spares to close", || (fixture.origin.open_connections() == KEPT).then_some(()));
    fetch_on_all_streams(&client).await;
    assert_eq!(fixture.origin.connections(), 2 * STREAMS - KEPT);
}

#[tokio::test]
async fn spare_connections_leave_room_for_the_other_clients_of_a_sandbox() {
    let ca = TestCa::new();
    let origin = origin_for_all_streams(&ca);
    let proxy = Proxy::inspecting(&ca, |command, folder| {
        command.args(["--max-connections-per-client", &(STREAMS + KEPT).to_string()]);
        fs::write(folder.join("key"), SECRET).unwrap();
        policy(origin.port, "methods: GET")
    });
    let fixture = Fixture { ca, origin, proxy };
    let first = http2::connect(&fixture).await;
    fetch_on_all_streams(&first).await;
    fetch_on_all_streams(&http2::connect(&fixture).await).await;
}

#[test]
fn a_tls_session_is_resumed_only_for_the_sandbox_that_began_it() {
    let fixture = Fixture::new("methods: GET", |ca| {
        ca.origin(&["good.test"], |stream| {
            stream.conn.complete_io(&mut stream.sock).unwrap();
            let kind = format!("{:?}", stream.conn.handshake_kind().unwrap());
            serve_http(stream, |_| ("200 OK".into(), kind.clone().into()));
        })
    });
    let handshake_for = |sandbox| {
        let tunnel = fixture.proxy.client_from(sandbox).tunnel(&fixture.origin.target());
        let stream = tls::client(&fixture.proxy.path("ca/ca.pem"), tunnel, "good.test");
        Client(BufReader::new(stream)).send(request("GET /", "")).response().body
    };
    let sandboxes = ["127.0.0.2", "127.0.0.2", "127.0.0.3", "127.0.0.3", "127.0.0.2"];
    assert_eq!(sandboxes.map(handshake_for), ["Full", "Resumed", "Full", "Resumed", "Resumed"]);
}
