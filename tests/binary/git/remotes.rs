//! Tests the kinds of remote: shallow mirrors, bundles, HTTP servers and both object formats.

use super::*;
use crate::support::origin::serve_http;
use crate::support::repository::Protocol;

/// Makes a mirror of the remote's last commit, and returns its URL.
fn shallow_mirror(repository: &Repository) -> String {
    repository.shell(&format!("git clone -q --mirror --depth 1 {} ../mirror", repository.url()));
    format!("file://{}", repository.path("mirror").display())
}

#[test]
fn a_shallow_mirror_is_followed_as_far_as_its_history_can_be_checked() {
    let Some(repository) = Repository::new("allow: [old.test]") else { return };
    repository.push_after("");
    let first = repository.push("allow: []");
    let url = shallow_mirror(&repository);
    let update = |flag| repository.shell(&format!("git -C ../mirror fetch -q {flag}"));
    let proxy = Repository::start_proxy_for(&url, &["--state-dir", "state"]);
    let lenient = Repository::start_proxy_for(&url, &["--git-allow-rewrites"]);
    assert_eq!(proxy.status()["revision"], first);

    for flag in ["", "--depth 1", "--depth 1"] {
        let commit = repository.push_after("");
        let line = proxy.policy_event_after(|| drop(update(flag)));
        assert_fields(&line, json!({"result": "applied", "revision": commit}));
    }

    // A rejected commit lies between the last good one and the next.
    let rejected = proxy.policy_event_after(|| {
        repository.push("alow: []");
        update("--depth 1");
    });
    assert_eq!(rejected["result"], "rejected");
    let good = repository.push("allow: []");
    update("--depth 1");
    await_saved(&proxy, &repository, &good);

    // The new reason is reported although fetching has been failing for another one.
    repository.shell("mv ../mirror ../away");
    await_message(&proxy, "cannot fetch");

    // The mirror never shows the commit that connects this one to the last good one.
    repository.push_after("");
    let latest = repository.push_after("");
    repository.shell("git -C ../away fetch -q --depth 1; mv ../away ../mirror");
    await_revision(&lenient, &latest);
    await_message(&proxy, "too shallow to show whether");
    await_fresh_fetch(&proxy, "failed");
    assert_eq!(proxy.status()["revision"], good);
    update("--deepen 1");
    await_saved(&proxy, &repository, &latest);

    repository.shell("git push -qf origin HEAD~:main");
    update("--depth 1");
    await_fresh_fetch(&proxy, "rewritten");
    assert_eq!(proxy.status()["revision"], latest);
}

#[test]
fn both_object_formats_are_followed_over_every_transport() {
    for format in ["sha1", "sha256"] {
        let Some(repository) = Repository::with_format("allow: []", format) else { return };
        let bundle = "git bundle create -q ../new HEAD main; mv ../new ../policy.bundle";
        repository.shell(bundle);
        let mut urls =
            vec![repository.url(), repository.path("policy.bundle").display().to_string()];
        for protocol in [Protocol::Dumb, Protocol::Version0, Protocol::Version2] {
            let respond = repository.http_handler(protocol);
            let server = Origin::start(move |client| serve_http(client.0.into_inner(), &respond));
            urls.push(format!("http://127.0.0.1:{}/remote.git", server.port));
        }
        for (url, name) in urls.iter().flat_map(|url| [(url, "HEAD"), (url, "main")]) {
            let proxy = Repository::start_proxy_for(url, &["--git-ref", name]);
            let commit = repository.push_after("");
            repository.shell(bundle);
            await_revision(&proxy, &commit);
        }
    }
}

#[test]
fn a_change_of_object_format_is_a_rewrite_and_keeps_the_last_good_commit() {
    for (old, new) in [("sha1", "sha256"), ("sha256", "sha1")] {
        let Some(repository) = Repository::with_format("allow: []", old) else { return };
        let good = repository.shell("git rev-parse HEAD");
        let mut proxy = repository.start_proxy(&["--state-dir", "state"]);
        let mut lenient = repository.start_proxy(&["--state-dir", "state", "--git-allow-rewrites"]);
        repository.recreate(new);
        let converted = repository.push("allow: []");
        await_saved(&lenient, &repository, &converted);
        proxy.restart_after(|_| {});
        await_fetch(&proxy, "rewritten");
        assert_contains(&proxy.stderr(), "has changed its object format");
        assert_eq!(proxy.status()["revision"], good);

        lenient.restart_after(|_| drop(repository.shell("rm -r ../remote.git")));
        assert_eq!(lenient.status()["revision"], converted);
    }
}

#[test]
fn a_detached_head_is_followed_and_an_unborn_one_is_explained() {
    let Some(repository) = Repository::new("allow: []") else { return };
    let first = repository.shell("git rev-parse HEAD");
    let second = repository.push_after("");
    repository.shell(&format!("git -C ../remote.git update-ref --no-deref HEAD {first}"));
    assert_eq!(repository.start_proxy(&[]).status()["revision"], first);

    repository.shell("git -C ../remote.git symbolic-ref HEAD refs/heads/unborn");
    assert_contains(&startup_error(&repository.url(), &[]), "a branch that does not exist");
    assert_eq!(repository.start_proxy(&["--git-ref", "main"]).status()["revision"], second);
}

#[test]
fn an_annotated_tag_is_followed_as_it_moves_and_only_to_a_commit() {
    let Some(repository) = Repository::new("allow: []") else { return };
    let tag = |object| {
        repository.shell(&format!("git tag -fam live live {object}; git push -qf origin live"))
    };
    tag("HEAD");
    let proxy = repository.start_proxy(&["--git-ref", "refs/tags/live"]);
    let commit = repository.push_after("");
    repository.shell("git tag -am inner inner");
    tag("inner");
    await_revision(&proxy, &commit);
    tag("HEAD^{tree}");
    await_fresh_fetch(&proxy, "failed");
    assert_eq!(proxy.status()["revision"], commit);
}

#[test]
fn a_fetch_that_succeeds_without_downloading_the_commit_is_a_failure() {
    let Some(repository) = Repository::new("allow: []") else { return };
    repository.shell(
        r#"printf '#!/bin/sh\ncase " $* " in *" fetch "*) test -e "$0.idle" && exit; esac
                   exec %s "$@"' "$(command -v git)" > ../git; chmod +x ../git"#,
    );
    let proxy = Proxy::custom(|command, _| {
        command.env("PATH", repository.shell("echo ~:$PATH"));
        command.args(["--policy-git", &repository.url(), "--git-interval", "100ms"]);
    });
    let commit = repository.push_after("touch ../git.idle");
    await_message(&proxy, "did not download the commit");
    await_fetch(&proxy, "failed");
    repository.shell("rm ../git.idle");
    await_revision(&proxy, &commit);
}
