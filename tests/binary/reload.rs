//! Tests reloads of a policy on disk, and their effect on open connections.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

/// The proxy detects a change, and lets it settle, in less than this time.
const RELOAD_DELAY: Duration = Duration::from_millis(1200);

/// Returns whether the policy allows a host. The host has no address, so nothing is dialled.
fn is_allowed(proxy: &Proxy, host: &str) -> bool {
    proxy.dns.answer(host, &[], 0);
    proxy.connect(&format!("{host}:443")).status != 403
}

/// Points a symbolic link at a new target atomically.
fn swap_link(link: &Path, to: &str) {
    let fresh = link.with_file_name("..fresh");
    symlink(to, &fresh).unwrap();
    fs::rename(fresh, link).unwrap();
}

/// Changes the policy three times, and checks each reload. `write` must allow the host that it is given.
fn assert_reloads(proxy: &Proxy, write: impl Fn(&str)) {
    for host in ["v1.test", "v2.test", "v3.test"] {
        assert!(!is_allowed(proxy, host));
        let line = proxy.policy_event_after(|| write(host));
        assert_eq!(line["result"], "applied", "{line}");
        assert!(is_allowed(proxy, host));
        assert_eq!(
            proxy.metric(
                "sandgate_policy_info",
                &[("revision", line["revision"].as_str().unwrap())]
            ),
            1.0
        );
    }
    assert_eq!(proxy.metric("sandgate_policy_info", &[]), 1.0);
    assert_eq!(proxy.metric("sandgate_policy_reloads_total", &[]), 3.0);
}

#[test]
fn a_write_in_place_is_reloaded() {
    let proxy = Proxy::start("allow: []");
    assert_reloads(&proxy, |host| {
        fs::write(proxy.path("policy.yaml"), format!("allow: [{host}]")).unwrap()
    });
}

#[test]
fn a_save_by_rename_is_reloaded() {
    let proxy = Proxy::start("allow: []");
    assert_reloads(&proxy, |host| {
        fs::rename(proxy.path("policy.yaml"), proxy.path("policy.yaml~")).unwrap();
        proxy.replace_policy(&format!("allow: [{host}]"));
    });
}

/// Writes two files that are valid only together, so that a mix of revisions would be rejected.
fn write_revision(folder: &Path, host: &str) {
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("a.yaml"), format!("allow: [{host}]")).unwrap();
    fs::write(folder.join("b.yml"), format!("tests: [{{allow: [{host}]}}]")).unwrap();
}

#[test]
fn a_configmap_update_is_reloaded_atomically_as_a_folder_and_as_a_file() {
    for path in ["map", "map/a.yaml"] {
        let proxy = Proxy::custom(|command, folder| {
            write_revision(&folder.join("map/..v0.test"), "v0.test");
            symlink("..v0.test", folder.join("map/..data")).unwrap();
            symlink("..data/a.yaml", folder.join("map/a.yaml")).unwrap();
            symlink("..data/b.yml", folder.join("map/b.yml")).unwrap();
            command.args(["--policy", path]);
        });
        assert_reloads(&proxy, |host| {
            let old = proxy.path("map/..data").canonicalize().unwrap();
            write_revision(&proxy.path(&format!("map/..{host}")), host);
            swap_link(&proxy.path("map/..data"), &format!("..{host}"));
            fs::remove_dir_all(old).unwrap();
        });
    }
}

#[test]
fn a_git_sync_link_swap_is_reloaded_atomically() {
    let proxy = Proxy::custom(|command, folder| {
        write_revision(&folder.join("v0.test/policies"), "v0.test");
        symlink("v0.test", folder.join("current")).unwrap();
        command.args(["--policy", "current/policies"]);
    });
    assert_reloads(&proxy, |host| {
        write_revision(&proxy.path(host).join("policies"), host);
        swap_link(&proxy.path("current"), host);
    });
}

#[test]
fn files_are_added_and_removed_in_subfolders_and_hidden_files_are_ignored() {
    let proxy = Proxy::custom(|command, folder| {
        write_revision(&folder.join("rules"), "v0.test");
        fs::write(folder.join("rules/.draft.yaml"), "not: [a policy").unwrap();
        fs::write(folder.join("rules/README.md"), "not: [a policy").unwrap();
        symlink("nowhere", folder.join("rules/.#a.yaml")).unwrap();
        command.args(["--policy", "rules"]);
    });
    assert_reloads(&proxy, |host| write_revision(&proxy.path("rules/teams").join(host), host));
    proxy.policy_event_after(|| fs::remove_dir_all(proxy.path("rules/teams")).unwrap());
    assert!(!is_allowed(&proxy, "v1.test") && is_allowed(&proxy, "v0.test"));
}

#[test]
fn half_a_file_never_takes_effect_even_on_sighup() {
    let proxy = Proxy::start("allow: []");
    let line = proxy.policy_event_after(|| {
        let mut file = File::create(proxy.path("policy.yaml")).unwrap();
        file.write_all(b"allow: ['*.test']\n").unwrap();
        sleep(RELOAD_DELAY);
        proxy.signal(Signal::HUP);
        sleep(RELOAD_DELAY);
        assert!(!is_allowed(&proxy, "bad.test"));
        file.write_all(b"deny: [bad.test]\n").unwrap();
    });
    assert_eq!(line["result"], "applied");
    assert!(is_allowed(&proxy, "good.test") && !is_allowed(&proxy, "bad.test"));
    assert_contains(&proxy.stderr(), "waiting for policy.yaml to be closed");
}

