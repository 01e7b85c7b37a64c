//! Checks that the files which release `f9ef908` stored still open, and still mean the same.
//!
//! `tests/fixtures/README.md` says how the release's binary made them.

use std::collections::BTreeSet;
use std::fs;
use std::io::BufReader;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::time::{Duration, SystemTime};

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyPair, KeyUsagePurpose,
    PKCS_ECDSA_P384_SHA384, SerialNumber,
};
use serde_json::{Value, json};

use crate::support::netns::{Netns, isolate_for_namespaces};
use crate::support::tls::{self, TestCa};
use crate::support::*;

/// The remote that the release followed. It existed only while the fixtures were recorded.
const GIT_REMOTE: &str = "file:///srv/sandgate-fixture";
const FAR_FUTURE: &str = "2999-01-01T00:00:00.113Z";
const DAY: Duration = Duration::from_secs(24 * 3600);

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/f9ef908").join(name)
}

fn read_fixture(name: &str) -> String {
    fs::read_to_string(fixture(name)).unwrap()
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error} in: {text}"))
}

/// Runs a command in the folder of the fixtures. The words of `line` come before `paths`.
fn run(line: &str, paths: &[&Path]) -> Output {
    sandgate().args(line.split(' ')).args(paths).current_dir(fixture("")).output().unwrap()
}

fn run_json(line: &str, paths: &[&Path]) -> Value {
    let output = run(line, paths);
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", text_of(&output)))
}

fn temporary_file(contents: impl AsRef<[u8]>) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    file
}

/// Returns the named fields of each object in a list, so that later releases may add others.
fn select(list: &Value, fields: &[&str]) -> BTreeSet<String> {
    let row = |item: &Value| fields.iter().map(|&name| item[name].clone()).collect::<Value>();
    list.as_array().unwrap().iter().map(|item| row(item).to_string()).collect()
}

#[test]
fn a_policy_file_and_a_policy_folder_keep_their_revisions_and_verdicts() {
    for (policy, revision) in [("policy.yaml", "b7f7a3735a0b"), ("policy-folder", "a7d155162ea1")] {
        let checked = run(&format!("check {policy}"), &[]);
        assert!(checked.status.success(), "{}", text_of(&checked));
        assert_contains(&text_of(&checked), &format!("{revision}, 5 profiles, 21 rules, 11 tests"));

        for recorded in read_fixture("verdicts.jsonl").lines().map(parse) {
            let arguments = recorded["arguments"].as_str().unwrap();
            let found =
                run_json(&format!("explain --format json --policy {policy} {arguments}"), &[]);
            for field in
                ["decision", "reason", "rule", "protocol", "expires", "inspected", "injects"]
            {
                assert_eq!(found[field], recorded["verdict"][field], "{field} of {arguments}");
            }
        }
    }
}

#[test]
fn a_policy_keeps_its_hosts_clients_secrets_and_limits() {
    let recorded = parse(&read_fixture("access.json"));
    let empty = temporary_file("allow: []");
    let limits = "limits: {connections: 256, rate: 100/s, upload: 1GiB/h}";
    let unlimited = temporary_file(read_fixture("policy.yaml").replace(limits, ""));
    for policy in ["policy.yaml", "policy-folder"].map(Path::new) {
        let found = run_json("diff --format json", &[empty.path(), policy]);
        let fields = ["kind", "profile", "subject", "through"];
        assert_eq!(select(&found["opens"], &fields), select(&recorded["opens"], &fields));

        let removed_limits = text_of(&run("diff", &[policy, unlimited.path()]));
        for limit in ["256", "100/s", "1GiB/h"] {
            assert_contains(&removed_limits, limit);
        }
    }
}

#[test]
fn an_audit_log_is_learned_from_and_replayed_with_the_same_results() {
    let log = read_fixture("audit.log");
    for event in
        ["allow", "observe", "deny", "error", "close", "policy", "selftest", "sandbox", "dropped"]
    {
        assert!(!audit_lines_of(&log, event).is_empty(), "the fixture has no `{event}` line");
    }

    let learned = run("learn audit.log", &[]);
    assert!(learned.status.success(), "{}", text_of(&learned));
    let learned = temporary_file(learned.stdout);
    let difference = run_json("diff --format json learned.yaml", &[learned.path()]);
    assert_fields(&difference, json!({"opens": [], "closes": []}));

    let recorded = &parse(&read_fixture("replay.json"))["replay"];
    let line = "diff --format json --replay audit.log logged-policy.yaml learned.yaml";
    let found = &run_json(line, &[])["replay"];
    assert_fields(found, json!({"attempts": recorded["attempts"], "skipped_lines": 0}));
    for list in ["cut_off", "let_in"] {
        let fields = ["profile", "destination", "attempts", "sandboxes"];
        assert_eq!(select(&found[list], &fields), select(&recorded[list], &fields));
    }
}

