//! Tests the state folder when it cannot be written, and the journal of a large pool.

use std::fs::{self, OpenOptions};
use std::io::Write;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

/// Returns a policy in which `default` and `wide` allow the origin, and `narrow` allows nothing.
fn policy(origin: &Origin) -> String {
    let rule = rule("good.test", origin.port, "tcp");
    format!("allow: [{rule}]\nprofiles: {{wide: {{allow: [{rule}]}}, narrow: {{allow: []}}}}")
}

fn at(client: &str, profile: &str) -> Value {
    json!({"profile": profile, "client": client})
}

/// Registers enough sandboxes for the proxy to use its journal.
fn register_many(proxy: &Proxy) {
    for number in 0..110 {
        proxy.register(&format!("many-{number}"), at(&format!("127.1.0.{number}"), "narrow"));
    }
}

fn is_saved(proxy: &Proxy) -> bool {
    proxy.metric("sandgate_state_saved", &[]) == 1.0
}

/// Makes every kind of change between two shell scripts, which break and repair the state folder.
fn assert_no_change_widens_access(origin: &Origin, proxy: &mut Proxy, fault: &str, repair: &str) {
    let connect = |proxy: &Proxy, client| proxy.client_from(client).connect(&origin.target());
    let run = |script| shell(&format!("cd {}; {script}", proxy.path("").display()));
    proxy.register("narrow", at("127.0.0.2", "narrow"));
    proxy.register("wide", at("127.0.0.3", "wide"));
    let before = proxy.sandboxes();
    proxy.register("deleted", at("127.0.0.4", "narrow"));
    proxy.register("expired", json!({"profile": "narrow", "client": "127.0.0.5", "ttl": "2s"}));
    let mut tunnel = proxy.client_from("127.0.0.3").tunnel(&origin.target());
    assert!(is_saved(proxy));

    run(fault);
    for (id, registration) in [
        ("narrow", at("127.0.0.2", "wide")),
        ("narrow", at("127.0.0.6", "narrow")),
        ("narrow", json!({"profile": "narrow", "client": "127.0.0.2", "ttl": "1s"})),
        ("wide", at("127.0.0.3", "narrow")),
        ("new", at("127.0.0.7", "wide")),
    ] {
        let reply = proxy.put(id, registration);
        assert_eq!(reply.status, 500, "{}", reply.body);
        assert_contains(&reply.body, "nothing has changed");
    }
    for _ in 0..2 {
        let reply = proxy.api("DELETE", "/v1/sandboxes/deleted", "");
        assert_eq!(reply.status, 500);
        assert_contains(&reply.body, "its removal is not saved");
    }
    eventually("the expiry", || (proxy.sandboxes() == before).then_some(()));
    assert!(!is_saved(proxy));
    tunnel.assert_echoes();
    connect(proxy, "127.0.0.2").assert_refused(403, "not_listed");
    for removed in ["127.0.0.4", "127.0.0.5"] {
        connect(proxy, removed).assert_refused(403, "unknown_profile");
    }

    run(repair);
    eventually("the retry", || is_saved(proxy).then_some(()));
    eventually("the removal", || {
        (proxy.api("DELETE", "/v1/sandboxes/deleted", "").status == 404).then_some(())
    });
    for removed in ["127.0.0.4", "127.0.0.5"] {
        eventually("the address to be unregistered", || {
            let mut client = proxy.client_from(removed);
            client.send(format!("CONNECT {} HTTP/1.1\r\n\r\n", origin.target())).half_close();
            client.read_rest().starts_with(b"HTTP/1.1 200").then_some(())
        });
    }
    proxy.restart_after(|_| {});
    assert_eq!(proxy.sandboxes(), before);
}

