//! Clients, origins and name servers that stop half-way.

use std::io::Write;

use super::{await_descriptors, capped, requires_descriptors};
use crate::support::tls::{ACCESS_DENIED, hello};
use crate::support::*;

#[test]
fn three_thousand_half_heads_hold_up_nobody_and_are_dropped() {
    if !requires_descriptors(16_000) {
        return;
    }
    let origin = Origin::echo();
    let proxy = capped("true", &policy_allowing(origin.port, "tls"), &[]);
    let (at_rest, memory) = (proxy.descriptors(), proxy.memory_kib("RssAnon"));
    let mut stalled: Vec<_> = (0..3000).map(|_| proxy.client()).collect();
    for client in &mut stalled {
        client.send("CONNECT good.test:443 HT");
    }
    let (mut mute, mut half_hello, mut half_socks) =
        (proxy.client(), proxy.tunnel(&origin.target()), proxy.client());
    half_hello.send(&hello(Some("good.test"))[..20]);
    half_socks.send([5, 2]);

    let hello = hello(Some("good.test"));
    assert_eq!(proxy.tunnel(&origin.target()).send(&hello).read_exactly(hello.len()), hello);
    assert!(
        proxy.logged_so_far("deny").is_empty(),
        "it was served while they were all still there"
    );
    let each = (proxy.memory_kib("RssAnon") - memory) / 3000;
    // hyper's two buffers come to 24 KiB, and the connection's task to 8.
    assert!(each < 36, "{each} KiB for each");

    stalled.into_iter().for_each(|mut client| client.response().assert_refused(400, "bad_request"));
    assert_eq!(
        [mute.read_rest(), half_hello.read_rest(), half_socks.read_rest()],
        [&[][..], ACCESS_DENIED, &[5, 0xff]]
    );
    proxy.events("deny", 3002);
    await_descriptors(&proxy, at_rest);
}

#[test]
fn a_reader_that_never_reads_costs_no_memory_and_is_dropped() {
    let origin = Origin::start(|mut client| {
        let _ = client.0.get_mut().write_all(b"HTTP/1.1 200 OK\r\n\r\n");
        (0..4096)
            .take_while(|_| client.0.get_mut().write_all(&[b'x'; 65536]).is_ok())
            .for_each(drop);
    });
    let proxy = capped("true", &policy_allowing(origin.port, "tcp"), &["--idle-timeout", "2s"]);
    let (at_rest, memory) = (proxy.descriptors(), proxy.memory_kib("VmHWM"));
    let mut deaf: Vec<_> =
        (0..10).flat_map(|_| [proxy.tunnel(&origin.target()), proxy.client()]).collect();
    for client in &mut deaf {
        client.send(format!("GET http://{}/ HTTP/1.1\r\n\r\n", origin.target()));
    }
    assert_eq!(proxy.get(&format!("http://{}/", origin.target())).status, 200);
    eventually("them to be dropped", || {
        (proxy.logged_so_far("close").iter().filter(|line| line["reason"] == "idle").count()
            == deaf.len())
        .then_some(())
    });
    assert!(proxy.memory_kib("VmHWM") < memory + 32 * 1024);
    await_descriptors(&proxy, at_rest);
}

#[test]
fn an_origin_that_never_answers_holds_up_no_other() {
    let (mute, other) = (Origin::start(|mut client| drop(client.read_rest())), Origin::mirror());
    let policy = format!(
        "{}  - {}",
        policy_allowing(mute.port, "http"),
        rule("good.test", other.port, "http")
    );
    let proxy = capped("true", &policy, &["--idle-timeout", "3s"]);
    let at_rest = proxy.descriptors();
    let mut waiting: Vec<_> = (0..100).map(|_| proxy.client()).collect();
    for client in &mut waiting {
        client.send(format!("GET http://{}/ HTTP/1.1\r\n\r\n", mute.target()));
    }
    assert_eq!(proxy.get(&format!("http://{}/", other.target())).status, 200);
    waiting
        .into_iter()
        .for_each(|mut client| client.response().assert_refused(504, "http_response_timeout"));
    await_descriptors(&proxy, at_rest);
}

#[test]
fn names_that_get_no_answer_hold_up_no_other_name() {
    if !requires_descriptors(16_000) {
        return;
    }
    let origin = Origin::echo();
    let proxy =
        capped("true", &format!("{}  - '*.silent.test'", policy_allowing(origin.port, "tcp")), &[]);
    let at_rest = proxy.descriptors();
    let mut waiting: Vec<_> = (0..600).map(|_| proxy.client()).collect();
    for (number, client) in waiting.iter_mut().enumerate() {
        client.send(format!("CONNECT host-{number}.silent.test:443 HTTP/1.1\r\n\r\n"));
    }
    eventually("the oldest to give way", || {
        (proxy.logged_so_far("error").len() >= 600 - 256).then_some(())
    });
    proxy.tunnel(&origin.target()).assert_echoes();
    waiting.into_iter().for_each(|mut client| client.response().assert_refused(504, "dns_timeout"));
    await_descriptors(&proxy, at_rest);
}
