//! Tests `serve --policy-git` against real repositories. The helpers here serve the submodules too.

mod credentials;
mod partial;
mod refs;
mod remotes;
mod signatures;

use std::fs;

use serde_json::{Value, json};

use crate::support::repository::Repository;
use crate::support::*;

/// Waits until one more fetch has ended with this result.
fn await_fetch(proxy: &Proxy, result: &str) {
    let count = || proxy.metric("sandgate_policy_fetches_total", &[("result", result)]);
    let before = count();
    eventually(result, || (count() > before).then_some(()));
}

/// Waits until a fetch that began after this call has ended with this result.
fn await_fresh_fetch(proxy: &Proxy, result: &str) {
    await_fetch(proxy, result);
    await_fetch(proxy, result);
}

#[track_caller]
fn await_revision(proxy: &Proxy, commit: &str) {
    eventually(commit, || (proxy.status()["revision"] == commit).then_some(()));
}

#[track_caller]
fn await_message(proxy: &Proxy, part: &str) {
    eventually(part, || proxy.stderr().contains(part).then_some(()));
}

/// Waits until this is the last good commit in `state`, which is written after it is in force.
#[track_caller]
fn await_saved(proxy: &Proxy, repository: &Repository, commit: &str) {
    let state = proxy.path("state").display().to_string();
    let list =
        format!("for d in {state}/git*; do git --git-dir $d for-each-ref refs/sandgate/v1; done");
    eventually("the commit to be saved", || {
        let refs = repository.shell(&list);
        (refs.starts_with(commit) && refs.lines().count() == 1).then_some(())
    });
}

/// Runs a proxy that must fail to start, and returns its output.
#[track_caller]
fn startup_error(url: &str, flags: &[&str]) -> String {
    let mut serve = sandgate();
    // If the proxy does load a policy, the unwritable audit log stops it from running for ever.
    serve.args(["serve", "--listen", "127.0.0.1:0", "--audit-log", "/dev/null/missing"]);
    let output = serve.args(["--policy-git", url]).args(flags).output().unwrap();
    assert_eq!(output.status.code(), Some(2), "{}", text_of(&output));
    text_of(&output)
}

/// Commits and pushes what the script changes, and returns the proxy's next `policy` line.
fn push_and_await_reload(proxy: &Proxy, repository: &Repository, script: &str) -> Value {
    proxy.policy_event_after(|| drop(repository.push_after(script)))
}

#[test]
fn a_denial_is_learned_pushed_applied_and_reverted() {
    let Some(repository) = Repository::new("allow:\n  - good.test\n") else { return };
    let origin = Origin::echo();
    let proxy = repository.start_proxy(&[]);
    let target = format!("new.test:{}", origin.port);
    proxy.connect(&target).assert_refused(403, "not_listed");
    proxy.event("deny");

    let log = proxy.path("audit.log").display().to_string();
    let learned = repository.shell(&format!("sandgate learn {log} --policy ."));
    let rule = learned.lines().last().unwrap();
    assert!(
        rule.starts_with(&format!("  - \"{target}\"")) && rule.ends_with("# 1 attempt"),
        "{learned}"
    );
    // The origin is on loopback, so the reviewer adds its network, as for any internal host.
    let diff = repository.run(&format!(
        "sandgate learn {log} --policy . | sed -n 's/^  - \\(\".*\"\\).*/  - {{host: \\1, networks: 127.0.0.1}}/p' > ../new
         cat ../new >> policy.yaml && sandgate check --strict .
         sandgate diff <(git show HEAD:policy.yaml) policy.yaml --replay {log}"
    ));
    assert_eq!(diff.status.code(), Some(1));
    assert_contains(
        &text_of(&diff),
        &format!("Opens\n  default  {target}  new host, which may resolve to 127.0.0.1/32"),
    );
    assert_contains(&text_of(&diff), "1 would be let in and 0 cut off");

    let applied = push_and_await_reload(&proxy, &repository, "");
    let commit = repository.shell("git rev-parse HEAD");
    assert_fields(&applied, json!({"result": "applied", "revision": commit}));
    assert_fields(&proxy.events("selftest", 4)[2], json!({"result": "pass", "revision": commit}));
    assert_eq!(proxy.metric("sandgate_policy_info", &[("revision", &commit)]), 1.0);
    let mut tunnel = proxy.tunnel(&target);
    tunnel.assert_echoes();
    assert_eq!(proxy.event("allow")["revision"], commit);

    let reverted = push_and_await_reload(&proxy, &repository, "git revert --no-commit HEAD");
    assert_eq!(tunnel.read_rest(), b"");
    let broken = push_and_await_reload(
        &proxy,
        &repository,
        "cat ../new >> policy.yaml; echo 'denny: []' >> policy.yaml",
    );
    assert_fields(&broken, json!({"result": "rejected", "in_force": reverted["revision"]}));
    assert_contains(broken["error"].as_str().unwrap(), "policy.yaml:4:1");
    proxy.connect(&target).assert_refused(403, "not_listed");
    assert_eq!(proxy.metric("sandgate_policy_last_reload_successful", &[]), 0.0);
}

