//! A compressed response from a host with a secret is decoded and masked, or refused.

use std::io::{BufReader, Read, Write};

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use flate2::Compression;
use flate2::read::{GzEncoder, ZlibEncoder};

use super::{Fixture, INJECT, SECRET, policy, request};
use crate::support::origin::serve_http;
use crate::support::*;

/// `text(SECRET)`, as Node's `brotliCompressSync` writes it.
const BROTLI: &str = "G0cA+GV1TtnGbyFwksjBIcoKGoinZZj5h75hT7z6kwllXEiljXU+xJQLggM=";

fn text(secret: &str) -> String {
    format!("the key is {secret}, the key is {secret}")
}

fn masked() -> String {
    text(&"*".repeat(SECRET.len()))
}

fn read_all(mut reader: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    bytes
}

pub fn gzip(plain: &[u8]) -> Vec<u8> {
    read_all(GzEncoder::new(plain, Compression::fast()))
}

/// Serves the text in the coding that the path names.
fn serve_stored(stream: impl Read + Write) {
    serve_http(stream, |request| {
        let coding = request.split([' ', '/']).nth(2).unwrap();
        let plain = text(SECRET).into_bytes();
        let body = match coding {
            "gzip" => gzip(&plain),
            "deflate" => read_all(ZlibEncoder::new(&plain[..], Compression::fast())),
            "br" => BASE64_STANDARD.decode(BROTLI).unwrap(),
            "zstd" => zstd::encode_all(&plain[..], 1).unwrap(),
            _ => gzip(&BASE64_STANDARD.decode(BROTLI).unwrap()),
        };
        (format!("200 OK\r\nContent-Encoding: {coding}\r\nETag: \"1\"\r\nContent-MD5: x"), body)
    });
}

/// Its origin answers every request with this head and body.
fn responding(head: &str, body: Vec<u8>) -> Fixture {
    let head = head.to_owned();
    Fixture::new(INJECT, |ca| {
        ca.origin(&["good.test"], move |stream| {
            serve_http(stream, |_| (head.clone(), body.clone()));
        })
    })
}

/// Reads the next chunk of a body. The last one is empty.
fn read_chunk(client: &mut Client<impl Read + Write>) -> Vec<u8> {
    let len = usize::from_str_radix(client.read_until("\r\n").trim(), 16).unwrap();
    let chunk = client.read_exactly(len);
    client.read_exactly(2);
    chunk
}

fn assert_decodes_all(mut client: Client<impl Read + Write>, url: &str) {
    for coding in ["gzip", "deflate", "br", "zstd", "br,gzip"] {
        let reply = client.send(request(&format!("GET {url}/{coding}"), "")).response();
        assert_eq!((reply.status, reply.header("etag")), (200, Some("W/\"1\"")), "{reply:?}");
        for name in ["content-encoding", "content-length", "content-md5"] {
            assert_eq!(reply.header(name), None);
        }
        let chunks = std::iter::repeat_with(|| read_chunk(&mut client));
        let body: Vec<u8> = chunks.take_while(|chunk| !chunk.is_empty()).flatten().collect();
        assert_eq!(String::from_utf8(body).unwrap(), masked(), "{coding}");
    }
}

#[test]
fn a_stored_object_is_decoded_and_masked_on_one_connection() {
    let fixture =
        Fixture::new(INJECT, |ca| ca.origin(&["good.test"], |stream| serve_stored(stream)));
    assert_decodes_all(fixture.client(), "");
    assert_eq!(fixture.origin.connections(), 1);
}

#[test]
fn a_stored_object_is_decoded_and_masked_over_plain_http() {
    let fixture =
        Fixture::new(INJECT, |_| Origin::start(|client| serve_stored(client.0.into_inner())));
    fixture.proxy.apply(&policy(fixture.origin.port, INJECT).replace("tls", "tcp"));
    assert_decodes_all(fixture.proxy.client(), &format!("http://{}", fixture.origin.target()));
}

