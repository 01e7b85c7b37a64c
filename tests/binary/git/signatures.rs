//! Tests `--git-verify` with SSH and OpenPGP signatures.

use std::fs::{self, File};
use std::process::Command;

use super::{await_fresh_fetch, await_revision, push_and_await_reload};
use crate::support::repository::Repository;
use crate::support::*;

#[test]
fn only_commits_signed_by_a_listed_ssh_key_are_applied() {
    let Some(repository) = Repository::new("allow: []") else { return };
    if !requires("ssh-keygen", repository.run("command -v ssh-keygen").status.success()) {
        return;
    }
    repository.push_after(
        "for key in listed other; do ssh-keygen -qt ed25519 -N '' -f ../$key; done
         git config gpg.format ssh; git config commit.gpgSign true; git config user.signingKey ../listed",
    );
    let proxy =
        repository.start_proxy(&["--git-verify", repository.path("listed.pub").to_str().unwrap()]);
    for (script, result) in [
        ("git config user.signingKey ../other", "rejected"),
        ("git config commit.gpgSign false", "rejected"),
        ("git config commit.gpgSign true; git config user.signingKey ../listed", "applied"),
    ] {
        assert_eq!(
            push_and_await_reload(&proxy, &repository, script)["result"],
            result,
            "{script}"
        );
    }

    // A commit that arrives while the keys are unreadable is rejected once, and applied later.
    let rejected = push_and_await_reload(&proxy, &repository, "mv ../listed.pub ../away.pub");
    assert_contains(rejected["error"].as_str().unwrap(), "cannot use");
    await_fresh_fetch(&proxy, "ok");
    proxy.events("policy", 5);
    repository.shell("mv ../away.pub ../listed.pub");
    await_revision(&proxy, rejected["revision"].as_str().unwrap());
}

#[test]
fn an_openpgp_key_in_the_machines_keyring_is_not_trusted_unless_it_is_listed() {
    let Some(repository) =
        Repository::new("allow: []").filter(|_| requires_program(&["gpg", "--version"]))
    else {
        return;
    };
    repository.push_after(
        "for key in listed other; do gpg -q --batch --passphrase '' --quick-generate-key $key@example.com ed25519; done
         gpg --armor --export listed@example.com > ../keys.asc
         git config commit.gpgSign true; git config user.signingKey listed@example.com",
    );
    let proxy = Proxy::custom(|command, _| {
        command.env("GNUPGHOME", repository.path(".gnupg")).args(["--git-interval", "100ms"]);
        command
            .args(["--policy-git", &repository.url(), "--git-verify"])
            .arg(repository.path("keys.asc"));
    });
    let line =
        push_and_await_reload(&proxy, &repository, "git config user.signingKey other@example.com");
    repository.shell("gpgconf --kill all");
    assert_contains(line["error"].as_str().unwrap(), "is not signed by a key in");
}

#[test]
fn signatures_are_verified_where_only_the_state_folder_is_writable() {
    let read_only = ["--ro-bind", "/", "/", "--dev", "/dev", "--unshare-pid", "--die-with-parent"];
    let Some(repository) = Repository::new("allow: []").filter(|repository| {
        requires_program(&["gpg", "--version"])
            && requires("ssh-keygen", repository.run("command -v ssh-keygen").status.success())
            && requires_program(&[&["bwrap"], &read_only[..], &["true"]].concat())
    }) else {
        return;
    };
    let ssh = "ssh-keygen -qt ed25519 -N '' -f ../key; cp ../key.pub ../keys
               git config gpg.format ssh; git config user.signingKey ../key";
    let openpgp = "gpg -q --batch --passphrase '' --quick-generate-key key@example.com ed25519
                   gpg --armor --export > ../keys
                   git config gpg.format openpgp; git config user.signingKey key@example.com";
    for setup in [ssh, openpgp] {
        let commit = repository.push_after(&format!("{setup}; git config commit.gpgSign true"));
        repository.shell("gpgconf --kill all; rm -rf ../state; mkdir ../state");
        let state = repository.path("state");
        let errors = repository.path("stderr");
        let mut serve = Command::new("bwrap");
        serve.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).current_dir(&state);
        serve.args(read_only).args(["--proc", "/proc", "--bind"]).args([&state, &state]);
        serve.args([env!("CARGO_BIN_EXE_sandgate"), "serve", "--policy-git", &repository.url()]);
        serve.args(["--git-verify", "../keys", "--state-dir", ".", "--audit-log", "audit.log"]);
        let dns = NameServer::start();
        serve.args(["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0", "--resolver"]);
        serve.arg(dns.address.to_string()).stderr(File::create(&errors).unwrap());
        let mut child = serve.spawn().unwrap();
        let applied = eventually("the first policy, or an exit", || {
            let log = fs::read_to_string(state.join("audit.log")).unwrap_or_default();
            let line = audit_lines_of(&log, "policy").pop();
            (line.is_some() || child.try_wait().unwrap().is_some()).then_some(line)
        });
        child.kill().unwrap();
        child.wait().unwrap();
        let applied = applied.unwrap_or_else(|| panic!("{}", fs::read_to_string(errors).unwrap()));
        assert_fields(&applied, serde_json::json!({"result": "applied", "revision": commit}));
    }
}
