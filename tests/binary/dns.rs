//! How allowed names become addresses.

use std::net::{SocketAddr, TcpListener, TcpStream};

use hickory_proto::rr::RecordType;
use serde_json::json;
use socket2::{Domain, Socket, Type};

use crate::support::*;

#[test]
fn one_look_up_serves_many_and_asks_for_the_name_alone() {
    let origin = Origin::echo();
    let proxy = Proxy::start(&allowing(origin.port, "tcp"));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| proxy.tunnel(&origin.target()).assert_echoes());
        }
    });
    assert_eq!(proxy.dns.queries(), ["good.test"; 2], "one A and one AAAA");
    assert_eq!(proxy.metric("sandgate_dns_duration_seconds_count", &[]), 1.0);
    assert_eq!(proxy.metric("sandgate_connect_duration_seconds_count", &[]), 8.0);
}

#[test]
fn only_checked_addresses_are_dialled_when_an_answer_changes_or_is_mixed() {
    let open = Origin::mirror();
    let closed = Origin::on(TcpListener::bind(("127.0.0.2", open.port)).unwrap(), "", origin::echo);
    let proxy =
        Proxy::start(&format!("allow: [{{host: '{}', networks: 127.0.0.1}}]", open.target()));
    let request = format!("GET http://{}/ HTTP/1.1\r\n\r\n", open.target());
    let mut client = proxy.client();

    proxy.dns.answer("good.test", &["127.0.0.2", "127.0.0.1"], 0);
    assert_eq!(client.send(&request).response().status, 200);
    proxy.dns.answer("good.test", &["127.0.0.2"], 0);
    client.send(&request).response().assert_refused(403, "private_address");
    assert_eq!(closed.connections(), 0);
}

/// A listener whose queue is full, so that a connection to it neither opens nor fails.
fn black_hole(address: SocketAddr) -> Option<(Socket, TcpStream)> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
    socket.bind(&address.into()).ok()?;
    socket.listen(0).unwrap();
    Some((socket, TcpStream::connect(address).unwrap()))
}

#[test]
fn a_dead_address_in_either_family_does_not_hold_up_the_live_one() {
    if !requires_ipv6() {
        return;
    }
    for (live, dead) in [("127.0.0.1", "::1"), ("::1", "127.0.0.1")] {
        let (listener, _hole) = eventually("a port that is free in both families", || {
            let listener = TcpListener::bind((live, 0)).unwrap();
            let port = listener.local_addr().unwrap().port();
            Some((listener, black_hole(SocketAddr::new(dead.parse().unwrap(), port))?))
        });
        let origin = Origin::on(listener, "", origin::echo);
        let proxy = Proxy::start(&allowing(origin.port, "tcp"));
        proxy.dns.answer("good.test", &[dead, live], 60);
        proxy.tunnel(&origin.target()).assert_echoes();
        assert_fields(&proxy.event("allow"), json!({"address": live}));
    }
}

#[test]
fn a_server_that_ignores_one_family_does_not_fail_the_other() {
    let origin = Origin::echo();
    let proxy = Proxy::start(&allowing(origin.port, "tcp"));
    proxy.dns.ignore("good.test", RecordType::AAAA);
    proxy.tunnel(&origin.target()).assert_echoes();
}

#[test]
fn the_hosts_file_is_honoured() {
    let hosts = std::fs::read_to_string("/etc/hosts").unwrap_or_default();
    if !requires("localhost in /etc/hosts", hosts.contains("localhost")) {
        return;
    }
    let origin = Origin::echo();
    let proxy = Proxy::start(&format!("allow: [{}]", rule("localhost", origin.port, "tcp")));
    proxy.tunnel(&format!("localhost:{}", origin.port)).assert_echoes();
    assert_eq!(proxy.metric("sandgate_dns_duration_seconds_count", &[]), 0.0);
}

#[test]
fn an_allowed_name_that_does_not_resolve_is_an_error_and_no_denial() {
    let proxy = Proxy::start("allow: [gone.test, slow.test]");
    proxy.dns.answer("gone.test", &[], 0);
    proxy.dns.ignore("slow.test", RecordType::A);
    proxy.dns.ignore("slow.test", RecordType::AAAA);
    let reply = proxy.connect("gone.test:443");
    assert_eq!(reply.status, 502);
    assert_contains(reply.header("proxy-status").unwrap(), "sandgate; error=dns_error");
    proxy.connect("slow.test:443").assert_refused(504, "dns_timeout");
    proxy.events("error", 2);
    assert_eq!(proxy.metric("sandgate_denied_total", &[]), 0.0);
}
