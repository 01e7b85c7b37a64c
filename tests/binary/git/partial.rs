//! Tests that only the policy's files are downloaded, and that no partial download is left.

use rustix::process::Signal;

use super::*;
use crate::support::origin::serve_http;
use crate::support::repository::Protocol;

const FLAGS: [&str; 4] = ["--state-dir", "state", "--git-path", "egress"];

/// Creates a remote that supports filters. Its policy is in `egress`, partly behind two links.
fn remote_with_other_files(format: &str) -> Option<Repository> {
    let repository = Repository::with_format("not a policy", format)?;
    repository.push_after(
        "git -C ../remote.git config uploadpack.allowFilter true
         mkdir egress lists; seq 20000 > large; seq 30000 > egress/notes.txt
         echo 'allow: []' > egress/a.yaml; echo 'deny: [a.test]' > lists/b.yaml
         ln -s lists alias; ln -s ../alias/b.yaml egress/b.yaml",
    );
    Some(repository)
}

/// Returns whether the proxy has stored this file of the latest commit.
fn has_file(proxy: &Proxy, repository: &Repository, file: &str) -> bool {
    let state = proxy.path("state").display().to_string();
    let script = format!(
        "id=$(git rev-parse HEAD:{file})
         for d in {state}/git*; do if git --git-dir $d cat-file -e $id; then echo yes; fi; done"
    );
    repository.shell(&script) == "yes"
}

#[test]
fn only_the_policys_files_are_kept_and_they_suffice_for_an_offline_start() {
    // A server of version 0 filters, but refuses to send a blob by its id.
    for (protocol, format) in
        [(Protocol::Version2, "sha1"), (Protocol::Version2, "sha256"), (Protocol::Version0, "sha1")]
    {
        let Some(repository) = remote_with_other_files(format) else { return };
        let respond = repository.http_handler(protocol);
        let sent = std::sync::Arc::new(parking_lot::Mutex::new(0));
        let counter = sent.clone();
        let server = Origin::start(move |client| {
            serve_http(client.0.into_inner(), |request| {
                let (status, body) = respond(request);
                let mut largest = counter.lock();
                *largest = body.len().max(*largest);
                (status, body)
            });
        });
        let url = format!("http://127.0.0.1:{}/remote.git", server.port);
        let mut proxy = Repository::start_proxy_for(&url, &FLAGS);
        proxy.connect("a.test:443").assert_refused(403, "deny_rule");
        let commit = repository.push_after("echo 'deny: [b.test]' > lists/b.yaml; seq 9 >> large");
        await_saved(&proxy, &repository, &commit);
        assert!(has_file(&proxy, &repository, "lists/b.yaml"));
        for file in ["large", "egress/notes.txt", "policy.yaml"] {
            assert!(!has_file(&proxy, &repository, file), "{file}");
        }
        assert_eq!(*sent.lock() < 10_000, protocol == Protocol::Version2);

        repository.shell("git push -qf origin HEAD~:main");
        await_fetch(&proxy, "rewritten");
        proxy.restart_after(|_| drop(repository.shell("git -C ../remote.git update-ref -d HEAD")));
        assert_eq!(proxy.status()["revision"], commit);
        proxy.connect("b.test:443").assert_refused(403, "deny_rule");
    }
}

#[test]
fn a_remote_may_start_and_stop_filtering_and_garbage_collection_loses_nothing() {
    let Some(repository) = remote_with_other_files("sha1") else { return };
    let allow_filter = |is_allowed| {
        repository
            .shell(&format!("git -C ../remote.git config uploadpack.allowFilter {is_allowed}"))
    };
    // The state starts as a complete clone, as version 0.1.0 made. git then repacks at each fetch,
    // and is told to prune at once.
    let config = "[gc]\nautoPackLimit = 1\npruneExpire = now";
    fs::write(repository.path("config"), config).unwrap();
    let mut proxy = Proxy::custom(|command, folder| {
        let state = folder.join("state/git").display().to_string();
        repository.shell(&format!(
            "git init -q --bare {state}
             git -C {state} -c fetch.unpackLimit=1 fetch -q {} main:refs/sandgate/fetched",
            repository.url()
        ));
        command.env("GIT_CONFIG_GLOBAL", repository.path("config"));
        command.args(["--policy-git", &repository.url(), "--git-interval", "100ms"]).args(FLAGS);
    });
    let mut commit = String::new();
    for is_filtering in [true, true, false, true] {
        allow_filter(is_filtering);
        commit = repository.push_after("seq 9 >> large; echo '# more' >> egress/a.yaml");
        await_saved(&proxy, &repository, &commit);
        assert_eq!(has_file(&proxy, &repository, "large"), !is_filtering);
    }
    proxy.restart_after(|_| drop(repository.shell("rm -r ../remote.git")));
    assert_eq!(proxy.status()["revision"], commit);
    proxy.connect("a.test:443").assert_refused(403, "deny_rule");
}

#[test]
fn no_partial_pack_is_left_after_a_timeout_a_shutdown_or_a_kill() {
    let Some(repository) = Repository::new("allow: []") else { return };
    // While the file `stall` exists, the remote stops in the middle of each pack.
    let stall = repository.path("stall");
    let hook = repository.path("hook");
    let script = format!(
        "#!/bin/sh\ntest -e {0} || exec \"$@\"\n\"$@\" | head -c 200000\n\
         for i in $(seq 200); do test -e {0} && sleep 0.1; done",
        stall.display()
    );
    fs::write(&hook, script).unwrap();
    let config = format!("[uploadpack]\npackObjectsHook = sh {}", hook.display());
    fs::write(repository.path("config"), config).unwrap();
    let mut proxy = Proxy::custom(|command, _| {
        command.env("GIT_CONFIG_GLOBAL", repository.path("config"));
        command.args(["--policy-git", &repository.url(), "--state-dir", "state"]);
        command.args(["--git-interval", "1h", "--git-timeout", "3s"]);
    });
    let packs = proxy.path("state/git/objects/pack");
    let has_partial_pack = || {
        let mut files = fs::read_dir(&packs).unwrap().flatten();
        files.any(|file| !file.file_name().to_string_lossy().starts_with("pack-"))
    };
    let start_stalled_fetch = |proxy: &Proxy| {
        fs::write(&stall, "").unwrap();
        repository.push_after("head -c 500000 /dev/urandom > large");
        proxy.signal(Signal::HUP);
        eventually("a partial pack", || has_partial_pack().then_some(()));
    };

    start_stalled_fetch(&proxy);
    assert_contains(proxy.events("policy", 2)[1]["error"].as_str().unwrap(), "did not finish");
    assert!(!has_partial_pack());

    start_stalled_fetch(&proxy);
    proxy.restart_after(|_| fs::remove_file(&stall).unwrap());
    assert!(!has_partial_pack());

    start_stalled_fetch(&proxy);
    proxy.signal(Signal::TERM);
    assert!(proxy.exit_status().success());
    assert!(!has_partial_pack());
}
