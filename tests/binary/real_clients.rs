//! Tests the real curl, git and pip as clients of `serve`, configured through `https_proxy`.

use std::process::{Command, Output};

use crate::support::package_server::PackageServer;
use crate::support::*;

#[test]
fn curl_git_and_pip_work_until_the_origin_is_removed_from_the_policy() {
    let programs =
        [&["curl", "--version"][..], &["git", "--version"], &["python3", "-m", "pip", "--version"]];
    if !programs.into_iter().all(requires_program) {
        return;
    }
    let package_server = PackageServer::start();
    package_server.add_repository();
    package_server.add_wheel();
    let proxy = Proxy::start(&policy_allowing(package_server.origin.port, "tls"));
    let fetch_all = |folder: &str| -> [Output; 3] {
        let pip = "python3 -m pip download --disable-pip-version-check --no-cache-dir --retries 0";
        std::fs::create_dir(proxy.path(folder)).unwrap();
        [
            format!("curl -fsSO {}", package_server.url("hello.txt")),
            format!("git clone {}", package_server.url("repo.git")),
            format!("{pip} -v --index-url {} demo", package_server.url("simple")),
        ]
        .map(|line| {
            let mut command = Command::new("sh");
            command.args(["-c", &line]).current_dir(proxy.path(folder)).env_clear();
            command.envs(std::env::vars().filter(|(name, _)| ["PATH", "HOME"].contains(&&**name)));
            command.envs(
                ["GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "PIP_CONFIG_FILE"]
                    .map(|name| (name, "/dev/null")),
            );
            command.envs(
                ["CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"]
                    .map(|name| (name, package_server.ca.file())),
            );
            command.env("https_proxy", format!("http://{}", proxy.address)).output().unwrap()
        })
    };

    for output in fetch_all("allowed") {
        assert!(output.status.success(), "{}", text_of(&output));
    }
    for file in ["hello.txt", "repo/hello.txt", "demo-1.0-py3-none-any.whl"] {
        assert!(proxy.path("allowed").join(file).exists(), "{file}");
    }
    let passed_selftests = || proxy.metric("sandgate_selftest_runs_total", &[("result", "pass")]);
    let passed_before = passed_selftests();
    let connections = package_server.origin.connections();

    proxy.apply("allow: []");
    assert_eq!(passed_selftests(), passed_before + 2.0);
    assert!(fetch_all("denied").iter().all(|output| !output.status.success()));
    assert!(proxy.events("deny", 3).iter().all(|line| line["host"] == "good.test"));
    assert_eq!(proxy.metric("sandgate_denied_total", &[("reason", "not_listed")]), 3.0);
    assert_eq!(package_server.origin.connections(), connections);
}