#[test]
fn a_bad_policy_leaves_the_last_good_one_in_force() {
    let good = "allow: [good.test]";
    let proxy = Proxy::start(good);
    let revision = proxy.status()["revision"].clone();
    let cases = [
        (Some("allow:\n  - *.test"), "policy.yaml:2:5: YAML reads a leading `*`"),
        (Some(""), "the file is empty"),
        (None, "cannot read policy.yaml"),
        (Some("allow: []\ntests: [{allow: [good.test]}]"), "test failed"),
    ];
    for (policy, error) in cases {
        let line = proxy.policy_event_after(|| match policy {
            Some(text) => proxy.replace_policy(text),
            None => fs::remove_file(proxy.path("policy.yaml")).unwrap(),
        });
        assert_fields(&line, json!({"result": "rejected", "in_force": revision}));
        assert_contains(line["error"].as_str().unwrap(), error);
        assert_eq!(proxy.status()["last_reload"]["error"], line["error"]);
        assert_eq!(proxy.metric("sandgate_policy_last_reload_successful", &[]), 0.0);
        assert!(is_allowed(&proxy, "good.test") && proxy.admin_get("/readyz").status == 200);
    }
    assert_eq!(proxy.metric("sandgate_policy_reloads_total", &[("result", "rejected")]), 4.0);
    assert_eq!(proxy.metric("sandgate_selftest_passing", &[]), 1.0);
    proxy.apply(good);
    assert_eq!(proxy.metric("sandgate_policy_last_reload_successful", &[]), 1.0);
}

#[test]
fn a_reload_closes_only_the_connections_that_the_new_policy_denies() {
    let echo = Origin::echo();
    let endless = Origin::start(|mut client| {
        client.read_head();
        client.send("HTTP/1.1 200 OK\r\n\r\n");
        while client.0.get_mut().write_all(&[b'x'; 4096]).is_ok() {}
    });
    let kept = rule("kept.test", echo.port, "tcp");
    let cut = [rule("cut.test", echo.port, "tcp"), rule("cut.test", endless.port, "http")];
    let proxy = Proxy::start(&format!("allow: [{kept}, {}]", cut.join(", ")));
    let mut tunnels =
        ["kept", "cut"].map(|name| proxy.tunnel(&format!("{name}.test:{}", echo.port)));
    tunnels.iter_mut().for_each(Client::assert_echoes);
    // This client never reads its response, and must be disconnected all the same.
    let mut download = proxy.client();
    download.send(format!("GET http://cut.test:{}/ HTTP/1.1\r\n\r\n", endless.port)).read_head();

    proxy.apply(&format!("allow: [{kept}]"));
    for line in proxy.events("close", 2) {
        assert_fields(&line, json!({"host": "cut.test", "reason": "revoked"}));
    }
    endless.await_all_closed();
    assert_eq!(tunnels[1].read_rest(), b"");
    tunnels[0].assert_echoes();

    // A deny rule for the address closes a tunnel that was opened by name.
    proxy.apply(&format!("allow: [{kept}]\ndeny: [127.0.0.1]"));
    assert_eq!(tunnels[0].read_rest(), b"");
    proxy.events("deny", 0);
}

#[test]
fn a_rule_that_expires_ends_its_connections() {
    let origin = Origin::echo();
    let proxy = Proxy::start("allow: []");
    let expiry = SystemTime::now() + Duration::from_secs(4);
    let target = format!("127.0.0.1:{}", origin.port);
    proxy.apply(&format!(
        "allow: [{{host: '{target}', expires: {}}}]",
        humantime::format_rfc3339_nanos(expiry)
    ));
    let mut client = proxy.tunnel(&target);
    client.assert_echoes();
    assert_eq!(client.read_rest(), b"");
    assert!(SystemTime::now() >= expiry);
    assert_fields(&proxy.event("close"), json!({"reason": "revoked"}));
    proxy.connect(&target).assert_refused(403, "expired");
}

#[test]
fn no_request_fails_during_repeated_reloads() {
    let origin = Origin::mirror();
    let policy = policy_allowing(origin.port, "http");
    let proxy = Proxy::start(&policy);
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for round in (0..200).take_while(|_| !is_done.load(SeqCst)) {
                proxy.replace_policy(&format!("{policy}  - round-{round}.test\n"));
                sleep(Duration::from_millis(100));
            }
        });
        let request = format!("GET http://{}/ HTTP/1.1\r\n\r\n", origin.target());
        let mut kept = proxy.client();
        eventually("five reloads", || {
            for _ in 0..10 {
                assert_eq!(
                    (kept.send(&request).response().status, proxy.request(&request).status),
                    (200, 200)
                );
            }
            (proxy.metric("sandgate_policy_reloads_total", &[("result", "applied")]) >= 5.0)
                .then_some(())
        });
        is_done.store(true, SeqCst);
    });
}
