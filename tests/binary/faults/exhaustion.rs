//! Limits on connections, descriptors and sizes.

use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use super::{await_descriptors, capped};
use crate::support::tls::{ACCESS_DENIED, client_hello_in_records};
use crate::support::*;

#[test]
fn one_client_gets_half_the_connections_and_the_admin_listener_always_answers() {
    let origin = Origin::echo();
    let proxy = capped("ulimit -n 256; ulimit -Sn 64", &policy_allowing(origin.port, "tcp"), &[]);
    let at_rest = proxy.descriptors();
    let mut open = Vec::new();
    // The last quarter of the 64 connections is for clients that hold few.
    let shares = [32, 16, 4, 4, 4, 4, 0];
    for (index, share) in shares.into_iter().enumerate() {
        let client = format!("127.0.0.{}", index + 2);
        open.extend((0..share).map(|_| proxy.client_from(&client).tunnel(&origin.target())));
        let refusal = proxy.client_from(&client).response();
        refusal.assert_refused(429, "limit_exceeded");
        let limit = if index == 0 { "max_connections_per_client" } else { "max_connections" };
        assert_eq!(proxy.events("deny", index + 1)[index]["limit"], limit);
        assert_contains(&refusal.head, &format!("(--{})", limit.replace('_', "-")));
    }
    assert_eq!(proxy.api("POST", "/v1/reload", "").status, 200, "a full proxy still tests itself");
    open.iter_mut().for_each(Client::assert_echoes);
    drop(open);
    await_descriptors(&proxy, at_rest);
    proxy.client_from("127.0.0.2").tunnel(&origin.target()).assert_echoes();
}

#[test]
fn connections_to_origins_count_too() {
    let origin = Origin::mirror();
    let policy = format!("allow: [{}]", rule("*.wild.test", origin.port, "http"));
    let proxy = capped("true", &policy, &["--max-connections-per-client", "2"]);
    let mut client = proxy.client();
    let mut get = |host| {
        client
            .send(format!("GET http://{host}.wild.test:{}/ HTTP/1.1\r\n\r\n", origin.port))
            .response()
            .status
    };
    assert_eq!(["a", "b", "a", "c"].map(&mut get), [200, 200, 200, 429]);
}

#[test]
fn with_no_descriptor_left_it_neither_spins_nor_dies_and_recovers() {
    let origin = Origin::echo();
    let proxy = capped("true", &policy_allowing(origin.port, "tcp"), &[]);
    let at_rest = proxy.descriptors();
    let limit = Rlimit { current: Some(at_rest as u64 + 20), maximum: Some(at_rest as u64 + 20) };
    prlimit(Pid::from_raw(proxy.id() as i32), Resource::Nofile, limit).unwrap();
    let crowd: Vec<_> = (0..100).map(|_| proxy.client()).collect();
    eventually("them to run out", || (proxy.descriptors() >= at_rest + 20).then_some(()));

    let cpu_time = || {
        shell(&format!("cut -d' ' -f1 /proc/{}/task/*/schedstat", proxy.id()))
            .lines()
            .map(|ns| ns.parse::<u64>().unwrap())
            .sum::<u64>()
    };
    let before = cpu_time();
    std::thread::sleep(Duration::from_secs(1));
    assert!(Duration::from_nanos(cpu_time() - before) < Duration::from_millis(200), "it spins");
    for _ in 0..10 {
        assert_eq!(proxy.admin_get("/healthz").status, 200);
        assert_eq!(proxy.metric("sandgate_selftest_passing", &[]), 1.0);
    }
    assert!(proxy.descriptors() >= at_rest + 15, "it answered while they were all still there");
    drop(crowd);
    await_descriptors(&proxy, at_rest);
    proxy.tunnel(&origin.target()).assert_echoes();
}

#[test]
fn what_is_too_large_is_refused_and_a_hundred_thousand_rules_are_not() {
    let origin = Origin::echo();
    let policy = policy_allowing(origin.port, "tls");
    let proxy = capped("true", &policy, &[]);
    let large = "x".repeat(70_000);
    proxy
        .request(&format!("GET http://a.test/ HTTP/1.1\r\nA: {large}\r\n\r\n"))
        .assert_refused(431, "bad_request");
    let hello = client_hello_in_records(Some("good.test"), &[(21, &[0; 60_000])], 40);
    assert_eq!(proxy.tunnel(&origin.target()).send(hello).read_rest(), ACCESS_DENIED);

    let aliases =
        (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(",")));
    for (text, why) in [
        (format!("a0: &a0 x\n{}", aliases.collect::<String>()), "aliases expanded"),
        (format!("allow: {}", "[".repeat(100)), "nested"),
        (format!("#{}", " ".repeat(33 << 20)), "32 MiB"),
    ] {
        assert_contains(
            proxy.policy_event_after(|| proxy.replace_policy(&text))["error"].as_str().unwrap(),
            why,
        );
    }
    proxy.apply(
        &(0..100_000)
            .fold(policy, |text, number| text + &format!("  - host-{number}.example.com\n")),
    );
    proxy.connect("host-99999.example.com:443").assert_refused(502, "dns_error");
}

#[test]
fn after_a_kill_at_any_moment_it_starts_again_with_all_that_it_confirmed() {
    let mut proxy = capped("true", "allow: []", &["--state-dir", "state"]);
    let (mut random, mut confirmed) = (fastrand::Rng::with_seed(8), 0);
    for round in 0..8 {
        let (admin, pause) = (proxy.admin, Duration::from_micros(random.u64(..30_000)));
        let registrar = std::thread::spawn(move || {
            let register = |number: &u32| {
                let body =
                    format!(r#"{{"profile": "default", "client": "127.1.{round}.{number}"}}"#);
                let fields = format!(
                    "Authorization: Bearer {}\r\nConnection: close\r\nContent-Length: {}",
                    proxy::ADMIN_TOKEN,
                    body.len()
                );
                let request = format!(
                    "PUT /v1/sandboxes/job-{round}-{number} HTTP/1.1\r\n{fields}\r\n\r\n{body}"
                );
                std::net::TcpStream::connect(admin).is_ok_and(|mut stream| {
                    let _ = std::io::Write::write_all(&mut stream, request.as_bytes());
                    Client::over(stream).read_rest().starts_with(b"HTTP/1.1 201")
                })
            };
            (1..250).take_while(register).count()
        });
        std::thread::sleep(pause);
        proxy.restart_after(|_| confirmed += registrar.join().unwrap());
        assert!((confirmed..=confirmed + round + 1).contains(&proxy.sandboxes().len()));
    }
}
