//! Sends pipelined requests in random pieces, and checks that only their targets change.

use tokio::io::{AsyncWriteExt, duplex};

use super::*;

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
