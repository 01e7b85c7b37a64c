//! Real clients reach the allowed host and no other, without any proxy configuration of their own.

use std::os::fd::OwnedFd;
use std::process::Command;

use crate::support::package_server::PackageServer;
use crate::support::*;

/// Runs a script that fetches from `$HOST` over HTTPS, once for an allowed host and once for an
/// unlisted one. The exported variables only make the clients trust the test's CA.
fn assert_confined(user: &User, package_server: &PackageServer, via: &str, script: &str) {
    user.write("ca.pem", std::fs::read(package_server.ca.file()).unwrap());
    let trust = "export CURL_CA_BUNDLE=~/ca.pem GIT_SSL_CAINFO=~/ca.pem PIP_CERT=~/ca.pem \
                 NODE_EXTRA_CA_CERTS=~/ca.pem CARGO_HTTP_CAINFO=~/ca.pem";
    assert_reaches_only_allowed_host(
        user,
        rule("good.test", package_server.origin.port, "tls"),
        via,
        |host| format!("{trust}; HOST={host}:{}; {script}", package_server.origin.port),
    );
}

/// Asserts that the script reaches `good.test` by the route `via`, and is denied `bad.test`.
fn assert_reaches_only_allowed_host(
    user: &User,
    rule: String,
    via: &str,
    script: impl Fn(&str) -> String,
) {
    let flags = ["--allow", &rule];
    let in_fresh_folder = |host| format!("mkdir {host} && cd {host} && {{ {}; }}", script(host));
    user.stdout(&flags, &in_fresh_folder("good.test"));
    let allowed = user.logged("allow");
    assert!(!allowed.is_empty() && allowed.iter().all(|line| line["via"] == via), "{allowed:?}");
    assert_eq!(user.logged("deny"), [""; 0]);

    let output = user.run(&flags, &in_fresh_folder("bad.test"));
    assert!(!output.status.success(), "{}", text_of(&output));
    assert_contains(&text_of(&output), "to permit it: --allow bad.test");
    let denied = user.logged("deny");
    assert!(
        !denied.is_empty() && denied.iter().all(|line| line["host"] == "bad.test"),
        "{denied:?}"
    );
    assert!(user.dns.queries().iter().all(|name| name == "good.test"));
}

/// Returns `None`, which skips the test, if the user cannot run `required_command`.
fn set_up(required_command: &str) -> Option<(User, PackageServer)> {
    User::new().filter(|user| user.has(required_command)).map(|user| (user, PackageServer::start()))
}

#[test]
fn curl() {
    let Some((user, package_server)) = set_up("curl --version") else { return };
    assert_confined(
        &user,
        &package_server,
        "connect",
        "curl -fsS https://$HOST/hello.txt | grep hello",
    );
}

#[test]
fn git_over_https() {
    let Some((user, package_server)) = set_up("git --version") else { return };
    package_server.add_repository();
    assert_confined(
        &user,
        &package_server,
        "connect",
        "git clone https://$HOST/repo.git && cat repo/hello.txt",
    );
}

#[test]
fn git_over_ssh() {
    let Some((user, package_server)) = set_up("git --version && ssh -V && test -x /usr/sbin/sshd")
    else {
        return;
    };
    if !requires(
        "/run/sshd, for sshd as root",
        !user::is_root() || std::path::Path::new("/run/sshd").exists(),
    ) {
        return;
    }
    package_server.add_repository();
    package_server.shell(
        "ssh-keygen -qt ed25519 -N '' -f host_key && ssh-keygen -qt ed25519 -N '' -f user_key",
    );
    user.write("key", std::fs::read(package_server.path("user_key")).unwrap());
    let settings = format!(
        "HostKey {0}/host_key\nAuthorizedKeysFile {0}/user_key.pub\nStrictModes no\nForceCommand git upload-pack {0}/repo.git",
        package_server.path(".").display()
    );
    std::fs::write(package_server.path("sshd_config"), settings).unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let config = package_server.path("sshd_config");
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let socket = OwnedFd::from(listener.accept().unwrap().0);
        let mut sshd = Command::new("/usr/sbin/sshd");
        sshd.args(["-i", "-f"])
            .arg(config)
            .stdin(socket.try_clone().unwrap())
            .stdout(socket)
            .status()
    });
    let user_name = shell("id -un");
    let ssh =
        "ssh -F none -i $HOME/key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
    assert_reaches_only_allowed_host(
        &user,
        rule("good.test", port, "tcp"),
        "transparent",
        |host| {
            let url = format!("ssh://{}@{host}:{port}/repo.git", user_name.trim());
            format!(
                "chmod 600 ~/key; GIT_SSH_COMMAND='{ssh}' git clone {url} && cat repo/hello.txt"
            )
        },
    );
}

#[test]
fn pip() {
    let Some((user, package_server)) = set_up("python3 -m pip --version") else { return };
    package_server.add_wheel();
    let pip =
        "PIP_CONFIG_FILE=/dev/null python3 -m pip download --disable-pip-version-check --retries 0";
    assert_confined(
        &user,
        &package_server,
        "connect",
        &format!("{pip} -i https://$HOST/simple demo && ls demo-1.0*"),
    );
}

#[test]
fn npm() {
    let Some((user, package_server)) = set_up("npm --version") else { return };
    package_server.add_npm_package();
    let npm = "npm install --prefix . --cache cache --no-audit --no-fund --no-update-notifier";
    assert_confined(
        &user,
        &package_server,
        "connect",
        &format!("{npm} --registry https://$HOST demo && ls node_modules/demo"),
    );
}

#[test]
fn cargo() {
    let Some((user, package_server)) = set_up("cargo --version && rustc --version") else { return };
    package_server.add_crate();
    let script = "export CARGO_HOME=$PWD/home CARGO_NET_RETRY=0 CARGO_REGISTRIES_DEPOT_INDEX=sparse+https://$HOST/index/
                  cargo new -q --vcs none app && cd app && cargo add --registry depot demo && cargo fetch &&
                  ls ../home/registry/cache/*/demo-1.0.0.crate";
    assert_confined(&user, &package_server, "connect", script);
}

#[test]
fn node_fetch() {
    let Some((user, package_server)) = set_up("node -e 'fetch.name'") else { return };
    let fetch = "fetch('https://$HOST/hello.txt').then(reply => reply.text()).then(console.log)";
    assert_confined(
        &user,
        &package_server,
        "transparent",
        &format!("node -e \"{fetch}\" | grep hello"),
    );
}

#[test]
fn java() {
    let Some((user, package_server)) = set_up("javac -version && keytool -help") else { return };
    user.write(
        "Fetch.java",
        "class Fetch { public static void main(String[] url) throws Exception {
             java.net.URI.create(url[0]).toURL().openStream().transferTo(System.out); } }",
    );
    let script = "keytool -importcert -noprompt -file ~/ca.pem -keystore roots -storepass changeit &&
                  java -Djavax.net.ssl.trustStore=roots -Djavax.net.ssl.trustStorePassword=changeit \
                      ~/Fetch.java https://$HOST/hello.txt | grep hello";
    assert_confined(&user, &package_server, "transparent", script);
}