/// Copies the state folder into `folder`, with the empty folders that Git did not keep.
fn copy_state(folder: &Path) {
    for entry in walkdir::WalkDir::new(fixture("state")) {
        let entry = entry.unwrap();
        let copy = folder.join(entry.path().strip_prefix(fixture("")).unwrap());
        if entry.file_type().is_dir() {
            fs::create_dir(copy).unwrap();
        } else {
            fs::write(copy, fs::read(entry.path()).unwrap()).unwrap();
        }
    }
    for empty in ["objects/info", "objects/pack", "refs/heads", "refs/tags"] {
        fs::create_dir_all(folder.join("state/git").join(empty)).unwrap();
    }
}

/// Returns `sandboxes.json` as if the release had written it during this boot. The namespace's
/// record gets `cookie`, or is left out if there is none.
fn sandboxes_from_this_boot(cookie: Option<u64>) -> Value {
    let mut saved = parse(&read_fixture("state/sandboxes.json"));
    saved["boot"] = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim().into();
    let records = saved["sandboxes"].as_array_mut().unwrap();
    records.retain(|record| cookie.is_some() || record.get("netns").is_none());
    for record in records {
        if let Some(expires) = record.get_mut("expires") {
            *expires = FAR_FUTURE.into();
        }
        if let Some(recorded) = record.get_mut("cookie") {
            *recorded = cookie.into();
        }
    }
    saved
}

fn start_with_sandboxes(saved: &Value) -> Proxy {
    Proxy::custom(|command, folder| {
        copy_state(folder);
        fs::write(folder.join("state/sandboxes.json"), format!("{saved:#}")).unwrap();
        command.args(["--state-dir", "state", "--policy"]).arg(fixture("logged-policy.yaml"));
    })
}

#[test]
fn registered_addresses_are_restored_with_their_profiles_and_expiry() {
    let mut proxy = start_with_sandboxes(&sandboxes_from_this_boot(None));
    let expected = json!([
        {"id": "by-address", "profile": "trial", "client": "127.0.0.2"},
        {"id": "by-ipv6", "profile": "build", "client": "2001:db8::5"},
        {"id": "with-ttl", "profile": "build", "client": "127.0.0.3", "expires": FAR_FUTURE},
    ]);
    let fields = ["id", "profile", "client", "expires"];
    assert_eq!(select(&proxy.sandboxes().into(), &fields), select(&expected, &fields));
    proxy.client_from("127.0.0.3").connect("unlisted.test:443").assert_refused(403, "not_listed");
    assert_fields(&proxy.event("deny"), json!({"sandbox": "with-ttl", "profile": "build"}));

    // The old records must also survive once today's binary has saved a change on top of them.
    assert_eq!(proxy.api("DELETE", "/v1/sandboxes/by-ipv6", "").status, 204);
    proxy.restart_after(|_| {});
    let remaining = json!([expected[0], expected[2]]);
    assert_eq!(select(&proxy.sandboxes().into(), &fields), select(&remaining, &fields));
}

#[test]
fn a_registered_namespace_is_attached_again() {
    if !requires_program(&["python3", "--version"]) || !isolate_for_namespaces() {
        return;
    }
    let netns = Netns::add("job");
    let cookie = netns.stdout(&format!(
        "python3 -c 'import socket, sys
cookie = socket.socket().getsockopt(socket.SOL_SOCKET, {}, 8)
print(int.from_bytes(cookie, sys.byteorder))'",
        libc::SO_NETNS_COOKIE
    ));
    let saved = sandboxes_from_this_boot(Some(cookie.trim().parse().unwrap()));
    let proxy = start_with_sandboxes(&saved);
    eventually("the namespace to be attached", || {
        let sandbox = proxy.api("GET", "/v1/sandboxes/in-netns", "").json();
        (sandbox["state"] == "active").then_some(())
    });
    netns.client().connect("unlisted.test:443").assert_refused(403, "not_listed");
    assert_fields(&proxy.event("deny"), json!({"sandbox": "in-netns", "profile": "build"}));
}

