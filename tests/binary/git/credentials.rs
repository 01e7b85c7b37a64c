//! Tests that credentials in the URL of `--policy-git` reach the remote and nothing else.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parking_lot::Mutex;

use super::{push_and_await_reload, startup_error};
use crate::support::client::header;
use crate::support::origin::serve_http;
use crate::support::repository::{Protocol, Repository};
use crate::support::*;

fn basic_auth(login: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(login))
}

fn unauthorized() -> (String, Vec<u8>) {
    ("401 Unauthorized\r\nWWW-Authenticate: Basic realm=\"git\"".into(), Vec::new())
}

/// Returns the arguments of every process that has this home folder.
fn arguments_of_processes(home: &Path) -> Vec<String> {
    let marker = format!("HOME={}\0", home.display());
    let processes = fs::read_dir("/proc").unwrap().flatten().filter_map(|process| {
        let read = |name| fs::read(process.path().join(name)).ok();
        String::from_utf8_lossy(&read("environ")?).contains(&marker).then_some(())?;
        Some(String::from_utf8_lossy(&read("cmdline")?).replace('\0', " "))
    });
    processes.collect()
}

/// Starts a proxy whose user has a credential helper that stores every password that works.
fn start_with_credential_store(repository: &Repository, url: &str) -> Proxy {
    Proxy::custom(|command, _| {
        command.env("GIT_CONFIG_COUNT", "1").env("GIT_CONFIG_KEY_0", "credential.helper");
        command.env("GIT_CONFIG_VALUE_0", "store");
        command.env("HOME", repository.path("")).env("SANDGATE_POLICY_GIT", url);
        command.args(["--git-interval", "100ms"]);
    })
}

#[test]
fn credentials_authenticate_without_being_in_any_arguments_or_stored() {
    for (login, query, expected, protocol) in [
        ("bot:hunter2@", "", "bot:hunter2", Protocol::Version2),
        ("bot:hunter2@", "", "bot:hunter2", Protocol::Version0),
        ("bot:hunter2@", "", "bot:hunter2", Protocol::Dumb),
        (
            "b%40t:hunter2%2F%3A%25s%20%22%27$(x)%5Cn%C3%A9@",
            "",
            "b@t:hunter2/:%s \"'$(x)\\n\u{e9}",
            Protocol::Version2,
        ),
        ("hunter2@", "", "hunter2:", Protocol::Version2),
        (":hunter2@", "", ":hunter2", Protocol::Version2),
        ("", "?token=hunter2", "", Protocol::Version2),
        ("", "?token=hunter2", "", Protocol::Dumb),
        ("bot:hunter2@", "?token=hunter2", "bot:hunter2", Protocol::Version2),
    ] {
        let Some(repository) = Repository::new("allow: []") else { return };
        repository.shell("git config --global credential.helper store");
        let respond = repository.http_handler(protocol);
        let home = repository.path("");
        let arguments = Arc::new(Mutex::new(Vec::new()));
        let seen = arguments.clone();
        let server = Origin::start(move |client| {
            serve_http(client.0.into_inner(), |request| {
                // git and its helpers are waiting for this response, so they are all running.
                seen.lock().extend(arguments_of_processes(&home));
                let has_login = header(request, "authorization") == Some(&basic_auth(expected));
                if (expected.is_empty() || has_login) && request.contains(query) {
                    respond(&request.replacen(query, "", 1))
                } else {
                    unauthorized()
                }
            });
        });
        let url = format!("http://{login}127.0.0.1:{}/remote.git{query}", server.port);
        let proxy = start_with_credential_store(&repository, &url);
        assert_eq!(push_and_await_reload(&proxy, &repository, "")["result"], "applied", "{url}");

        let arguments = arguments.lock().join("\n");
        assert_contains(&arguments, "git-remote-http");
        assert!(!arguments.contains("hunter2"), "{url}:\n{arguments}");
        assert!(!arguments.contains(&BASE64_STANDARD.encode(expected)) || expected.is_empty());
        assert!(!repository.path(".git-credentials").exists(), "{url}");
    }
}

#[test]
fn a_user_name_alone_gets_its_password_from_the_users_helper() {
    let Some(repository) = Repository::new("allow: []") else { return };
    let respond = repository.http_handler(Protocol::Version2);
    let server = Origin::start(move |client| {
        serve_http(client.0.into_inner(), |request| match header(request, "authorization") {
            Some(login) if login == basic_auth("bot:hunter2") => respond(request),
            _ => unauthorized(),
        });
    });
    let host = format!("127.0.0.1:{}", server.port);
    let stored = format!("http://other:wrong@{host}\nhttp://bot:hunter2@{host}\n");
    fs::write(repository.path(".git-credentials"), stored).unwrap();
    let proxy = start_with_credential_store(&repository, &format!("http://bot@{host}/remote.git"));
    assert_eq!(proxy.status()["revision"], repository.shell("git rev-parse HEAD"));
}

