//! `--upstream-proxy`

use std::sync::mpsc;

use serde_json::json;

use crate::support::origin::echo;
use crate::support::*;

/// `us@er:pass/word`
const LOGIN: &str = "Proxy-Authorization: Basic dXNAZXI6cGFzcy93b3Jk";

/// A proxy behind a mock one, which gives every request the same reply and reports its head.
fn chained(policy: &str, reply: &'static str) -> (Proxy, mpsc::Receiver<String>) {
    let (report, heads) = mpsc::channel();
    let upstream = Origin::start(move |mut client| {
        report.send(client.read_head()).unwrap();
        client.send(reply);
        echo(client);
    });
    let url = format!("http://us%40er:pass%2Fword@upstream.test:{}", upstream.port);
    (Proxy::with_flags(policy, &["--upstream-proxy", &url]), heads)
}

#[test]
fn a_tunnel_goes_by_name_with_the_credentials_and_keeps_a_banner() {
    let policy = "allow: ['ssh.example.com:22', 'inward.test:22']";
    let (proxy, heads) = chained(policy, "HTTP/1.0 200 OK\r\nVia: mock\r\n\r\nSSH-2.0\n");
    proxy.connect("bad.example.com:22").assert_refused(403, "not_listed");
    proxy.connect("inward.test:22").assert_refused(403, "private_address");
    assert!(heads.try_recv().is_err(), "neither they nor a probe got to the upstream proxy");

    let mut tunnel = proxy.tunnel("ssh.example.com:22");
    assert_eq!(tunnel.read_until("\n"), "SSH-2.0\n");
    tunnel.assert_echoes();
    let head = heads.recv().unwrap();
    assert!(
        head.starts_with("CONNECT ssh.example.com:22 HTTP/1.1\r\n") && head.contains(LOGIN),
        "{head}"
    );
    assert!(!(proxy.log() + &proxy.stderr() + &proxy.status().to_string()).contains("word"));
}

#[test]
fn plain_http_is_handed_on_as_requests_even_from_a_tunnel() {
    let (proxy, heads) = chained("allow: [web.example.com]", "HTTP/1.1 204 No Content\r\n\r\n");
    let rest =
        "HTTP/1.1\r\nHost: web.example.com\r\nMax-Forwards: 0\r\nProxy-Authorization: x\r\n\r\n";
    assert_eq!(proxy.request(&format!("TRACE http://web.example.com/a?b {rest}")).status, 204);
    assert_eq!(
        proxy.tunnel("web.example.com:80").send(format!("TRACE /a?b {rest}")).response().status,
        204
    );
    for head in heads.iter().take(2) {
        assert!(head.starts_with("TRACE http://web.example.com/a?b HTTP/1.1"), "{head}");
        assert!(
            head.contains(LOGIN) && !head.contains("Max-Forwards") && !head.contains(": x"),
            "{head}"
        );
    }
}

#[test]
fn a_reload_never_lets_raw_bytes_reach_an_upstream_proxy_that_awaits_requests() {
    let (proxy, heads) = chained("allow: [web.example.com]", "");
    let mut tunnel = proxy.tunnel("web.example.com:80");
    proxy.apply("allow: [{host: web.example.com, protocol: tcp}]");
    tunnel.send("CONNECT bad.example.com:443 HTTP/1.1\r\n\r\n").read_rest();
    assert!(heads.try_recv().is_err());
}

#[test]
fn the_upstream_proxys_refusal_is_a_failure_and_no_denial() {
    for (reply, error) in [
        ("HTTP/1.1 407 Who?\r\nContent-Length: 0\r\n\r\n", "proxy_configuration_error"),
        ("HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n", "destination_unavailable"),
        ("nonsense\r\n\r\n", "proxy_configuration_error"),
    ] {
        let (proxy, _heads) = chained("allow: [web.example.com]", reply);
        proxy.connect("web.example.com:443").assert_refused(502, error);
        assert_ne!(proxy.get("http://web.example.com/").status, 407);
    }
}

#[test]
fn one_sandgate_chains_through_another_with_a_token() {
    let origin = Origin::echo();
    let outer = crate::tokens::start(origin.port, "tcp");
    let token = crate::tokens::token(crate::tokens::KEY, "inner", "build", "1h");
    let url = format!("http://x:{token}@{}", outer.address);
    let inner = Proxy::with_flags(&allowing(origin.port, "tcp"), &["--upstream-proxy", &url]);
    inner.tunnel(&origin.target()).assert_echoes();
    assert_fields(&outer.event("allow"), json!({"sandbox": "inner", "host": "good.test"}));
}

#[test]
fn a_wrong_url_is_refused_without_being_shown() {
    let output = sandgate()
        .args(["serve", "--upstream-proxy", "socks5://u:hunter2@a.test"])
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(text_of(&output).contains("http://HOST:PORT") && !text_of(&output).contains("hunter2"));
}
