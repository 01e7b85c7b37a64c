//! Tests inspection when the client, the origin or both use HTTP/2.

use std::convert::Infallible;
use std::time::{Duration, SystemTime};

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

use super::encodings::gzip;
use super::{Fixture, INJECT, SECRET};
use crate::support::http2::{into_tokio, runtime};
use crate::support::tls::{TestCa, trusting};
use crate::support::*;

pub type RequestBody = StreamBody<stream::BoxStream<'static, Result<Frame<Bytes>, Infallible>>>;

fn grpc_message(flags: u8, bytes: &[u8]) -> Bytes {
    [&[flags][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat().into()
}

/// Starts an HTTP/2 origin that behaves like a gRPC server: it echoes each message as it arrives,
/// and ends with trailers. Its `x-seen` header describes the request that it received. At `/gzip`
/// it answers each message with the `Authorization` header, compressed.
fn streaming_origin(ca: &TestCa) -> Origin {
    let acceptor = TlsAcceptor::from(ca.server(&["good.test"], &["h2"]));
    let respond = async |request: Request<Incoming>| {
        let (head, body) = request.into_parts();
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", 0.into());
        if let Some(sent) = head.headers.get("authorization") {
            trailers.insert("x-echo", sent.clone());
        }
        let is_gzip = head.uri.path() == "/gzip";
        let echo = head.headers.get("authorization").map(|sent| gzip(sent.as_bytes()));
        let reply = move |data: Bytes| match &echo {
            Some(echo) if is_gzip => grpc_message(1, echo),
            _ => data,
        };
        let frames = body
            .into_data_stream()
            .map(move |data| data.map(&reply).map(Frame::data))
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
        let coding = if is_gzip { "gzip" } else { "identity" };
        let response = Response::builder().header("x-seen", seen).header("grpc-encoding", coding);
        response.body(StreamBody::new(frames))
    };
    Origin::start(move |client| {
        runtime().block_on(async {
            let stream = acceptor.accept(into_tokio(client.0.into_inner())).await.unwrap();
            let builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            let _ = builder.serve_connection(TokioIo::new(stream), service_fn(respond)).await;
        });
    })
}

pub async fn connect(fixture: &Fixture) -> SendRequest<RequestBody> {
    let connector = TlsConnector::from(trusting(&fixture.proxy.path("ca/ca.pem"), &["h2"]));
    let tunnel = into_tokio(fixture.proxy.tunnel(&fixture.origin.target()).0.into_inner());
    let stream = connector.connect("good.test".try_into().unwrap(), tunnel).await.unwrap();
    let (sender, connection) = handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
    tokio::spawn(connection);
    sender
}

/// Starts a streaming POST. Returns the response, and a sender for the request's body.
async fn start_post(
    client: &mut SendRequest<RequestBody>,
    url: &str,
) -> (Response<Incoming>, mpsc::UnboundedSender<&'static str>) {
    let (messages, mut sent) = mpsc::unbounded_channel();
    let body = stream::poll_fn(move |cx| sent.poll_recv(cx))
        .map(|text| Ok(Frame::data(Bytes::from(text))));
    let request =
        Request::post(url).header("te", "trailers").body(StreamBody::new(body.boxed())).unwrap();
    (tokio::time::timeout(TIMEOUT, client.send_request(request)).await.unwrap().unwrap(), messages)
}

async fn next_frame(response: &mut Response<Incoming>) -> hyper::Result<Frame<Bytes>> {
    tokio::time::timeout(TIMEOUT, response.frame()).await.unwrap().unwrap()
}

#[tokio::test]
async fn concurrent_bidirectional_streams_keep_their_trailers_and_each_is_authorized() {
    let fixture = Fixture::new(&format!("paths: /api/*, {INJECT}"), streaming_origin);
    let mut client = connect(&fixture).await;
    let mut streams = Vec::new();
    for _ in 0..3 {
        streams.push(start_post(&mut client, "https://good.test/api/talk").await);
    }
    for (url, reason) in [
        ("https://good.test/other", "path_not_allowed"),
        ("https://front.test/api/talk", "host_mismatch"),
    ] {
        let (refusal, _) = start_post(&mut client, url).await;
        assert!(
            refusal.status() == 403
                && refusal.headers()["proxy-status"].to_str().unwrap().contains(reason)
        );
        assert!(refusal.collect().await.unwrap().to_bytes().starts_with(b"Egress denied"));
    }
    for (mut response, messages) in streams {
        let seen = format!(
            r#"HTTP/2.0 https://{}/api/talk te=Some("trailers") secret=true"#,
            fixture.origin.target()
        );
        assert_eq!(response.headers()["x-seen"], seen);
        for message in ["ping", "keys"] {
            messages.send(message).unwrap();
            assert_eq!(next_frame(&mut response).await.unwrap().into_data().unwrap(), message);
        }
        drop(messages);
        let trailers = response.collect().await.unwrap().trailers().cloned().unwrap();
        assert_eq!(trailers["grpc-status"], "0");
        assert_eq!(trailers["x-echo"], format!("Bearer {}", "*".repeat(SECRET.len())));
    }
    assert_eq!(fixture.origin.connections(), 1);
}

#[tokio::test]
async fn compressed_grpc_messages_are_decoded_and_masked_as_they_arrive() {
    let fixture = Fixture::new(INJECT, streaming_origin);
    let mut client = connect(&fixture).await;
    let (mut response, messages) = start_post(&mut client, "https://good.test/gzip").await;
    assert!(response.status() == 200 && !response.headers().contains_key("grpc-encoding"));
    let expected = grpc_message(0, format!("Bearer {}", "*".repeat(SECRET.len())).as_bytes());
    for _ in 0..2 {
        messages.send("ping").unwrap();
        assert_eq!(next_frame(&mut response).await.unwrap().into_data().unwrap(), expected);
    }
    drop(messages);
    assert_eq!(response.collect().await.unwrap().trailers().unwrap()["grpc-status"], "0");
}

#[tokio::test]
async fn a_reload_resets_only_the_stream_that_it_denies() {
    let fixture = Fixture::new("paths: [/a, /b]", streaming_origin);
    let mut client = connect(&fixture).await;
    let (mut kept, messages) = start_post(&mut client, "https://good.test/a").await;
    let (mut revoked, _open) = start_post(&mut client, "https://good.test/b").await;
    fixture.apply("paths: /a");
    assert!(next_frame(&mut revoked).await.is_err());
    messages.send("still").unwrap();
    assert_eq!(next_frame(&mut kept).await.unwrap().into_data().unwrap(), "still");
}

#[test]
fn a_response_ends_when_the_rule_for_its_address_expires_although_another_allows_its_request() {
    let fixture = Fixture::new("methods: POST", streaming_origin);
    let (target, expires) = (fixture.origin.target(), SystemTime::now() + Duration::from_secs(6));
    let expires = humantime::format_rfc3339_seconds(expires);
    fixture.proxy.apply(&format!(
        "allow:\n  - {{host: '{target}', protocol: tls, networks: 127.0.0.1, expires: {expires}}}\n  \
         - {{host: '{target}', protocol: tls, methods: POST}}\n"
    ));
    let mut client = fixture.proxy.client();
    let head = format!("POST https://{target}/ HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n");
    assert_contains(&client.send(head + "4\r\nping\r\n").read_until("ping"), "200 OK");
    assert_eq!(fixture.proxy.event("close")["reason"], "revoked");
}

#[tokio::test]
async fn streams_count_as_connections() {
    let fixture = Fixture::new("methods: POST", streaming_origin);
    let limited = super::policy(fixture.origin.port, "methods: POST")
        + "profiles: {default: {limits: {connections: 2}}}";
    fixture.proxy.apply(&limited);
    let mut client = connect(&fixture).await;
    let mut streams = Vec::new();
    for status in [200, 200, 429] {
        streams.push(start_post(&mut client, "https://good.test/").await);
        assert_eq!(streams.last().unwrap().0.status(), status);
    }
}

#[tokio::test]
async fn the_client_and_the_origin_may_use_different_http_versions() {
    let with_http1_origin = Fixture::mirroring("methods: [GET, POST]");
    let request =
        Request::get("https://good.test/x").header("cookie", "a=1").header("cookie", "b=2");
    let request = request.body(StreamBody::new(stream::empty().boxed())).unwrap();
    let response = connect(&with_http1_origin).await.send_request(request).await.unwrap();
    let forwarded = String::from_utf8(response.collect().await.unwrap().to_bytes().into()).unwrap();
    for part in [
        "GET /x HTTP/1.1\r\n",
        "Cookie: a=1; b=2\r\n",
        &format!("Host: {}\r\n", with_http1_origin.origin.target()),
    ] {
        assert_contains(&forwarded, part);
    }

    let with_http2_origin = Fixture::new("methods: POST", streaming_origin);
    let mut http1_client = with_http2_origin.client();
    for _ in 0..2 {
        let head = http1_client
            .send(super::request("POST /x", "Content-Length: 4\r\n") + "ping")
            .read_head();
        assert_contains(&head, "HTTP/2.0 https://good.test:");
        assert_contains(&http1_client.read_until("0\r\n\r\n"), "ping");
    }
}
