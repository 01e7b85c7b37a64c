//! The name server that sandboxes ask.

use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};

use crate::support::*;

fn query(name: &str, kind: RecordType) -> Vec<u8> {
    let mut query = Message::query();
    query.add_query(Query::query(Name::from_ascii(name).unwrap(), kind));
    query.to_vec().unwrap()
}

/// Asks for A and AAAA, as the C library does. The socket is connected, so it takes a reply only
/// from `server`.
fn look_up(server: SocketAddr, name: &str) -> ResponseCode {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(server).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let [_, code] = [RecordType::AAAA, RecordType::A].map(|kind| {
        let mut packet = [0; 512];
        socket.send(&query(name, kind)).unwrap();
        let length = socket.recv(&mut packet).unwrap();
        Message::from_vec(&packet[..length]).unwrap().metadata.response_code
    });
    code
}

#[test]
fn a_reply_comes_from_the_address_that_the_query_was_sent_to() {
    for everywhere in ["0.0.0.0:0", "[::]:0"] {
        let proxy = Proxy::with_flags("allow: [good.test]", &["--dns", everywhere]);
        let server = ([127, 0, 0, 9], proxy.listeners[1].port()).into();
        assert_eq!(look_up(server, "good.test"), ResponseCode::NoError);
    }
}

#[test]
fn the_proxy_starts_and_reloads_while_clients_flood_its_dns_listener() {
    // The address is unusual so that no other test can take the port before the proxy does.
    let server = UdpSocket::bind("127.0.53.1:0").unwrap().local_addr().unwrap();
    let (is_done, deadline) = (AtomicBool::new(false), Instant::now() + PATIENCE);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
            let packet = query("good.test", RecordType::A);
            while !is_done.load(SeqCst) && Instant::now() < deadline {
                // Each burst is more than the listener's receive buffer holds.
                (0..2000).for_each(|_| drop(socket.send_to(&packet, server)));
                std::thread::sleep(Duration::from_millis(5));
            }
        });
        let proxy = Proxy::with_flags("allow: [good.test]", &["--dns", &server.to_string()]);
        proxy.apply("allow: [good.test, new.test]");
        is_done.store(true, SeqCst);
        assert_eq!(proxy.metric("sandgate_selftest_runs_total", &[("result", "fail")]), 0.0);
        assert_eq!(proxy.metric("sandgate_denied_total", &[]), 0.0);
    });
}
