//! Tests the certificate authority: one from `ca init`, and an operator's own.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::World;
use crate::support::*;

#[test]
fn a_new_ca_is_private_and_never_overwritten_and_its_leaves_pass_strict_validation() {
    if !requires_program(&["openssl", "version"]) {
        return;
    }
    let world = World::mirroring("methods: GET");
    let proxy = &world.proxy;
    let key = fs::read(proxy.path("ca/ca.key")).unwrap();
    assert_eq!(fs::metadata(proxy.path("ca/ca.key")).unwrap().mode() & 0o777, 0o600);
    assert_eq!(
        sandgate().args(["ca", "init"]).arg(proxy.path("ca")).output().unwrap().status.code(),
        Some(2)
    );
    assert_eq!(fs::read(proxy.path("ca/ca.key")).unwrap(), key);
    assert_strictly_valid(proxy, &world.origin.target(), "ca/ca.pem");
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
    let policy = allowing(origin.port, "tls").replace('}', ", methods: GET}");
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