#[test]
fn credentials_follow_a_redirect_only_within_their_host() {
    let Some(repository) = Repository::new("allow: []") else { return };
    let requests = Arc::new(Mutex::new(Vec::<String>::new()));
    let seen = requests.clone();
    let respond = repository.http_handler(Protocol::Version2);
    let other = Origin::on(TcpListener::bind("127.0.0.2:0").unwrap(), "", move |client| {
        serve_http(client.0.into_inner(), |request| {
            seen.lock().push(request.into());
            // `/open.git` lets the first request through, and asks for a password on the second.
            if request.starts_with("GET /open.git") {
                respond(&request.replacen("open", "remote", 1))
            } else {
                unauthorized()
            }
        });
    });
    let port = other.port;
    let respond = repository.http_handler(Protocol::Version2);
    let server = Origin::start(move |client| {
        serve_http(client.0.into_inner(), |request| {
            let redirect = |to: String| (format!("302 Found\r\nLocation: {to}"), Vec::new());
            let has_login = header(request, "authorization") == Some(&basic_auth("bot:hunter2"));
            let path = request.split(' ').nth(1).unwrap();
            match path[1..].split_once('/').unwrap() {
                ("moved", rest) => redirect(format!("/{rest}")),
                ("before", rest) => redirect(format!("http://127.0.0.2:{port}/{rest}")),
                _ if !has_login => unauthorized(),
                ("after", rest) => redirect(format!("http://127.0.0.2:{port}/{rest}")),
                _ => respond(request),
            }
        });
    });
    let url = |login, path| format!("http://{login}@127.0.0.1:{}/{path}", server.port);
    let proxy = start_with_credential_store(&repository, &url("bot:hunter2", "moved/remote.git"));
    assert_eq!(proxy.status()["revision"], repository.shell("git rev-parse HEAD"));

    for login in ["bot:hunter2", "hunter2", ":hunter2"] {
        for path in ["before/open.git", "before/shut.git", "after/open.git", "after/shut.git"] {
            assert_contains(&startup_error(&url(login, path), &[]), "cannot fetch");
        }
    }
    let requests = requests.lock();
    assert!(requests.iter().any(|request| request.starts_with("POST /open.git")));
    for request in &*requests {
        assert_eq!(header(request, "authorization"), None, "{request}");
    }
}

#[test]
fn credentials_that_git_cannot_use_are_refused_before_it_gets_them() {
    if !requires_program(&["git", "--version"]) {
        return;
    }
    for (url, message) in [
        ("http://bot:hunter2/x@127.0.0.1:1/p.git", "percent-encode"),
        ("http://bot:hunter2%0Ahost=x@127.0.0.1:1/p.git", "line break"),
        ("ssh://bot:hunter2@127.0.0.1:1/p.git", "cannot use with ssh://"),
    ] {
        let output = startup_error(url, &[]);
        assert!(output.contains(message) && !output.contains("hunter2"), "{output}");
    }
}

#[test]
fn credentials_in_the_url_are_never_printed() {
    if !requires_program(&["git", "--version"]) {
        return;
    }
    let always_unauthorized = Origin::responding_with(
        "HTTP/1.1 401 No\r\nWWW-Authenticate: Basic\r\nContent-Length: 0\r\nConnection: close\r\n\r\n",
    );
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    for port in [always_unauthorized.port, closed] {
        for (login, query) in [
            ("user:hunter2@", ""),
            ("hunter2@", ""),
            ("user:hunter2%21@", ""),
            ("", "?token=hunter2"),
        ] {
            let url = format!("http://{login}127.0.0.1:{port}/policy.git{query}");
            let output = sandgate().args(["serve", "--policy-git", &url]).output().unwrap();
            assert_eq!(output.status.code(), Some(2));
            assert_contains(
                &text_of(&output),
                &format!("cannot fetch HEAD of http://127.0.0.1:{port}/policy.git"),
            );
            assert!(!text_of(&output).contains("hunter2"), "{}", text_of(&output));
        }
    }
    let help = sandgate()
        .args(["serve", "--help"])
        .env("SANDGATE_POLICY_GIT", "hunter2")
        .output()
        .unwrap();
    assert!(!text_of(&help).contains("hunter2"));
}
