//! Upgrades a gateway with attached namespaces three times, under steady traffic of every kind.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use serde_json::json;

use super::{Upgradable, await_exit, is_running, look_up};
use crate::support::netns::{Netns, isolate_for_namespaces};
use crate::support::*;

const GATEWAY: [&str; 10] = [
    "--gateway",
    "sb-*",
    "--listen",
    "[::]:3128",
    "--transparent",
    "[::]:3129",
    "--dns",
    "[::]:3153",
    "--state-dir",
    "state",
];
/// The firewall redirects queries to this address. No such host exists in the test's network.
const NAME_SERVER: &str = "192.0.2.53:53";
const CHUNK: [u8; 4096] = [b'x'; 4096];

/// Ends the clients' loops, also when the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// Makes one allowed request through DNS and the transparent path, and one through the proxy's port.
/// Then it causes a denial.
fn one_round(name: &str, port: u16, proxy: &str) {
    let address = look_up(NAME_SERVER.parse().unwrap(), name);
    let mut client = Client::over(TcpStream::connect((address, port)).unwrap());
    let request = format!("GET / HTTP/1.1\r\nHost: {name}:{port}\r\n\r\n");
    assert_eq!(client.send(request).response().status, 200);
    let get = |url: &str| {
        let mut client = Client::over(TcpStream::connect(proxy).unwrap());
        client.send(format!("GET {url} HTTP/1.1\r\n\r\n")).response()
    };
    assert_eq!(get(&format!("http://{name}:{port}/")).status, 200);
    get("http://bad.test/").assert_refused(403, "not_listed");
}

#[test]
fn three_upgrades_under_traffic_lose_nothing_and_a_revocation_cuts_the_oldest_tunnel() {
    if !(isolate_for_namespaces() && requires_program(&["nft", "--version"]) && requires_ipv6()) {
        return;
    }
    let web = Origin::mirror();
    // The tunnel and the download wait for longer than one timeout.
    let echo = Origin::start(|client| {
        client.0.get_ref().set_read_timeout(None).unwrap();
        origin::echo(client);
    });
    // This origin sends a chunk every few milliseconds, until the client sends a second line.
    let downloads = Origin::start(|mut client| {
        let mut writer = client.0.get_ref().try_clone().unwrap();
        client.read_until("\n");
        writer.set_read_timeout(None).unwrap();
        let reader = thread::spawn(move || client.read_until("\n"));
        while !reader.is_finished() && writer.write_all(&CHUNK).is_ok() {
            thread::sleep(Duration::from_millis(5));
        }
        let _ = writer.write_all(b"end");
    });
    let policy = |rules: &[String]| format!("allow: [{}]", rules.join(", "));
    let rules = [
        rule("*.web.test", web.port, "http"),
        rule("download.test", downloads.port, "tcp"),
        rule("revoked.test", echo.port, "tcp"),
    ];
    let proxy = Upgradable::start(&policy(&rules), &GATEWAY);
    let (attached, routed) = (["a", "b"].map(Netns::add), Netns::routed("vm", "sb-1", 1));
    for netns in &attached {
        proxy.register(netns.0, json!({"profile": "default", "netns": netns.path()}));
    }
    proxy.register("vm", json!({"profile": "default", "client": "10.200.1.2"}));
    let sandboxes = [
        (&attached[0], "127.0.0.1:3128"),
        (&attached[1], "127.0.0.1:3128"),
        (&routed, "10.200.1.1:3128"),
    ];

    let mut tunnel = attached[0].client().tunnel(&format!("revoked.test:{}", echo.port));
    tunnel.assert_echoes();
    let mut download = routed.within(|| {
        let address = look_up(NAME_SERVER.parse().unwrap(), "download.test");
        TcpStream::connect((address, downloads.port)).unwrap()
    });
    download.write_all(b"start\n").unwrap();
    let cached = attached[1].within(|| look_up(NAME_SERVER.parse().unwrap(), "cached.web.test"));
    let send_datagram = || {
        routed.within(|| {
            UdpSocket::bind("0.0.0.0:0").unwrap().send_to(b"x", "192.0.2.9:443").unwrap()
        })
    };

    let (is_done, rounds) = (AtomicBool::new(false), [const { AtomicUsize::new(0) }; 3]);
    let mut download_end = download.try_clone().unwrap();
    let reading = thread::spawn(move || {
        let mut bytes = Vec::new();
        download.read_to_end(&mut bytes).map(|_| bytes)
    });
    thread::scope(|scope| {
        let _stop = Stop(&is_done);
        for ((netns, address), rounds) in sandboxes.into_iter().zip(&rounds) {
            let (is_done, port) = (&is_done, web.port);
            scope.spawn(move || {
                netns.within(|| {
                    while !is_done.load(SeqCst) {
                        // Each name is new, so each lookup assigns a synthetic address.
                        one_round(&format!("n{}.web.test", rounds.load(SeqCst)), port, address);
                        rounds.fetch_add(1, SeqCst);
                    }
                });
            });
        }
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                assert_eq!(proxy.admin_get("/readyz").body, "ready\n");
                thread::sleep(Duration::from_millis(5));
            }
        });
        let await_traffic = || {
            send_datagram();
            for rounds in &rounds {
                let goal = rounds.load(SeqCst) + 10;
                eventually("more traffic", || (rounds.load(SeqCst) >= goal).then_some(()));
            }
        };
        await_traffic();
        proxy.upgrade();
        await_traffic();
        proxy.install_script("case $2 in --handover-versions) exec $REAL \"$@\";; esac; exit 3");
        assert_contains(&proxy.fail_to_upgrade(), "exit status: 3");
        await_traffic();
        proxy.install_real_binary();
        proxy.upgrade();
        await_traffic();
    });
    let rounds: usize = rounds.iter().map(|rounds| rounds.load(SeqCst)).sum();

    let mut client =
        attached[1].within(|| Client::over(TcpStream::connect((cached, web.port)).unwrap()));
    let request = format!("GET / HTTP/1.1\r\nHost: cached.web.test:{}\r\n\r\n", web.port);
    assert_eq!(client.send(request).response().status, 200);
    drop(client);
    assert_eq!(proxy.status()["previous_pids"][1], proxy.id());
    tunnel.assert_echoes();
    proxy.change_policy(&policy(&rules[..2]));
    assert_eq!(tunnel.read_rest(), b"");

    assert!(is_running(proxy.id()) && !reading.is_finished());
    download_end.write_all(b"stop\n").unwrap();
    let bytes = reading.join().unwrap().unwrap();
    assert!(bytes.ends_with(b"end") && bytes.len() % CHUNK.len() == 3, "{}", bytes.len());
    drop(download_end);
    await_exit(proxy.id());
    proxy.await_metric("sandgate_previous_processes", &[], 0);

    // Parsing fails on any line that is not whole.
    let (allowed, denied) = (2 * rounds + 3, rounds + 4);
    proxy.events("allow", allowed);
    proxy.events("deny", denied);
    // A plain request to the proxy's port has no `close` line.
    let closes = proxy.events("close", allowed - rounds);
    let close_of = |host: &str| closes.iter().find(|line| line["host"] == host).unwrap();
    assert_eq!(close_of("revoked.test")["reason"], "revoked");
    assert_eq!(close_of("download.test")["bytes_down"], bytes.len());
    proxy.await_metric("sandgate_requests_total", &[("decision", "allow")], allowed);
    for name in ["denied_total", "denied_hosts_total", "denied_sandboxes_total"] {
        proxy.await_metric(&format!("sandgate_{name}"), &[], denied);
    }
    assert!(proxy.metric("sandgate_bytes_total", &[("direction", "down")]) > bytes.len() as f64);
    proxy.await_metric("sandgate_open_connections", &[], 0);
    proxy.await_metric("sandgate_upgrades_total", &[("result", "completed")], 2);
    proxy.await_metric("sandgate_upgrades_total", &[("result", "failed")], 1);
    assert!(proxy.logged_so_far("selftest").iter().all(|line| line["result"] == "pass"));
    assert!(proxy.logged_so_far("firewall").iter().all(|line| line["result"] == "verified"));
    proxy.events("sandbox", 3);

    // The newest process has the firewall and the namespaces to itself.
    shell("nft flush ruleset");
    proxy.await_metric("sandgate_firewall_restores_total", &[], 1);
    assert_eq!(proxy.api("DELETE", "/v1/sandboxes/a", "").status, 204);
    proxy.register("a", json!({"profile": "default", "netns": attached[0].path()}));
    for (netns, address) in sandboxes {
        netns.within(|| one_round("last.web.test", web.port, address));
    }
}

