//! HTTP/2, on either leg or both.

use std::convert::Infallible;
use std::net::TcpStream;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::sync::mpsc;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{INJECT, SECRET, World};
use crate::support::tls::{TestCa, trusting};
use crate::support::*;

type Upload = StreamBody<stream::BoxStream<'static, Result<Frame<Bytes>, Infallible>>>;

fn asynchronous(stream: TcpStream) -> tokio::net::TcpStream {
    stream.set_nonblocking(true).unwrap();
    tokio::net::TcpStream::from_std(stream).unwrap()
}

/// As gRPC does, it answers each message as it comes, and ends with trailers.
fn streaming_origin(ca: &TestCa) -> Origin {
    let acceptor = TlsAcceptor::from(ca.server(&["good.test"], &["h2"]));
    let answer = async |request: Request<Incoming>| {
        let (head, body) = request.into_parts();
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", 0.into());
        if let Some(sent) = head.headers.get("authorization") {
            trailers.insert("x-echo", sent.clone());
        }
        let frames = body
            .into_data_stream()
            .map(|data| data.map(Frame::data))
            .chain(stream::iter([Ok(Frame::trailers(trailers))]));
        let has_secret = head
            .headers
            .get("authorization")
            .is_some_and(|sent| *sent == format!("Bearer {SECRET}"));
        let seen = format!(
            "{:?} {} te={:?} secret={has_secret}",
            head.version,
            head.uri,
            head.headers.get("te")
        );
        Response::builder().header("x-seen", seen).body(StreamBody::new(frames))
    };
    Origin::start(move |client| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let stream = acceptor.accept(asynchronous(client.0.into_inner())).await.unwrap();
            let builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            let _ = builder.serve_connection(TokioIo::new(stream), service_fn(answer)).await;
        });
    })
}

async fn connect(world: &World) -> SendRequest<Upload> {
    let connector = TlsConnector::from(trusting(&world.proxy.path("ca/ca.pem"), &["h2"]));
    let tunnel = asynchronous(world.proxy.tunnel(&world.origin.target()).0.into_inner());
    let stream = connector.connect("good.test".try_into().unwrap(), tunnel).await.unwrap();
    let (sender, connection) = handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
    tokio::spawn(connection);
    sender
}

/// The response, and the way to send the request's body.
async fn call(
    client: &mut SendRequest<Upload>,
    url: &str,
) -> (Response<Incoming>, mpsc::UnboundedSender<&'static str>) {
    let (messages, mut sent) = mpsc::unbounded_channel();
    let body = stream::poll_fn(move |cx| sent.poll_recv(cx))
        .map(|text| Ok(Frame::data(Bytes::from(text))));
    let request =
        Request::post(url).header("te", "trailers").body(StreamBody::new(body.boxed())).unwrap();
    (tokio::time::timeout(TIMEOUT, client.send_request(request)).await.unwrap().unwrap(), messages)
}

async fn next(response: &mut Response<Incoming>) -> hyper::Result<Frame<Bytes>> {
    tokio::time::timeout(TIMEOUT, response.frame()).await.unwrap().unwrap()
}

#[tokio::test]
async fn streams_run_both_ways_side_by_side_with_trailers_and_each_is_judged() {
    let world = World::new(&format!("paths: /api/*, {INJECT}"), streaming_origin);
    let mut client = connect(&world).await;
    let mut calls = Vec::new();
    for _ in 0..3 {
        calls.push(call(&mut client, "https://good.test/api/talk").await);
    }
    for (url, reason) in [
        ("https://good.test/other", "path_not_allowed"),
        ("https://front.test/api/talk", "host_mismatch"),
    ] {
        let (refusal, _) = call(&mut client, url).await;
        assert!(
            refusal.status() == 403
                && refusal.headers()["proxy-status"].to_str().unwrap().contains(reason)
        );
        assert!(refusal.collect().await.unwrap().to_bytes().starts_with(b"Egress denied"));
    }
    for (mut response, messages) in calls {
        let seen = format!(
            r#"HTTP/2.0 https://{}/api/talk te=Some("trailers") secret=true"#,
            world.origin.target()
        );
        assert_eq!(response.headers()["x-seen"], seen);
        for message in ["ping", "keys"] {
            messages.send(message).unwrap();
            assert_eq!(next(&mut response).await.unwrap().into_data().unwrap(), message);
        }
        drop(messages);
        let trailers = response.collect().await.unwrap().trailers().cloned().unwrap();
        assert_eq!(trailers["grpc-status"], "0");
        assert_eq!(trailers["x-echo"], format!("Bearer {}", "*".repeat(SECRET.len())));
    }
    assert_eq!(world.origin.connections(), 1);
}

#[tokio::test]
async fn a_reload_cuts_one_stream_and_leaves_the_other() {
    let world = World::new("paths: [/a, /b]", streaming_origin);
    let mut client = connect(&world).await;
    let (mut kept, messages) = call(&mut client, "https://good.test/a").await;
    let (mut cut, _open) = call(&mut client, "https://good.test/b").await;
    world.apply("paths: /a");
    assert!(next(&mut cut).await.is_err());
    messages.send("still").unwrap();
    assert_eq!(next(&mut kept).await.unwrap().into_data().unwrap(), "still");
}

#[tokio::test]
async fn streams_count_as_connections() {
    let world = World::new("methods: POST", streaming_origin);
    let limited = super::policy(world.origin.port, "methods: POST")
        + "profiles: {default: {limits: {connections: 2}}}";
    world.proxy.apply(&limited);
    let (mut client, mut calls) = (connect(&world).await, Vec::new());
    for status in [200, 200, 429] {
        calls.push(call(&mut client, "https://good.test/").await);
        assert_eq!(calls.last().unwrap().0.status(), status);
    }
}

#[tokio::test]
async fn each_leg_negotiates_by_itself() {
    let old_origin = World::mirroring("methods: [GET, POST]");
    let request =
        Request::get("https://good.test/x").header("cookie", "a=1").header("cookie", "b=2");
    let request = request.body(StreamBody::new(stream::empty().boxed())).unwrap();
    let response = connect(&old_origin).await.send_request(request).await.unwrap();
    let heard = String::from_utf8(response.collect().await.unwrap().to_bytes().into()).unwrap();
    for part in [
        "GET /x HTTP/1.1\r\n",
        "Cookie: a=1; b=2\r\n",
        &format!("Host: {}\r\n", old_origin.origin.target()),
    ] {
        assert_contains(&heard, part);
    }

    let new_origin = World::new("methods: POST", streaming_origin);
    let mut old_client = new_origin.client();
    for _ in 0..2 {
        let head = old_client
            .send(super::request("POST /x", "Content-Length: 4\r\n") + "ping")
            .read_head();
        assert_contains(&head, "HTTP/2.0 https://good.test:");
        assert_contains(&old_client.read_until("0\r\n\r\n"), "ping");
    }
}
