//! Readers that stop, and the kernel memory that their unread data pins.

use std::io::Write;
use std::net::TcpListener;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::SockRef;

use crate::support::*;

const MIB: u64 = 1 << 20;

/// Sends up to 1 GiB to each client, as the body of an HTTP response.
fn download_origin() -> Origin {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    // This keeps the test's own sockets from taking gigabytes.
    SockRef::from(&listener).set_send_buffer_size(128 * 1024).unwrap();
    Origin::on(listener, "", |mut client| {
        client.read_head();
        let stream = client.send("HTTP/1.1 200 OK\r\n\r\n").0.get_mut();
        let _ = (0..1 << 14).try_for_each(|_| stream.write_all(&[0; 1 << 16]));
    })
}

/// Waits until the data stops moving, and returns the bytes queued on each of the proxy's sockets.
fn queued_bytes(proxy: &Proxy, origin: &Origin) -> Vec<u64> {
    let hex = |text: &str| u64::from_str_radix(text, 16).unwrap();
    let port = |address: &str| hex(address.rsplit(':').next().unwrap()) as u16;
    let read = || -> Vec<u64> {
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let rows = table.lines().skip(1).map(|row| row.split_whitespace().collect::<Vec<_>>());
        rows.filter(|row| port(row[1]) == proxy.address.port() || port(row[2]) == origin.port)
            .map(|row| row[4].split(':').map(hex).sum())
            .collect()
    };
    eventually("the buffers to fill", || {
        let before = read().iter().sum::<u64>();
        std::thread::sleep(Duration::from_millis(300));
        Some(read()).filter(|now| now.iter().sum::<u64>().abs_diff(before) < before / 50)
    })
}

#[test]
fn a_reader_that_stops_pins_little_and_can_go_on() {
    let origin = download_origin();
    let proxy = Proxy::start(&policy_allowing(origin.port, "tcp"));
    let request = format!("GET http://{0}/ HTTP/1.1\r\nHost: {0}\r\n\r\n", origin.target());
    for mut client in [proxy.tunnel(&origin.target()), proxy.client()] {
        client.send(&request).read_exactly(40 << 20);
        // The rest of the 4 MiB is for a pipe.
        let queued = queued_bytes(&proxy, &origin).iter().sum::<u64>();
        assert!(queued < 3 * MIB, "{queued} bytes");
        client.read_exactly(8 << 20);
        client.reset();
        origin.await_all_closed();
    }
}

#[test]
fn an_origin_that_stops_reading_pins_little() {
    let (_keep_open, stop) = std::sync::mpsc::channel::<()>();
    let stop = std::sync::Mutex::new(stop);
    let origin = Origin::start(move |mut client| {
        client.read_exactly(40 << 20);
        let _ = stop.lock().unwrap().recv();
    });
    let proxy = Proxy::start(&policy_allowing(origin.port, "tcp"));
    let mut stream = proxy.tunnel(&origin.target()).0.into_inner();
    std::thread::spawn(move || (0..1 << 14).try_for_each(|_| stream.write_all(&[0; 1 << 16])));
    eventually("the upload", || {
        (proxy.metric("sandgate_bytes_total", &[("direction", "up")]) >= (40 * MIB) as f64)
            .then_some(())
    });
    let queued = queued_bytes(&proxy, &origin).iter().sum::<u64>();
    assert!(queued < MIB, "{queued} bytes");
}

#[test]
fn one_sandbox_with_many_stopped_readers_stays_within_its_budget() {
    const READERS: usize = 700;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    if !requires("4,096 descriptors", maximum.is_none_or(|count| count >= 4096)) {
        return;
    }
    let origin = download_origin();
    let proxy = Proxy::start(&policy_allowing(origin.port, "tcp"));
    let download = |source| {
        let mut client = proxy.client_from(source).tunnel(&origin.target());
        client.send("GET / HTTP/1.1\r\n\r\n");
        client
    };
    let stopped: Vec<_> = (0..READERS).map(|_| download("127.0.0.2")).collect();
    let queued = queued_bytes(&proxy, &origin).iter().sum::<u64>();
    assert!(queued < 224 * MIB, "{queued} bytes");
    let denials = proxy.logged_so_far("deny");
    assert!((1..READERS / 2).contains(&denials.len()), "{} were closed", denials.len());
    assert!(denials.iter().all(|line| line["limit"] == "socket_memory"));
    download("127.0.0.3").read_exactly(8 << 20);

    drop(stopped);
    origin.await_all_closed();
    download("127.0.0.2").read_exactly(8 << 20);
}

#[test]
fn a_pool_of_reused_connections_can_download_at_once() {
    let origin = Origin::start(|mut client| {
        while let Ok(length) = client.read_until("\n").trim().parse() {
            client.send(vec![0; length]);
        }
    });
    let proxy = Proxy::start(&policy_allowing(origin.port, "tcp"));
    let connect = |_| {
        // Large buffers are granted at a limited rate, and the pause lets every connection get one.
        std::thread::sleep(Duration::from_millis(45));
        let mut client = proxy.tunnel(&origin.target());
        client.send("100000\n").read_exactly(100_000);
        client
    };
    let mut pool: Vec<_> = (0..70).map(connect).collect();
    for client in &mut pool {
        client.send(format!("{}\n", 4 * MIB));
    }
    for _ in 0..16 {
        for client in &mut pool {
            client.read_exactly(MIB as usize / 4);
        }
    }
}
