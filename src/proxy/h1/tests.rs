//! Property tests of how requests are read: in random pieces, and with or without hyper.

use tokio::io::{AsyncWriteExt, duplex};

use super::*;
use crate::wire::connect_head::ConnectHead;
use crate::wire::request::{connect_target, credential};

const TARGETS: [(&[u8], &str); 4] = [
    (b"/plain", "/plain"),
    (b"/x>y", "/x%3Ey"),
    (b"/<`?\"`", "/%3C%60?%22`"),
    (b"http://a.test/\xe9", "http://a.test/%E9"),
];
const BODY_PARTS: [&str; 7] = [
    "I h<<<",
    "\r\n",
    "\n",
    "\r\n\r\n",
    "0\r\n\r\n",
    "GET /> HTTP/1.1\r\n",
    "DELETE / HTTP/1.1\n\n",
];

/// Appends a request to `sent`, and returns its method, target and body as they must be read.
fn add_request(random: &mut fastrand::Rng, sent: &mut Vec<u8>) -> String {
    let (typed, encoded) = random.choice(TARGETS).unwrap();
    let method = random.choice(["POST", "get"]).unwrap();
    let body: String = (0..random.usize(..5)).map(|_| random.choice(BODY_PARTS).unwrap()).collect();
    let end = random.choice(["\r\n", "\n"]).unwrap();
    let headers = format!("A: <>{end}").repeat(random.choice([0, 1, 1, 1, 101]).unwrap());
    let (length, trailer) = (body.len(), random.choice(["", "A: >\r\n"]).unwrap());
    let framed = if length > 0 && random.bool() {
        format!("Transfer-Encoding: chunked{end}{end}{length:x}\r\n{body}\r\n0\r\n{trailer}\r\n")
    } else {
        format!("Content-Length: {length}{end}{end}{body}")
    };
    sent.extend(format!("{}{method} ", end.repeat(random.usize(..3))).bytes());
    sent.extend(typed);
    sent.extend(format!(" HTTP/1.1{end}{headers}{framed}").bytes());
    format!("{method} {encoded} {body}")
}

async fn read_requests(mut server: ServerConn) -> Vec<String> {
    let mut requests = Vec::new();
    while let ClientEvent::Request(Exchange { request }) = server.next_event().await {
        let mut text = format!("{} {} ", request.method(), request.uri());
        server.read_from(request.into_body());
        while let Frame::Data(data) = poll_fn(|cx| server.poll_frame(cx)).await.unwrap() {
            text += str::from_utf8(&data).unwrap();
        }
        requests.push(text);
        let _ = poll_fn(|cx| Poll::Ready(server.poll_eof(cx))).await;
        server.send_head(Response::new(()).into_parts().0, false, false);
        poll_fn(|cx| server.poll_flush(cx)).await.unwrap();
    }
    requests
}

#[tokio::test]
async fn only_targets_change_however_requests_are_split_and_pipelined() {
    for seed in 0..500 {
        let (mut random, mut sent) = (fastrand::Rng::with_seed(seed), Vec::new());
        let expected: Vec<_> = (0..4).map(|_| add_request(&mut random, &mut sent)).collect();
        let (mut client, stream) = duplex(1 << 16);
        let longest = random.choice([2, 30, 200, 5000]).unwrap();
        let send = async {
            let mut rest = &sent[..];
            while !rest.is_empty() {
                let piece = rest.split_off(..random.usize(1..=longest).min(rest.len())).unwrap();
                let _ = client.write_all(piece).await;
                tokio::task::yield_now().await;
            }
            client.shutdown().await.unwrap();
        };
        let ((), read) =
            tokio::join!(send, read_requests(ServerConn::new(Box::new(stream), Bytes::new())));
        assert_eq!(read, expected, "seed {seed}: {}", sent.escape_ascii());
    }
}

/// Returns a CONNECT request and some bytes after it. Each part is usual more often than not, and
/// then up to two bytes are changed anywhere.
fn random_connect(random: &mut fastrand::Rng) -> Vec<u8> {
    let mut pick = |usual: &'static str, others: &[&'static str]| match random.u8(..5) {
        0 => *random.choice(others).unwrap(),
        _ => usual,
    };
    let mut text = [
        pick("CONNECT ", &["connect ", "CONNECT  ", "CONNECT\t", "\r\nCONNECT ", "GET "]),
        pick(
            "a.test",
            &["A.Test.", "[::1]", "192.0.2.7", "127.1", "u@a.test", "bü.test", "a>b", ""],
        ),
        pick(
            ":443",
            &["", ":", ":0", ":080", ":70000", ":443/", ":443?", ":443#a", "://b.test:443"],
        ),
        pick(" HTTP/1.1", &[" HTTP/1.0", " HTTP/2.0", " HTTP/1.2", "  HTTP/1.1", " HTTP/1.1 ", ""]),
        pick("\r\n", &["\n", "\r"]),
    ]
    .concat();
    for usual in ["Host: a.test\r\n", "", "Proxy-Authorization: Basic dTpw\r\n", ""] {
        text += pick(
            usual,
            &[
                "proxy-authorization:  Bearer  other \n",
                "Proxy-Authorization: Bearer é\r\n",
                "Proxy-Authorization:\r\n",
                "Content-Length: 0\r\n",
                "content-length: 4\r\n",
                "Content-Length : 4\r\n",
                "TRANSFER-ENCODING: chunked\r\n",
                "Expect: 100-continue\r\n",
                "Connection: close\r\n",
                "Upgrade: h2c\r\n",
                " folded\r\n",
                "no colon\r\n",
            ],
        );
    }
    text += pick("\r\n", &["\n", ""]);
    text += pick("", &["early", "\r\n", "GET / HTTP/1.1\r\n\r\n"]);
    let mut bytes = text.into_bytes();
    for _ in 0..random.u8(..5).saturating_sub(2) {
        let at = random.usize(..bytes.len());
        bytes[at] = random.u8(..);
    }
    bytes
}

async fn connect_head_by_hyper(bytes: &[u8]) -> Option<ConnectHead> {
    let stream = duplex(1).0;
    let mut server = ServerConn::new(Box::new(stream), Bytes::copy_from_slice(bytes));
    let ClientEvent::Request(Exchange { request }) = server.next_event().await else { return None };
    let target = connect_target(&request).ok().filter(|_| request.method() == "CONNECT")?;
    let len = bytes.len() - server.into_parts()?.unread.len();
    Some(ConnectHead { target, credential: credential(&request), len })
}

#[tokio::test]
async fn a_connect_head_is_read_alike_with_and_without_hyper() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut accepted, mut refused) = (0, 0);
    for _ in 0..20_000 {
        let bytes = random_connect(&mut random);
        let (ours, hypers) = (ConnectHead::parse(&bytes), connect_head_by_hyper(&bytes).await);
        // These are the only valid heads that are left to hyper.
        let text = String::from_utf8_lossy(&bytes);
        let is_unusual = !text.starts_with("CONNECT ") || text.to_lowercase().contains("length:");
        if ours.is_some() || !is_unusual {
            assert_eq!(ours, hypers, "{}", bytes.escape_ascii());
        }
        accepted += usize::from(ours.is_some());
        refused += usize::from(hypers.is_none());
    }
    assert!(accepted > 2000 && refused > 2000, "{accepted} accepted, {refused} refused");
}