#[test]
fn a_head_without_a_body_describes_the_decoded_object() {
    let fixture = Fixture::new(INJECT, |ca| {
        ca.origin(&["good.test"], |stream| {
            let mut client = Client(BufReader::new(stream));
            let status = if client.read_head().starts_with("HEAD") { 200 } else { 304 };
            let headers = "Content-Encoding: gzip\r\nContent-Length: 50\r\nAccept-Ranges: bytes";
            client.send(format!("HTTP/1.1 {status} OK\r\n{headers}\r\n\r\n"));
        })
    });
    for (line, status) in [("HEAD /", "200"), ("GET /", "304")] {
        let head = fixture.client().send(request(line, "")).read_head();
        assert_eq!(&head[9..12], status);
        for name in ["content-encoding", "content-length", "accept-ranges"] {
            assert_eq!(client::header(&head, name), None, "{head}");
        }
    }
}

#[test]
fn a_range_of_a_compressed_object_is_refused_unless_it_is_the_whole() {
    let body = gzip(text(SECRET).as_bytes());
    let head = |total: usize| {
        let range = format!("Content-Range: bytes 0-{}/{total}", body.len() - 1);
        format!("206 Partial Content\r\nContent-Encoding: gzip\r\n{range}")
    };
    let part = responding(&head(1000), body.clone()).request("GET /", "Range: bytes=0-99\r\n");
    part.assert_refused(502, "http_response_content_coding");

    let fixture = responding(&head(body.len()), body.clone());
    let mut client = fixture.client();
    let whole = client.send(request("GET /", "Range: bytes=0-\r\n")).response();
    assert!(whole.head.starts_with("HTTP/1.1 200 OK") && whole.header("content-range").is_none());
    assert_eq!(read_chunk(&mut client), masked().as_bytes());
}

#[test]
fn a_body_that_cannot_be_decoded_is_cut_off_and_logged() {
    let whole = gzip(text(SECRET).as_bytes());
    for body in [whole[..whole.len() - 4].to_vec(), text(SECRET).into_bytes()] {
        let fixture = responding("200 OK\r\nContent-Encoding: gzip", body);
        let seen = fixture.client().send(request("GET /", "")).read_rest();
        let seen = String::from_utf8_lossy(&seen);
        assert!(!seen.ends_with("\r\n0\r\n\r\n") && !seen.contains(SECRET), "{seen}");
        let is_logged = || fixture.proxy.log().contains("http_response_content_coding");
        eventually("the log line", || is_logged().then_some(()));
    }
}

#[test]
fn a_compression_bomb_is_streamed_while_other_requests_are_served() {
    // Two layers hold 10 GB in a few kilobytes.
    let inner = zstd::encode_all(&vec![0; 1 << 20][..], 1).unwrap().repeat(10_000);
    let fixture = responding("200 OK\r\nContent-Encoding: zstd, gzip", gzip(&inner));
    let start = || {
        let mut client = fixture.client();
        assert_eq!(client.send(request("GET /", "")).response().status, 200);
        client.read_exactly(4 << 20);
        client
    };
    let _first = start();
    let before = fixture.proxy.memory_kib("VmRSS");
    let _others = [start(), start(), start()];
    assert!(fixture.proxy.memory_kib("VmRSS") < before + 32 * 1024);
}

#[test]
fn binary_metadata_and_utf16_text_are_masked() {
    let details = |secret: &str| BASE64_STANDARD_NO_PAD.encode(text(secret));
    let head = format!(
        "200 OK\r\nContent-Type: text/plain; charset=UTF-16LE\r\nGrpc-Status-Details-Bin: {}",
        details(SECRET)
    );
    let body = SECRET.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let reply = responding(&head, body).request("GET /", "");
    assert_eq!(reply.body, "**".repeat(SECRET.len()));
    let expected = details(&"*".repeat(SECRET.len()));
    assert_eq!(reply.header("grpc-status-details-bin").unwrap(), expected);
}
