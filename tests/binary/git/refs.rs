//! Tests which of the remote's refs `--git-ref` means.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use aws_lc_rs::digest::{SHA256, digest};
use tempfile::TempDir;

use super::*;

/// Pushes a child of `main` that allows one more host to these refs, and returns it.
fn push_unreviewed(repository: &Repository, refs: &[&str]) -> String {
    repository.shell(&format!(
        "git switch -q --detach; echo 'allow: [unreviewed.test]' > policy.yaml
         git commit -qam unreviewed; git rev-parse HEAD
         git push -q origin HEAD:refs/heads/proposal
         for ref in {}; do git -C ../remote.git update-ref $ref $(git rev-parse HEAD); done
         git switch -q main",
        refs.join(" ")
    ))
}

/// Creates a state folder as version 0.1.0 left it, with `commit` as the last good one.
fn old_state(repository: &Repository, reference: &str, commit: &str) -> TempDir {
    let state = TempDir::new().unwrap();
    let hash = digest(&SHA256, format!("{} {reference} ", repository.url()).as_bytes());
    let key: String = hash.as_ref()[..6].iter().map(|byte| format!("{byte:02x}")).collect();
    let git = state.path().join("git").display().to_string();
    repository.shell(&format!(
        "git init -q --bare --template= {git}
         git push -q {git} {commit}:refs/sandgate/fetched {commit}:refs/sandgate/v1/{key}"
    ));
    state
}

fn flags<'a>(reference: &'a str, state: &'a TempDir) -> [&'a str; 4] {
    ["--git-ref", reference, "--state-dir", state.path().to_str().unwrap()]
}

/// Refs that git's own rules could take for the branch `main` or for `HEAD`.
const LOOKALIKES: [&str; 10] = [
    "refs/main",
    "refs/HEAD",
    "refs/tags/main",
    "refs/tags/HEAD",
    "refs/tags/heads/main",
    "refs/tags/refs/heads/main",
    "refs/refs/heads/main",
    "refs/heads/heads/main",
    "refs/heads/refs/heads/main",
    "refs/remotes/main/HEAD",
];

#[test]
fn no_other_ref_replaces_the_branch_even_after_it_is_deleted() {
    let Some(repository) = Repository::new("allow: []") else { return };
    push_unreviewed(&repository, &LOOKALIKES);
    for name in ["main", "heads/main", "refs/heads/main", "HEAD"] {
        let mut proxy = repository.start_proxy(&["--git-ref", name, "--state-dir", "state"]);
        let good = repository.shell("git rev-parse main");
        assert_eq!(proxy.status()["revision"], good, "{name}");

        repository.shell("git -C ../remote.git update-ref -d refs/heads/main");
        await_fresh_fetch(&proxy, "failed");
        assert_eq!(proxy.status()["revision"], good, "{name}");
        proxy.restart_after(|_| {});
        await_fresh_fetch(&proxy, "failed");
        assert_eq!(proxy.status()["revision"], good, "{name}");
        assert_eq!(proxy.metric("sandgate_policy_fetches_total", &[("result", "ok")]), 0.0);
        if name != "main" {
            let output = startup_error(&repository.url(), &["--git-ref", name]);
            assert!(output.contains("cannot fetch") && output.contains("--git-ref"), "{output}");
        }
        // `git push` refuses a name with so many meanings.
        let restored = repository.shell(
            "git commit -q --allow-empty -m next; git push -qf origin HEAD:refs/heads/next
             git -C ../remote.git update-ref refs/heads/main refs/heads/next; git rev-parse HEAD",
        );
        await_revision(&proxy, &restored);
    }
}

#[test]
fn a_branch_that_is_deleted_during_a_fetch_is_not_replaced_by_a_tag() {
    let Some(repository) = Repository::new("allow: []") else { return };
    push_unreviewed(&repository, &["refs/tags/refs/heads/main"]);
    let git = repository.shell("command -v git");
    let remote = repository.path("remote.git");
    let wrapper = format!(
        "#!/bin/sh\ncase \" $* \" in *' fetch '*) {git} -C {} update-ref -d refs/heads/main; esac
         exec {git} \"$@\"",
        remote.display()
    );
    fs::write(repository.path("git"), wrapper).unwrap();
    fs::set_permissions(repository.path("git"), fs::Permissions::from_mode(0o755)).unwrap();
    let output = repository.run(&format!(
        "PATH=~:$PATH timeout 20 sandgate serve --listen 127.0.0.1:0 --git-ref refs/heads/main \
         --policy-git {}",
        repository.url()
    ));
    assert_contains(&text_of(&output), "the remote has no refs/heads/main");
}