#[test]
fn a_force_push_changes_nothing_until_it_is_merged_or_allowed() {
    let Some(repository) = Repository::new("allow: [old.test]") else { return };
    let good = repository.push("allow: []");
    let strict = repository.start_proxy(&[]);
    let lenient = repository.start_proxy(&["--git-allow-rewrites"]);
    assert_eq!(
        push_and_await_reload(&lenient, &repository, "git reset -q --hard HEAD~")["result"],
        "applied"
    );
    await_fetch(&strict, "rewritten");
    assert_eq!(strict.status()["revision"], good);
    await_message(&strict, &format!("git merge -s ours {good}"));
    let merged = push_and_await_reload(
        &strict,
        &repository,
        &format!("git merge -q --no-commit -s ours {good} 2>&-"),
    );
    assert_eq!(merged["result"], "applied");
}

#[test]
fn the_last_good_commit_is_used_when_the_remote_is_invalid_or_unreachable() {
    let Some(repository) = Repository::new("allow: [good.test]") else { return };
    let mut proxy = repository.start_proxy(&["--state-dir", "state"]);
    let good = proxy.status()["revision"].clone();
    for bad in ["alow: []", "tests: [{allow: [good.test]}]"] {
        proxy.restart_after(|_| drop(repository.push(bad)));
        assert_fields(
            &proxy.events("policy", 2)[1],
            json!({"result": "rejected", "in_force": good}),
        );
    }

    repository.shell("mv ../remote.git ../away.git");
    await_fetch(&proxy, "failed");
    proxy.restart_after(|proxy| {
        fs::write(proxy.path("state/git/refs/sandgate/fetched.lock"), "").unwrap()
    });
    assert_eq!(proxy.status()["revision"], good);
    assert_eq!(proxy.metric("sandgate_policy_last_fetch_timestamp_seconds", &[]), 0.0);
    assert_eq!(proxy.api("POST", "/v1/reload", "").status, 422);

    repository.shell("git push -q ../away.git $(git commit-tree -m back -p HEAD HEAD~2^{tree}):main; mv ../away.git ../remote.git");
    eventually("the next commit", || (proxy.status()["revision"] != good).then_some(()));
    assert!(proxy.metric("sandgate_policy_last_fetch_timestamp_seconds", &[]) > 0.0);
}

#[test]
fn a_fetch_from_a_remote_that_hangs_times_out() {
    let Some(repository) = Repository::new("allow: []") else { return };
    let silent = Origin::start(|mut client| drop(client.read_rest()));
    let config = repository.path("config");
    let proxy = Proxy::custom(|command, _| {
        command.env("GIT_CONFIG_GLOBAL", &config).args(["--policy-git", &repository.url()]);
        command.args(["--git-interval", "100ms", "--git-timeout", "2s"]);
    });
    fs::write(&config, format!("[url \"http://127.0.0.1:{}/\"]\ninsteadOf = file://", silent.port))
        .unwrap();
    await_fetch(&proxy, "timeout");
    let last_check = || proxy.metric("sandgate_policy_last_check_timestamp_seconds", &[]);
    let stopped_at = last_check();
    await_fetch(&proxy, "timeout");
    assert!(stopped_at > 0.0 && last_check() == stopped_at);
    proxy.connect("bad.test:443").assert_refused(403, "not_listed");
    fs::remove_file(config).unwrap();
    assert_eq!(push_and_await_reload(&proxy, &repository, "")["result"], "applied");
    eventually("a later check", || (last_check() > stopped_at).then_some(()));
    silent.await_all_closed();
}

#[test]
fn git_ref_and_git_path_select_the_policy() {
    let Some(repository) = Repository::new("not a policy") else { return };
    repository.push_after(
        "git switch -qc live && mkdir -p egress/more egress/.hidden && echo 'allow: [a.test]' > egress/a.yaml
         echo 'deny: [a.test]' > egress/more/b.yml && echo junk | tee egress/.hidden/c.yaml > egress/README",
    );
    repository.shell("git tag -am first v1 && git push -q origin v1");
    let branch = repository.start_proxy(&["--git-ref", "live", "--git-path", "./egress/"]);
    let tag = repository.start_proxy(&["--git-ref", "v1", "--git-path", "egress/more/b.yml"]);
    assert_eq!(tag.status()["revision"], repository.shell("git rev-parse HEAD"));
    branch.connect("a.test:443").assert_refused(403, "deny_rule");
    push_and_await_reload(&branch, &repository, "echo 'allow: []' > egress/a.yaml");
    await_fetch(&tag, "ok");
    assert_ne!(tag.status()["revision"], branch.status()["revision"]);
}

#[test]
fn links_are_followed_only_inside_the_repository() {
    let Some(repository) = Repository::new("allow: []") else { return };
    fs::write(repository.path("outside.yaml"), "allow: [outside.test]").unwrap();
    let proxy = repository.start_proxy(&[]);
    let outside = repository.path("outside.yaml");
    let inside = push_and_await_reload(
        &proxy,
        &repository,
        "mkdir .lists; echo 'deny: [a.test]' > .lists/a.yaml; ln -s ./.lists/../.lists link",
    );
    assert_eq!(inside["result"], "applied");
    proxy.connect("a.test:443").assert_refused(403, "deny_rule");
    for (target, message) in [
        (outside.to_str().unwrap(), "leads out of the repository"),
        ("../outside.yaml", "leads out of the repository"),
        ("nowhere", "broken link"),
        (".", "loops"),
        ("link.yaml", "loops"),
    ] {
        let line =
            push_and_await_reload(&proxy, &repository, &format!("ln -sfn {target} link.yaml"));
        assert_contains(line["error"].as_str().unwrap(), message);
    }
}
