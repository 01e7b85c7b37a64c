//! Tests how `serve` starts, drains and stops.

use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn without_a_policy_everything_is_denied() {
    let proxy = Proxy::custom(|_, _| {});
    proxy.connect("good.test:443").assert_refused(403, "not_listed");
    assert_contains(&proxy.stderr(), "every request is denied");
}

#[test]
fn the_starter_policy_serves() {
    let proxy = Proxy::start(include_str!("../../policies/starter.yaml"));
    proxy.connect("example.net:443").assert_refused(403, "not_listed");
    proxy.connect("example.com:443").assert_refused(502, "dns_error");
}

#[test]
fn a_start_up_error_names_its_cause_and_its_fix() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    let folder = tempfile::tempdir().unwrap();
    for (policy, flags, message) in [
        ("denny: []", &[][..], "did you mean `deny`?\n --> p.yaml:1:1"),
        ("profiles: {a: {limits: {rate: 1}}}", &[], "such as 100/s"),
        ("tests: [{allow: [good.test]}]", &[], "does not allow good.test:443"),
        ("allow: []", &["--listen", &taken], "Choose another address with --listen"),
        ("allow: []", &["--audit-log", "no/such.log"], "Give --audit-log a writable file"),
        ("allow: []", &["--upstream-ca", "p.yaml"], "PEM certificates"),
        ("allow: []", &["--drain", "30"], "a number and a unit"),
    ] {
        std::fs::write(folder.path().join("p.yaml"), policy).unwrap();
        let mut command = sandgate();
        command.args([
            "serve",
            "--policy",
            "p.yaml",
            "--admin",
            "127.0.0.1:0",
            "--resolver",
            "127.0.0.1:1",
        ]);
        let output = command
            .args(flags)
            .env("SANDGATE_LISTEN", "127.0.0.1:0")
            .current_dir(&folder)
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(2), "{}", text_of(&output));
        assert_contains(&String::from_utf8_lossy(&output.stderr), message);
    }
}

#[test]
fn sigterm_goes_unready_and_lets_open_connections_finish() {
    let origin = Origin::echo();
    let mut proxy = Proxy::start(&policy_allowing(origin.port, "tcp"));
    let _idle = proxy.client();
    let mut client = proxy.tunnel(&origin.target());
    proxy.signal(Signal::TERM);
    eventually("the listener to close", || TcpStream::connect(proxy.address).err());
    assert_eq!(["/readyz", "/healthz"].map(|route| proxy.admin_get(route).status), [503, 200]);
    client.assert_echoes();
    drop(client);
    assert!(proxy.exit_status().success());
    assert_fields(&proxy.event("close"), json!({"reason": "done"}));
}

#[test]
fn the_drain_ends_at_its_deadline_or_on_a_second_signal() {
    for (drain, signals) in [("100ms", &[Signal::TERM][..]), ("1h", &[Signal::TERM, Signal::INT])] {
        let origin = Origin::echo();
        let mut proxy =
            Proxy::with_flags(&policy_allowing(origin.port, "tcp"), &["--drain", drain]);
        let mut client = proxy.tunnel(&origin.target());
        client.assert_echoes();
        for &signal in signals {
            proxy.signal(signal);
        }
        assert!(proxy.exit_status().success());
        assert_fields(&proxy.event("close"), json!({"reason": "shutdown"}));
    }
}

#[test]
fn systemd_is_notified_of_readiness_and_of_stopping() {
    let mut systemd = None;
    let proxy = Proxy::custom(|command, folder| {
        systemd = std::os::unix::net::UnixDatagram::bind(folder.join("notify")).ok();
        command.env("NOTIFY_SOCKET", folder.join("notify"));
    });
    let systemd = systemd.unwrap();
    let mut message = [0; 64];
    systemd.set_read_timeout(Some(TIMEOUT)).unwrap();
    proxy.signal(Signal::TERM);
    for expected in ["READY=1\n", "STOPPING=1\n"] {
        let length = systemd.recv(&mut message).unwrap();
        assert_eq!(&message[..length], expected.as_bytes());
    }
}

#[test]
fn with_a_shutdown_delay_it_goes_unready_and_still_accepts() {
    let mut proxy = Proxy::with_flags("allow: []", &["--shutdown-delay", "1h"]);
    let health = || {
        sandgate()
            .args(["health", "--admin", &proxy.admin.to_string()])
            .output()
            .unwrap()
            .status
            .code()
    };
    assert_eq!(health(), Some(0));
    proxy.signal(Signal::TERM);
    eventually("it to go unready", || (health() == Some(1)).then_some(()));
    proxy.connect("bad.test:443").assert_refused(403, "not_listed");
    proxy.signal(Signal::TERM);
    assert!(proxy.exit_status().success());
}

#[test]
fn a_sidecar_lingers_until_its_denials_are_scraped() {
    let flags = ["--linger", "1h", "--sandbox", "pod-7", "--profile", "build"];
    let mut proxy = Proxy::with_flags("profiles: {build: {}}", &flags);
    proxy.client_from("127.0.0.2").connect("bad.test:443");
    assert_fields(&proxy.event("deny"), json!({"sandbox": "pod-7", "profile": "build"}));
    proxy.signal(Signal::TERM);
    eventually("the listener to close", || TcpStream::connect(proxy.address).err());
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(proxy.metric("sandgate_denied_total", &[("profile", "build")]), 1.0);
    assert!(proxy.exit_status().success());
}
