//! Tests the certificate authority: one from `ca init`, and an operator's own.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;

use super::{Fixture, request};
use crate::support::*;

#[test]
fn a_new_ca_is_private_and_never_overwritten_and_its_leaves_pass_strict_validation() {
    if !requires_program(&["openssl", "version"]) {
        return;
    }
    let fixture = Fixture::mirroring("methods: GET");
    let proxy = &fixture.proxy;
    let key = fs::read(proxy.path("ca/ca.key")).unwrap();
    assert_eq!(fs::metadata(proxy.path("ca/ca.key")).unwrap().mode() & 0o777, 0o600);
    assert_eq!(
        sandgate().args(["ca", "init"]).arg(proxy.path("ca")).output().unwrap().status.code(),
        Some(2)
    );
    assert_eq!(fs::read(proxy.path("ca/ca.key")).unwrap(), key);
    assert_strictly_valid(proxy, &fixture.origin.target(), "ca/ca.pem");
}

/// Checks with OpenSSL's strictest settings that the proxy's certificate chains to `root`.
fn assert_strictly_valid(proxy: &Proxy, target: &str, root: &str) {
    shell(&format!(
        "openssl s_client -proxy {} -connect {target} -servername good.test -CAfile {} \
            -x509_strict -purpose sslserver -verify_hostname good.test -verify_return_error < /dev/null",
        proxy.address,
        proxy.path(root).display(),
    ));
}

#[test]
fn an_operators_own_ca_is_used_or_refused_with_the_reason() {
    if !requires_program(&["openssl", "version"]) {
        return;
    }
    let origin = Origin::echo();
    let create_ca = |name: &str, extra_flags: &str| {
        format!(
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /O=Example/CN={name} -keyout {name}.key -out {name}.pem -addext keyUsage=keyCertSign {extra_flags};"
        )
    };
    let policy = policy_allowing(origin.port, "tls").replace('}', ", methods: GET}");
    let proxy = Proxy::custom(|command, folder| {
        fs::write(folder.join("policy.yaml"), policy).unwrap();
        shell(&format!(
            "cd {}; {} {}",
            folder.display(),
            create_ca("root", ""),
            create_ca("ca", "-CA root.pem -CAkey root.key")
        ));
        command.args(["--policy", "policy.yaml", "--ca-dir", "."]);
    });
    assert_strictly_valid(&proxy, &origin.target(), "root.pem");

    for (break_ca, reason) in [
        ("chmod 644 ca.key", "chmod 600"),
        ("cp ../root.key ca.key", "does not belong to the key"),
        ("echo junk > ca.key", "ca.key cannot be read"),
        ("rm ca.pem", "sandgate ca init"),
        (
            "openssl req -new -key ca.key -subj /CN=leaf | openssl x509 -req -key ca.key -out ca.pem",
            "not allowed to sign",
        ),
        ("openssl x509 -in ../ca.pem -key ca.key -days -1 -out ca.pem", "has expired"),
    ] {
        shell(&format!(
            "cd {}; rm -rf bad; mkdir bad; cp -p ca.* bad; cd bad; {break_ca}",
            proxy.path("").display()
        ));
        let output =
            sandgate().args(["serve", "--ca-dir"]).arg(proxy.path("bad")).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{break_ca}");
        assert_contains(&text_of(&output), reason);
    }
}

#[test]
fn sighup_loads_a_replaced_ca_and_keeps_the_old_one_if_the_new_is_broken() {
    if !requires_program(&["openssl", "version"]) {
        return;
    }
    let fixture = Fixture::mirroring("methods: GET");
    let proxy = &fixture.proxy;
    let days_left = || {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        ((proxy.metric("sandgate_ca_expiry_timestamp_seconds", &[]) - now) / 86400.0).round()
    };
    let reload_after = |script: &str, message: &str| {
        shell(&format!("cd {}; {script}", proxy.path("").display()));
        proxy.signal(Signal::HUP);
        eventually(message, || proxy.stderr().contains(message).then_some(()));
    };
    assert_eq!(days_left(), 3650.0);
    let mut open = fixture.client();
    assert_eq!(open.send(request("GET /", "")).response().status, 200);

    reload_after(
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=new -days 5 -keyout ca/ca.key -out new.pem -addext keyUsage=keyCertSign",
        "does not belong to the key",
    );
    assert_eq!(fixture.request("GET /", "").status, 200);
    assert_eq!(days_left(), 3650.0);

    // The client trusts only the new CA, and the host's certificate from the old one was cached.
    reload_after("mv new.pem ca/ca.pem", "loaded the new CA");
    assert_eq!(fixture.request("GET /", "").status, 200);
    assert_eq!(days_left(), 5.0);
    assert_eq!(open.send(request("GET /", "")).response().status, 200);
    assert_eq!(proxy.api("POST", "/v1/reload", "").status, 200, "the self-test uses the new CA");
}
