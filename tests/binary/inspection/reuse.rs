//! Origin connections and TLS sessions are used again, but never for another sandbox.

use std::io::BufReader;
use std::sync::Barrier;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http::Request;
use http_body_util::{BodyExt, StreamBody};

use super::{Fixture, http2, request};
use crate::support::origin::serve_http;
use crate::support::tls;
use crate::support::*;

#[tokio::test]
async fn concurrent_streams_keep_their_origin_connections_until_they_are_left_idle() {
    const STREAMS: usize = 12;
    const KEPT: usize = 4;
    // No response is sent until every stream has a connection of its own.
    let all_arrived = Barrier::new(STREAMS);
    let fixture = Fixture::new("methods: GET", |ca| {
        ca.origin(&["good.test"], move |stream| {
            serve_http(stream, |_| {
                all_arrived.wait();
                ("200 OK".into(), b"page".into())
            });
        })
    });
    let client = http2::connect(&fixture).await;
    let fetch = async || {
        let request =
            Request::get("https://good.test/").body(StreamBody::new(stream::empty().boxed()));
        let response = client.clone().send_request(request.unwrap()).await.unwrap();
        assert_eq!(response.collect().await.unwrap().to_bytes(), "page");
    };
    let fetch_all = async || {
        tokio::time::timeout(TIMEOUT, join_all((0..STREAMS).map(|_| fetch()))).await.unwrap();
    };
    for _ in 0..3 {
        fetch_all().await;
    }
    assert_eq!(fixture.origin.connections(), STREAMS);

    eventually("the spares to close", || (fixture.origin.open_connections() == KEPT).then_some(()));
    fetch_all().await;
    assert_eq!(fixture.origin.connections(), 2 * STREAMS - KEPT);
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
