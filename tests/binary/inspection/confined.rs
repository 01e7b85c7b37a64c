//! Inspection under `sandgate run`, with real clients that have no credentials and no proxy or CA
//! configuration of their own.

use std::fs;
use std::io::{BufReader, Write};
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::SECRET;
use crate::support::origin::serve_http;
use crate::support::package_server::PackageServer;
use crate::support::tls::TestCa;
use crate::support::*;

/// Writes one of the example policies to the user's home, with `host` replaced by the test origin.
fn install_example_policy(user: &User, example: &str, host: &str, origin: &Origin, ca: &TestCa) {
    let policy =
        fs::read_to_string(format!("{}/policies/{example}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let rules = policy.split("tests:").next().unwrap();
    let test_host = format!("{}\n    networks: 127.0.0.1\n    protocol: tls", origin.target());
    user.write("policy.yaml", rules.replace(&format!("{host}:443"), &test_host));
    user.write("origin.pem", fs::read(ca.file()).unwrap());
}

const FLAGS: [&str; 4] = ["--policy", "policy.yaml", "--upstream-ca", "origin.pem"];

/// Runs a script that must succeed, with the secret in `variable`. Asserts that neither the secret
/// nor a private key is visible in the sandbox or the audit log, and returns all that was searched.
fn run_with_secret(user: &User, variable: &str, script: &str) -> String {
    let search =
        "env; grep -rIa '' ~ /proc/*/environ /proc/*/cmdline --exclude-dir bin 2>/dev/null || true";
    let mut command = user.confined(&FLAGS, &format!("set -e; {script}; {search}"));
    let output = command.env(variable, SECRET).env("COPY", format!("x{SECRET}")).output().unwrap();
    let all = text_of(&output) + &user.read("audit.log");
    assert!(output.status.success(), "{all}");
    assert!(!all.contains("0123456789abcdef") && !all.contains("PRIVATE KEY"), "{all}");
    all
}

#[test]
fn git_clones_a_private_repository_and_cannot_push() {
    let Some(user) = User::new().filter(|user| user.has("git --version")) else { return };
    let package_server = PackageServer::start();
    package_server.add_repository();
    package_server.shell("mkdir example && mv repo.git example/private.git");
    let root = package_server.path("");
    let credentials = BASE64_STANDARD.encode(format!("x-access-token:{SECRET}"));
    let origin = package_server.ca.origin(&["good.test"], move |stream| {
        serve_http(stream, |request| {
            if !request.contains(&credentials) {
                return ("401 Unauthorized\r\nWWW-Authenticate: Basic".into(), Vec::new());
            }
            let request_line: Vec<_> = request.split(' ').collect();
            let (head, body) = request.split_once("\r\n\r\n").unwrap();
            let (path, query) = request_line[1].split_once('?').unwrap_or((request_line[1], ""));
            let mut backend = Command::new("git");
            backend
                .arg("http-backend")
                .env("GIT_PROJECT_ROOT", &root)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped());
            backend.envs([
                ("GIT_HTTP_EXPORT_ALL", "1"),
                ("REMOTE_USER", "owner"),
                ("REQUEST_METHOD", request_line[0]),
            ]);
            backend.envs([("PATH_INFO", path), ("QUERY_STRING", query)]);
            let mut backend = backend
                .env("CONTENT_TYPE", client::header(head, "content-type").unwrap_or(""))
                .spawn()
                .unwrap();
            backend.stdin.take().unwrap().write_all(body.as_bytes()).unwrap();
            let output = backend.wait_with_output().unwrap().stdout;
            let end = output.windows(4).position(|window| window == b"\r\n\r\n").unwrap();
            (
                format!("200 OK\r\n{}", String::from_utf8_lossy(&output[..end])),
                output[end + 4..].into(),
            )
        });
    });
    install_example_policy(
        &user,
        "private-clone.yaml",
        "git.example.com",
        &origin,
        &package_server.ca,
    );
    let script = format!(
        "git clone https://{}/example/private.git && cd private && grep hello hello.txt
         git -c user.name=a -c user.email=a@example.com commit --allow-empty -m mine
         if git push; then exit 1; fi",
        origin.target()
    );
    assert_contains(
        &run_with_secret(&user, "GIT_TOKEN", &script),
        "POST /example/private.git/git-receive-pack",
    );
    assert_eq!(user.logged("deny")[0]["reason"], "path_not_allowed");
    package_server.shell("test $(git -C example/private.git rev-list --all --count) = 1");
}

#[test]
fn curl_and_python_stream_from_a_model_api_by_every_route() {
    let Some(user) =
        User::new().filter(|user| user.has("curl --version && python3 -c 'import ssl'"))
    else {
        return;
    };
    let ca = TestCa::new();
    let seen = user.path("seen");
    let origin = ca.origin(&["good.test"], move |stream| {
        let mut client = Client(BufReader::new(stream));
        if !client.read_head().contains(&format!("Bearer {SECRET}\r\n")) {
            return drop(client.send("HTTP/1.0 401 Unauthorized\r\n\r\n").0.get_mut().flush());
        }
        client.read_exactly(2);
        client.send("HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: first\n\n");
        // The rest is sent only once the client has acted on the first event.
        eventually("the first event to arrive", || fs::remove_file(&seen).ok());
        client.send(format!("data: your key is {SECRET}\n\n"));
    });
    install_example_policy(&user, "model-key.yaml", "llm.example.com", &origin, &ca);
    let python = "import os, sys, urllib.request as u
key = {'Authorization': 'Bearer ' + os.environ['LLM_API_KEY']}
for line in u.urlopen(u.Request(sys.argv[1], b'{}', key)): print(line.decode(), end='', flush=True)";
    user.write("client.py", python);
    let script = format!(
        "url=https://{}/v1/messages
         consume() {{ read line; touch seen; grep 'key is [*]'; }}
         for route in --http1.1 --http2 \"-x socks5h://${{https_proxy#*//}}\" '--noproxy good.test'; do
             curl -fsSN -d {{}} $route $url | consume
         done
         python3 client.py $url | consume
         if curl -fs ${{url%messages}}files -d {{}}; then exit 1; fi",
        origin.target()
    );
    assert_contains(
        &run_with_secret(&user, "LLM_API_KEY", &script),
        "LLM_API_KEY=sandgate-placeholder",
    );
    assert_eq!(user.logged("allow").iter().filter(|line| line["via"] == "inspect").count(), 5);
}

#[test]
fn secret_files_are_hidden_and_stay_hidden_after_rotation_in_a_folder_of_their_own() {
    let Some(user) = User::new() else { return };
    user.write("beside-others", SECRET);
    user.write("keys/own", SECRET);
    user.write("policy.yaml", "secrets: {a: {file: beside-others}, b: {file: keys/own}}");
    user.write("origin.pem", fs::read(TestCa::new().file()).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually("the command to start", || user.path("started").exists().then_some(()));
            user.write("keys/next", SECRET);
            fs::rename(user.path("keys/next"), user.path("keys/own")).unwrap();
            user.write("rotated", "");
        });
        let script = "touch started; for _ in {1..2000}; do [ -e rotated ] || sleep 0.01; done; cat beside-others keys/own";
        assert_contains(
            &run_with_secret(&user, "UNUSED", script),
            "sandgate-placeholdersandgate-placeholder",
        );
    });
}