#[test]
fn the_last_good_commit_is_served_while_the_remote_is_unreachable() {
    if !requires_program(&["git", "--version"]) {
        return;
    }
    let proxy = Proxy::custom(|command, folder| {
        copy_state(folder);
        fs::remove_file(folder.join("state/sandboxes.json")).unwrap();
        command.args(["--state-dir", "state", "--policy-git", GIT_REMOTE]);
    });
    let last_change = audit_lines_of(&read_fixture("audit.log"), "policy").pop().unwrap();
    assert_eq!(proxy.status()["revision"], last_change["in_force"]);
    proxy.connect("blocked.test:443").assert_refused(403, "deny_rule");
}

/// Makes a token as the release's `sandgate token` did.
fn release_token(key: &str, sandbox: &str, profile: &str) -> String {
    let expires = (SystemTime::UNIX_EPOCH.elapsed().unwrap() + DAY).as_secs();
    let header = r#"{"typ":"JWT","alg":"HS256"}"#;
    let claims =
        format!(r#"{{"aud":"sandgate","exp":{expires},"profile":"{profile}","sub":"{sandbox}"}}"#);
    let signed = [header, &claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".");
    let key = hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes());
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&key, signed.as_bytes())))
}

#[test]
fn a_token_still_names_its_sandbox_and_profile() {
    // The release used the key file's text without its final newline, and did not decode the hex.
    let key = format!("{:032x}{:032x}", fastrand::u128(..), fastrand::u128(..));
    let origin = Origin::echo();
    let proxy = Proxy::custom(|command, folder| {
        let rule = rule("good.test", origin.port, "tcp");
        let policy = format!("profiles: {{build: {{allow: [{rule}]}}}}");
        fs::write(folder.join("policy.yaml"), policy).unwrap();
        fs::write(folder.join("token.key"), format!("{key}\n")).unwrap();
        command.args(["--policy", "policy.yaml", "--token-key-file", "token.key"]);
    });
    let password = release_token(&key, "job-7", "build");
    let credentials = BASE64_STANDARD.encode(format!("any:{password}"));
    let mut client = proxy.client();
    client.send(format!(
        "CONNECT {} HTTP/1.1\r\nProxy-Authorization: Basic {credentials}\r\n\r\n",
        origin.target()
    ));
    assert_contains(&client.read_head(), "HTTP/1.1 200 ");
    client.assert_echoes();
    assert_fields(&proxy.event("allow"), json!({"sandbox": "job-7", "profile": "build"}));
}

/// Writes a CA folder as the release's `sandgate ca init` did.
fn write_release_ca(folder: &Path) {
    let now = SystemTime::now();
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, "sandgate inspection 0123abcd");
    params.serial_number = Some(SerialNumber::from_slice(&[0x40; 16]));
    params.not_before = (now - DAY).into();
    params.not_after = (now + DAY * 3650).into();
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let key = KeyPair::generate_for(&PKCS_ECDSA_P384_SHA384).unwrap();

    fs::create_dir(folder).unwrap();
    fs::write(folder.join("ca.pem"), params.self_signed(&key).unwrap().pem()).unwrap();
    fs::write(folder.join("ca.key"), key.serialize_pem()).unwrap();
    fs::set_permissions(folder.join("ca.key"), fs::Permissions::from_mode(0o600)).unwrap();
}

#[test]
fn a_ca_folder_still_signs_for_clients_that_trust_it() {
    let origin_ca = TestCa::new();
    let origin = origin_ca.origin(&["good.test"], |stream| origin::mirror(stream));
    let proxy = Proxy::custom(|command, folder| {
        write_release_ca(&folder.join("ca"));
        let policy = policy_allowing(origin.port, "tls, methods: GET");
        fs::write(folder.join("policy.yaml"), policy).unwrap();
        command.args(["--policy", "policy.yaml", "--ca-dir", "ca", "--upstream-ca"]);
        command.arg(origin_ca.file());
    });
    let stream = tls::client(&proxy.path("ca/ca.pem"), proxy.tunnel(&origin.target()), "good.test");
    let request = format!("GET / HTTP/1.1\r\nHost: {}\r\n\r\n", origin.target());
    assert_eq!(Client(BufReader::new(stream)).send(request).response().status, 200);
}