#[test]
fn a_full_state_folder_widens_no_access() {
    if !isolate() {
        return;
    }
    let origin = Origin::echo();
    let disk = "mkdir state 2>/dev/null && mount -t tmpfs -o size=64k tmpfs state || true";
    let mut proxy = Proxy::after_script(disk, &policy(&origin), &["--state-dir", "state"]);
    let fill = "head -c 1M /dev/zero > state/filler || true";
    assert_no_change_widens_access(&origin, &mut proxy, fill, "rm state/filler");
    shell(&format!("umount --lazy {}", proxy.path("state").display()));
}

#[test]
fn a_read_only_state_folder_widens_no_access_in_a_large_pool() {
    if !isolate() {
        return;
    }
    let origin = Origin::echo();
    let mut proxy = Proxy::with_flags(&policy(&origin), &["--state-dir", "state"]);
    register_many(&proxy);
    let read_only = "mount --bind -o ro state state";
    assert_no_change_widens_access(&origin, &mut proxy, read_only, "umount --lazy state");
}

#[test]
fn a_hung_state_folder_widens_no_access() {
    let origin = Origin::echo();
    let mut proxy = Proxy::with_flags(&policy(&origin), &["--state-dir", "state"]);
    // Opening a pipe blocks until it has a reader.
    let (hang, resume) = ("mkfifo state/sandboxes.new", "cat state/sandboxes.new");
    assert_no_change_widens_access(&origin, &mut proxy, hang, resume);
}

#[test]
fn a_journal_survives_a_kill_and_a_clean_stop_leaves_one_document_of_format_1() {
    let mut proxy = Proxy::with_flags("profiles: {narrow: {}}", &["--state-dir", "state"]);
    let path = proxy.path("state/sandboxes.json");
    let as_one_document = || serde_json::from_slice::<Value>(&fs::read(&path).unwrap());
    register_many(&proxy);
    proxy.register("many-1", at("127.0.0.2", "default"));
    assert_eq!(proxy.api("DELETE", "/v1/sandboxes/many-2", "").status, 204);
    let before = proxy.sandboxes();
    proxy.restart_after(|_| {
        assert!(as_one_document().is_err(), "a reader that ignores the journal must fail");
        let mut file = OpenOptions::new().append(true).open(&path).unwrap();
        file.write_all(br#"{"changes":{"many-3":null,"many-"#).unwrap();
    });
    assert_eq!(proxy.sandboxes(), before);

    for id in ["many-3", "many-4"] {
        assert_eq!(proxy.api("DELETE", &format!("/v1/sandboxes/{id}"), "").status, 204);
    }
    assert!(as_one_document().is_err());
    proxy.signal(Signal::TERM);
    assert!(proxy.exit_status().success());
    let file = as_one_document().unwrap();
    assert_eq!((&file["version"], file["sandboxes"].as_array().unwrap().len()), (&json!(1), 107));
}

#[test]
fn a_large_file_of_format_1_loads_whole_and_its_sandboxes_expire_together() {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let soon = std::time::SystemTime::now() + std::time::Duration::from_secs(3);
    let sandbox = |number: u32| {
        let client = std::net::Ipv4Addr::from(0x7f01_0000 + number);
        let mut record =
            json!({"id": format!("job-{number}"), "profile": "default", "client": client});
        if number < 1000 {
            record["expires"] = humantime::format_rfc3339_millis(soon).to_string().into();
        }
        record
    };
    let mut proxy = Proxy::custom(|command, folder| {
        let sandboxes: Vec<_> = (0..3000).map(sandbox).collect();
        let file = json!({"version": 1, "boot": boot.trim(), "sandboxes": sandboxes});
        fs::write(folder.join("sandboxes.json"), format!("{file:#}")).unwrap();
        command.args(["--state-dir", "."]);
    });
    eventually("the expiries", || {
        (proxy.metric("sandgate_sandboxes", &[]) == 2000.0).then_some(())
    });
    proxy.register("successor", at("127.1.0.1", "default"));
    proxy.restart_after(|_| {});
    assert_eq!(proxy.sandboxes().len(), 2001);
}