#[test]
fn common_clients_trust_the_generated_ca() {
    let programs = "wget --version && npm --version && cargo --version && javac -version && python3 -m pip --version";
    let Some(user) = User::new().filter(|user| user.has(programs)) else { return };
    let package_server = PackageServer::start();
    package_server.add_wheel();
    package_server.add_npm_package();
    package_server.add_crate();
    user.write(
        "policy.yaml",
        policy_allowing(package_server.origin.port, "tls").replace('}', ", methods: GET}"),
    );
    user.write("origin.pem", fs::read(package_server.ca.file()).unwrap());
    user.write(
        "Fetch.java",
        "class Fetch { public static void main(String[] url) throws Exception {
             java.net.URI.create(url[0]).toURL().openStream().transferTo(System.out); } }",
    );
    let script = format!(
        "set -e; url={}
         wget -qO- ${{url}}hello.txt
         node -e \"fetch('${{url}}hello.txt')\"
         java Fetch.java ${{url}}hello.txt
         PIP_CONFIG_FILE=/dev/null python3 -m pip download --disable-pip-version-check --retries 0 -i ${{url}}simple demo
         npm view --no-update-notifier --fetch-retries 0 --registry $url demo
         CARGO_NET_RETRY=0 cargo info --index sparse+${{url}}index/ demo
         grep -c BEGIN $SSL_CERT_FILE | grep -vx 1",
        package_server.url("")
    );
    user.stdout(&FLAGS, &script);
    assert!(user.logged("allow").iter().all(|line| line["via"] == "inspect"));
}
