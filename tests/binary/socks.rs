//! Tests SOCKS5 (RFC 1928), which the proxy accepts on the same port as HTTP.

use serde_json::json;

use crate::support::tls::{ACCESS_DENIED, hello};
use crate::support::*;
use crate::tokens;

/// Encodes a request. Command 1 is CONNECT, 2 is BIND and 3 is UDP ASSOCIATE.
fn request(command: u8, address: &[u8], port: u16) -> Vec<u8> {
    [&[5, command, 0], address, &port.to_be_bytes()].concat()
}

/// Encodes a host name as a SOCKS5 address.
fn name(host: &str) -> Vec<u8> {
    [&[3, host.len() as u8], host.as_bytes()].concat()
}

/// Sends a request without authentication, and returns the client and the reply code.
fn connect_through(proxy: &Proxy, request: &[u8]) -> (Client, u8) {
    let mut client = proxy.client();
    assert_eq!(client.send([5, 1, 0]).read_exactly(2), [5, 0]);
    let code = client.send(request).read_exactly(10)[1];
    (client, code)
}

#[test]
fn names_and_addresses_get_the_same_checks_as_connect() {
    let origin = Origin::echo();
    let port = origin.port;
    let proxy = Proxy::start(&format!(
        "{}  - 127.0.0.1:{port}\n  - private.test:{port}\n  - {}",
        policy_allowing(port, "tcp"),
        rule("closed.test", 1, "tcp")
    ));
    let mapped = [&[4][..], &[0; 10], &[255, 255, 127, 0, 0, 1]].concat();
    for address in [name("GOOD.test."), name("127.0.0.1"), vec![1, 127, 0, 0, 1], mapped] {
        let (mut client, code) = connect_through(&proxy, &request(1, &address, port));
        assert_eq!(code, 0);
        client.assert_echoes();
    }
    assert_fields(&proxy.events("allow", 4)[0], json!({"via": "socks5", "host": "good.test"}));

    let refused = [
        (request(1, &name("bad.test"), port), 2, "not_listed"),
        (request(1, &name("private.test"), port), 2, "private_address"),
        (request(1, &[1, 127, 0, 0, 2], port), 2, "not_listed"),
        (request(1, &name("127.1"), port), 1, "bad_request"),
        (request(1, &name("good.test\0.bad.test"), port), 1, "bad_request"),
        (request(1, &name("good.test"), 0), 1, "bad_request"),
        (request(2, &name("good.test"), port), 7, "bad_request"),
        (request(3, &[1, 0, 0, 0, 0], 0), 7, "bad_request"),
    ];
    for (index, (request, code, reason)) in refused.into_iter().enumerate() {
        assert_eq!(connect_through(&proxy, &request).1, code, "{request:?}");
        assert_fields(
            &proxy.events("deny", index + 1)[index],
            json!({"via": "socks5", "reason": reason}),
        );
    }
    assert_eq!(connect_through(&proxy, &request(1, &name("closed.test"), 1)).1, 5);
    assert!(!proxy.dns.queries().contains(&"bad.test".into()));
}

#[test]
fn a_handshake_may_arrive_at_once_or_byte_by_byte_and_the_client_hello_is_checked() {
    let origin = Origin::echo();
    let proxy = Proxy::start(&policy_allowing(origin.port, "tls"));
    let handshake = [&[5, 1, 0], &request(1, &name("good.test"), origin.port)[..]].concat();
    let mut pipelining = proxy.client();
    pipelining.send([handshake.clone(), hello(Some("bad.test"))].concat()).read_exactly(12);
    assert_eq!(pipelining.read_rest(), ACCESS_DENIED);
    origin.assert_received_nothing();

    let mut slow = proxy.client();
    let hello = hello(Some("good.test"));
    for byte in handshake {
        slow.send([byte]);
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    slow.read_exactly(12);
    assert_eq!(slow.send(&hello).read_exactly(hello.len()), hello);
}

#[test]
fn other_versions_and_methods_are_refused() {
    let proxy = Proxy::start("allow: []");
    assert_eq!(proxy.client().send([5, 1, 1]).read_rest(), [5, 0xff]);
    assert_contains(&proxy.client().send([4, 1, 0, 80, 127, 0, 0, 1, 0]).response().head, "SOCKS4");
    proxy.events("deny", 2);
}

#[test]
fn real_curl_sends_its_token_as_the_password() {
    if !requires_program(&["curl", "--version"]) {
        return;
    }
    let origin = Origin::mirror();
    let proxy = tokens::start(origin.port, "http");
    let curl = |login: &str| {
        let proxy_url = format!("socks5h://{login}{}", proxy.address);
        let url = format!("http://{}/", origin.target());
        let mut curl = std::process::Command::new("curl");
        curl.args(["-fsS", "--noproxy", "", "-x", &proxy_url, &url])
            .output()
            .unwrap()
            .status
            .success()
    };
    assert!(curl(&format!("x:{}@", tokens::token(tokens::KEY, "job", "build", "1h"))));
    assert_fields(&proxy.event("allow"), json!({"via": "socks5", "sandbox": "job"}));
    assert!(!curl("") && !curl("x:wrong@"));
    let reasons: Vec<_> =
        proxy.events("deny", 2).iter().map(|line| line["reason"].clone()).collect();
    assert_eq!(reasons, ["credential_required", "credential_invalid"]);
}
