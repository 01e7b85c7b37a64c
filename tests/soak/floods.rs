//! What the noisy sandbox does. Each flood runs inside its namespace until `is_on` returns false.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use crate::support::{Client, http2};
use crate::traffic::dns_query;

const GATEWAY: &str = "10.200.1.1";
/// A host beyond the gateway, which no datagram may reach.
pub const OUTSIDE: &str = "10.200.3.2";

/// The ports of the origins that the floods use, all of which are `good.test`.
pub struct Targets {
    pub web: u16,
    pub download: u16,
    pub interim: u16,
    /// It is inspected, and never completes a TLS handshake.
    pub silent: u16,
    pub ca_certificate: PathBuf,
}

pub struct Flood {
    pub name: &'static str,
    pub threads: usize,
    pub run: fn(&Targets, &dyn Fn() -> bool),
}

pub const FLOODS: [Flood; 8] = [
    Flood { name: "DNS queries", threads: 3, run: dns_queries },
    Flood { name: "UDP datagrams", threads: 1, run: datagrams },
    Flood { name: "denied CONNECTs", threads: 2, run: denied_connects },
    Flood { name: "silent sockets", threads: 1, run: silent_sockets },
    Flood { name: "tunnels with no request", threads: 2, run: empty_tunnels },
    Flood { name: "abandoned HTTP/2 requests", threads: 1, run: abandoned_requests },
    Flood { name: "readers that stop", threads: 1, run: stopped_readers },
    Flood { name: "endless interim responses", threads: 4, run: interim_responses },
];

fn connect() -> TcpStream {
    TcpStream::connect((GATEWAY, 3128)).unwrap()
}

/// Returns `None` if the proxy refuses, which it may do to a flood.
fn try_tunnel(port: u16) -> Option<Client> {
    let mut client = Client::over(connect());
    let stream = client.0.get_mut();
    write!(stream, "CONNECT good.test:{port} HTTP/1.1\r\n\r\n").ok()?;
    let mut response = [0; 512];
    let length = stream.read(&mut response).ok()?;
    response[..length].starts_with(b"HTTP/1.1 200").then_some(client)
}

/// Sends a request and waits for the start of its response, whatever that is.
fn send(request: &str) {
    let mut client = Client::over(connect());
    let _ = client.0.get_mut().write_all(request.as_bytes());
    let _ = client.0.read(&mut [0; 512]);
}

fn dns_queries(_: &Targets, is_on: &dyn Fn() -> bool) {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    let queries: Vec<_> = (0..256).map(|number| dns_query(&format!("n{number}.test"))).collect();
    for query in queries.iter().cycle().take_while(|_| is_on()) {
        let _ = socket.send_to(query, (GATEWAY, 53));
    }
}

fn datagrams(_: &Targets, is_on: &dyn Fn() -> bool) {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    while is_on() {
        let _ = socket.send_to(b"quic", (OUTSIDE, 443));
    }
}

fn denied_connects(_: &Targets, is_on: &dyn Fn() -> bool) {
    while is_on() {
        send(&format!("CONNECT n{}.test:443 HTTP/1.1\r\n\r\n", fastrand::u64(..)));
    }
}

fn silent_sockets(_: &Targets, is_on: &dyn Fn() -> bool) {
    let _open: Vec<_> = (0..1500).take_while(|_| is_on()).map(|_| connect()).collect();
    wait(is_on);
}

fn empty_tunnels(targets: &Targets, is_on: &dyn Fn() -> bool) {
    while is_on() {
        if let Some(mut client) = try_tunnel(targets.web) {
            let _ = client.0.get_mut().write_all(b"\r\n");
        }
    }
}

fn abandoned_requests(targets: &Targets, is_on: &dyn Fn() -> bool) {
    let mut bytes = http2::preface();
    for stream_id in (1..200).step_by(2) {
        let is_malformed = stream_id % 10 == 1;
        let headers = if is_malformed { &[("connection", "close")][..] } else { &[] };
        bytes.extend(http2::request(stream_id, "GET", headers));
    }
    while is_on() {
        if let Some(tunnel) = try_tunnel(targets.silent) {
            let mut client = http2::negotiate(&targets.ca_certificate, tunnel);
            let _ = client.0.get_mut().write_all(&bytes);
            sleep(Duration::from_millis(20));
        }
    }
}

fn stopped_readers(targets: &Targets, is_on: &dyn Fn() -> bool) {
    let mut open = Vec::new();
    for number in (0..300).take_while(|_| is_on()) {
        let Some(mut client) = try_tunnel(targets.download) else { continue };
        client.send("download\n").read_exactly(if number < 20 { 4 << 20 } else { 0 });
        open.push(client);
    }
    wait(is_on);
}

fn interim_responses(targets: &Targets, is_on: &dyn Fn() -> bool) {
    while is_on() {
        send(&format!("GET http://good.test:{}/ HTTP/1.1\r\n\r\n", targets.interim));
    }
}

fn wait(is_on: &dyn Fn() -> bool) {
    while is_on() {
        sleep(Duration::from_millis(20));
    }
}
