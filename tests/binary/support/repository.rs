//! A Git remote on disk, and a clone from which to push to it.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

use super::{Proxy, requires_program, text_of};

pub struct Repository(TempDir);

/// The version of Git's HTTP protocol that a test server uses.
#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Dumb,
    Version0,
    Version2,
}

impl Repository {
    /// Creates a remote with one commit. Returns `None`, to skip the test, if git is not installed.
    #[track_caller]
    pub fn new(policy: &str) -> Option<Self> {
        Self::with_format(policy, "sha1")
    }

    #[track_caller]
    pub fn with_format(policy: &str, object_format: &str) -> Option<Self> {
        let repository =
            requires_program(&["git", "--version"]).then(|| Self(TempDir::new().unwrap()))?;
        repository.recreate(object_format);
        repository.push(policy);
        Some(repository)
    }

    /// Replaces the remote and the clone with empty repositories.
    pub fn recreate(&self, object_format: &str) {
        let _ = fs::remove_dir_all(self.path("work"));
        fs::create_dir(self.path("work")).unwrap();
        self.shell(&format!(
            "export GIT_DEFAULT_HASH={object_format}; rm -rf ../remote.git
             git init -q --bare -b main ../remote.git && git init -q -b main
             git -C ../remote.git config receive.updateServerInfo true
             git remote add origin ../remote.git
             git config user.name test && git config user.email test@example.com"
        ));
    }

    /// Answers requests for `/remote.git`, in the form that `serve_http` takes.
    pub fn http_handler(&self, protocol: Protocol) -> impl Fn(&str) -> (String, Vec<u8>) + use<> {
        let root = self.path("");
        move |request| {
            let (head, body) = request.split_once("\r\n\r\n").unwrap();
            let path = head.split([' ', '?', '&']).nth(1).unwrap();
            if protocol == Protocol::Dumb {
                return match fs::read(root.join(&path[1..])) {
                    Ok(file) => ("200 OK".into(), file),
                    Err(_) => ("404 Not Found".into(), Vec::new()),
                };
            }
            let is_listing = path.ends_with("/info/refs");
            let version = if protocol == Protocol::Version2 { "version=2" } else { "version=0" };
            let mut git = Command::new("git");
            git.env("GIT_PROTOCOL", version).args(["upload-pack", "--stateless-rpc"]);
            git.args(is_listing.then_some("--advertise-refs")).arg(root.join("remote.git"));
            let mut git = git.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            git.stdin.take().unwrap().write_all(body.as_bytes()).unwrap();
            let (kind, preamble) = match is_listing {
                true => ("advertisement", "001e# service=git-upload-pack\n0000"),
                false => ("result", ""),
            };
            (
                format!("200 OK\r\nContent-Type: application/x-git-upload-pack-{kind}"),
                [preamble.as_bytes(), &git.wait_with_output().unwrap().stdout].concat(),
            )
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn url(&self) -> String {
        format!("file://{}", self.path("remote.git").display())
    }

    /// Runs a script in the clone, with the built binary on its path.
    pub fn run(&self, script: &str) -> Output {
        let binaries = std::path::Path::new(env!("CARGO_BIN_EXE_sandgate")).parent().unwrap();
        let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
        let mut shell = Command::new("bash");
        shell
            .env_clear()
            .env("PATH", path)
            .env("HOME", self.0.path())
            .current_dir(self.path("work"));
        shell.args(["-ec", script]).output().unwrap()
    }

    /// Runs a script that must succeed, and returns its trimmed standard output.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let output = self.run(script);
        assert!(output.status.success(), "{script}: {}", text_of(&output));
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    /// Commits what the script changes, pushes it, and returns the commit.
    #[track_caller]
    pub fn push_after(&self, script: &str) -> String {
        self.shell(&format!(
            "{script}\ngit add -A && git commit -q --allow-empty -m change && git push -qf origin HEAD && git rev-parse HEAD"
        ))
    }

    /// Pushes this text as `policy.yaml`, and returns the commit.
    #[track_caller]
    pub fn push(&self, policy: &str) -> String {
        fs::write(self.path("work/policy.yaml"), policy).unwrap();
        self.push_after("")
    }

    /// Starts a proxy that polls this repository every 100 ms.
    pub fn start_proxy(&self, flags: &[&str]) -> Proxy {
        Self::start_proxy_for(&self.url(), flags)
    }

    pub fn start_proxy_for(url: &str, flags: &[&str]) -> Proxy {
        Proxy::custom(|command, _| {
            command.args(["--policy-git", url]).env("SANDGATE_GIT_INTERVAL", "100ms").args(flags);
        })
    }
}