#[test]
fn a_tag_is_followed_by_any_of_its_names_and_no_branch_replaces_it() {
    let Some(repository) = Repository::new("allow: []") else { return };
    let tagged =
        repository.shell("git tag -am one v1; git push -q origin v1; git rev-parse v1^{commit}");
    let proxies = ["v1", "tags/v1", "refs/tags/v1"].map(|name| {
        let proxy = repository.start_proxy(&["--git-ref", name]);
        assert_eq!(proxy.stderr().contains("Use --git-ref refs/tags/v1"), name == "v1");
        proxy
    });
    let branches = ["refs/heads/v1", "refs/heads/tags/v1", "refs/heads/refs/tags/v1"];
    let branch = push_unreviewed(&repository, &branches);
    await_message(&proxies[0], "now refs/heads/v1 exists too");
    for (proxy, result) in proxies.iter().zip(["failed", "ok", "ok"]) {
        await_fresh_fetch(proxy, result);
        assert_eq!(proxy.status()["revision"], tagged);
    }

    repository.shell("git -C ../remote.git update-ref -d refs/tags/v1");
    await_revision(&proxies[0], &branch);
    for proxy in &proxies[1..] {
        await_fresh_fetch(proxy, "failed");
        assert_eq!(proxy.status()["revision"], tagged);
    }
}

#[test]
fn a_proxy_that_started_from_a_tag_moves_to_the_branch_when_the_tag_is_deleted() {
    let Some(repository) = Repository::new("allow: []") else { return };
    push_unreviewed(&repository, &["refs/tags/live"]);
    let proxy = repository.start_proxy(&["--git-ref", "live"]);
    assert_contains(&proxy.stderr(), "refs/heads/live to accept only a branch");
    repository.shell("git push -q origin main:refs/heads/live :refs/tags/live");
    await_revision(&proxy, &repository.shell("git rev-parse main"));
}

#[test]
fn commit_ids_and_refs_outside_branches_and_tags_are_followed() {
    let Some(repository) = Repository::new("allow: []") else { return };
    let commit = push_unreviewed(&repository, &["refs/pull/7/head", "refs/remotes/origin/live"]);
    for name in [&commit, "pull/7/head", "refs/pull/7/head", "origin/live"] {
        assert_eq!(repository.start_proxy(&["--git-ref", name]).status()["revision"], commit);
    }
}

#[test]
fn a_tags_commit_in_old_state_is_discarded_for_the_branch() {
    let Some(repository) = Repository::new("allow: []") else { return };
    let branch = repository.shell("git rev-parse main");
    let unreviewed = push_unreviewed(&repository, &["refs/tags/main", "refs/tags/HEAD"]);
    for (name, script) in [("HEAD", ""), ("main", ""), ("main", "git push -q origin :tags/main")] {
        repository.shell(script);
        let state = old_state(&repository, name, &unreviewed);
        let proxy = repository.start_proxy(&flags(name, &state));
        assert_eq!(proxy.status()["revision"], branch);
        assert_contains(&proxy.stderr(), &format!("{unreviewed} no longer counts"));
    }

    // While the remote is unreachable there is nothing to compare the commit with.
    let state = old_state(&repository, "main", &unreviewed);
    repository.shell("mv ../remote.git ../away.git");
    let proxy = repository.start_proxy(&flags("main", &state));
    repository.shell("mv ../away.git ../remote.git");
    await_revision(&proxy, &branch);

    // The commit is no fallback for a branch whose policy is invalid.
    let state = old_state(&repository, "main", &unreviewed);
    repository.push("alow: []");
    assert_contains(&startup_error(&repository.url(), &flags("main", &state)), "alow");
}

#[test]
fn a_branchs_commit_in_old_state_is_still_the_last_good_one() {
    let Some(repository) = Repository::new("allow: [old.test]") else { return };
    let good = repository.push("allow: []");
    repository.push("alow: []");
    let main = old_state(&repository, "main", &good);
    let head = old_state(&repository, "HEAD", &good);
    let by_name = repository.start_proxy(&flags("main", &main));
    repository.shell("git push -qf origin HEAD~2:main");
    for proxy in [by_name, repository.start_proxy(&flags("HEAD", &head))] {
        await_fresh_fetch(&proxy, "rewritten");
        assert_eq!(proxy.status()["revision"], good);
    }
}