#[test]
fn an_old_process_does_not_keep_a_removed_sandboxs_namespace_alive() {
    if !isolate_for_namespaces() {
        return;
    }
    let origin = Origin::echo();
    let proxy = Upgradable::start(&policy_allowing(origin.port, "tcp"), &[]);
    let netns = Netns::add("removed");
    // The removal can take away the route of a probe that is closing. The kernel would then keep
    // that closed socket for over a minute, and try to send its FIN.
    netns.stdout("echo 1 > /proc/sys/net/ipv4/tcp_orphan_retries");
    let has_sockets = || netns.stdout("head -1 /proc/net/sockstat").trim() != "sockets: used 0";
    // A new namespace still counts the kernel's own sockets for a moment.
    eventually("the namespace to have no sockets", || (!has_sockets()).then_some(()));
    proxy.register("job", json!({"profile": "default", "netns": netns.path()}));
    assert!(has_sockets());
    let inode = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let has_handle = |pid: u32| {
        let mut files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
        files.any(|fd| inode(&fd.path()) == inode(Path::new(&netns.path())))
    };
    assert!(has_handle(proxy.id()));
    let mut other_sandbox = proxy.tunnel(&origin.target());
    let mut own = netns.client().tunnel(&origin.target());
    own.assert_echoes();
    proxy.upgrade();
    let second = proxy.newest();
    proxy.upgrade();

    assert_eq!(proxy.api("DELETE", "/v1/sandboxes/job", "").status, 204);
    assert_eq!(own.read_rest(), b"");
    drop(own);
    let pids = [proxy.id(), second, proxy.newest()];
    eventually("every handle to close", || (!pids.into_iter().any(has_handle)).then_some(()));
    eventually("every socket to close", || (!has_sockets()).then_some(()));
    other_sandbox.assert_echoes();
}
