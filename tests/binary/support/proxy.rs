//! Runs `sandgate serve` in a temporary folder, with its own policy, audit log and name server.
//!
//! `Proxy` also has shortcuts to send requests, call the admin API, and read metrics and the log.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::tls::TestCa;
use super::{Client, NameServer, Response, eventually, sandgate};

pub const ADMIN_TOKEN: &str = "the-admin-token";

pub struct Proxy {
    pub address: SocketAddr,
    pub listeners: Vec<SocketAddr>,
    pub admin: SocketAddr,
    pub dns: NameServer,
    pub folder: TempDir,
    child: Child,
    command: Command,
}

impl Proxy {
    pub fn start(policy: &str) -> Self {
        Self::with_flags(policy, &[])
    }

    pub fn with_flags(policy: &str, flags: &[&str]) -> Self {
        Self::custom(|command, folder| {
            fs::write(folder.join("policy.yaml"), policy).unwrap();
            command.args(["--policy", "policy.yaml"]).args(flags);
        })
    }

    /// Starts a proxy after `prepare` has set up its command and its working folder.
    pub fn custom(prepare: impl FnOnce(&mut Command, &Path)) -> Self {
        Self::from_command(sandgate(), prepare)
    }

    /// Starts a proxy that has its own CA in the folder `ca`, and trusts origins signed by
    /// `origin_ca`. `prepare` returns the policy.
    pub fn inspecting(
        origin_ca: &TestCa,
        prepare: impl FnOnce(&mut Command, &Path) -> String,
    ) -> Self {
        Self::custom(|command, folder| {
            let init = sandgate().args(["ca", "init", "ca"]).current_dir(folder).output().unwrap();
            assert!(init.status.success());
            fs::write(folder.join("policy.yaml"), prepare(command, folder)).unwrap();
            command.args(["--policy", "policy.yaml", "--ca-dir", "ca", "--upstream-ca"]);
            command.arg(origin_ca.file());
        })
    }

    /// Starts a proxy from a shell that first runs a script, such as `ulimit -n 256`.
    pub fn after_script(script: &str, policy: &str, flags: &[&str]) -> Self {
        let mut shell = Command::new("bash");
        shell.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        shell.args([
            "-ec",
            &format!("{script}; exec \"$0\" \"$@\""),
            env!("CARGO_BIN_EXE_sandgate"),
        ]);
        Self::from_command(shell, |command, folder| {
            fs::write(folder.join("policy.yaml"), policy).unwrap();
            command.args(["--policy", "policy.yaml"]).args(flags);
        })
    }

    fn from_command(mut command: Command, prepare: impl FnOnce(&mut Command, &Path)) -> Self {
        let folder = TempDir::new().unwrap();
        let dns = NameServer::start();
        fs::write(folder.path().join("admin.token"), format!("{ADMIN_TOKEN}\n")).unwrap();
        command
            .arg("serve")
            .current_dir(&folder)
            .env("SANDGATE_LISTEN", "127.0.0.1:0")
            .env("SANDGATE_ADMIN", "127.0.0.1:0")
            .env("SANDGATE_ADMIN_TOKEN_FILE", "admin.token")
            .env("SANDGATE_AUDIT_LOG", "audit.log")
            .env("SANDGATE_RESOLVER", dns.address.to_string());
        prepare(&mut command, folder.path());
        let (child, listeners, admin) = launch(&mut command, folder.path());
        Self { address: listeners[0], listeners, admin, dns, folder, child, command }
    }

    /// Like `after_script`, but returns as soon as the admin listener accepts connections, even if
    /// the proxy is not ready.
    pub fn unready(script: &str, admin: &str, flags: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        let dns = NameServer::start();
        let mut command = Command::new("bash");
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).current_dir(&folder);
        command.args([
            "-ec",
            &format!("{script}; exec \"$0\" \"$@\""),
            env!("CARGO_BIN_EXE_sandgate"),
        ]);
        command.args(["serve", "--audit-log", "audit.log", "--admin", admin]).args(flags);
        command.env("SANDGATE_RESOLVER", dns.address.to_string());
        let errors = File::create(folder.path().join("stderr")).unwrap();
        let child = command.stderr(errors).spawn().unwrap();
        let admin = admin.parse().unwrap();
        let proxy =
            Self { address: admin, listeners: Vec::new(), admin, dns, folder, child, command };
        eventually("the admin listener", || std::net::TcpStream::connect(admin).ok());
        proxy
    }

    /// Kills the proxy, calls `meanwhile`, and restarts it in the same folder with an empty log.
    pub fn restart_after(&mut self, meanwhile: impl FnOnce(&Self)) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        let _ = fs::remove_file(self.path("audit.log"));
        meanwhile(self);
        (self.child, self.listeners, self.admin) = launch(&mut self.command, self.folder.path());
        self.address = self.listeners[0];
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().count()
    }

    pub fn memory_kib(&self, name: &str) -> u64 {
        super::memory_kib(self.id(), name)
    }

    /// Calls the admin API with its token.
    #[track_caller]
    pub fn api(&self, method: &str, route: &str, body: &str) -> Response {
        let headers =
            format!("Authorization: Bearer {ADMIN_TOKEN}\r\nContent-Length: {}", body.len());
        Client::to(self.admin)
            .send(format!("{method} {route} HTTP/1.1\r\n{headers}\r\n\r\n{body}"))
            .response()
    }

    pub fn put(&self, id: &str, registration: Value) -> Response {
        self.api("PUT", &format!("/v1/sandboxes/{id}"), &registration.to_string())
    }

    #[track_caller]
    pub fn register(&self, id: &str, registration: Value) {
        let response = self.put(id, registration);
        assert!(matches!(response.status, 200 | 201), "{}", response.body);
    }

    pub fn sandboxes(&self) -> Vec<Value> {
        self.api("GET", "/v1/sandboxes", "").json()["sandboxes"].as_array().unwrap().clone()
    }

    /// Connects to the proxy from another loopback address.
    pub fn client_from(&self, source: &str) -> Client {
        let socket =
            socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::new(source.parse().unwrap(), 0).into()).unwrap();
        socket.connect(&self.address.into()).unwrap();
        Client::over(socket.into())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn client(&self) -> Client {
        Client::to(self.address)
    }

    #[track_caller]
    pub fn request(&self, request: &str) -> Response {
        self.client().send(request).response()
    }

    #[track_caller]
    pub fn get(&self, url: &str) -> Response {
        self.request(&format!("GET {url} HTTP/1.1\r\n\r\n"))
    }

    #[track_caller]
    pub fn connect(&self, target: &str) -> Response {
        self.request(&format!("CONNECT {target} HTTP/1.1\r\n\r\n"))
    }

    #[track_caller]
    pub fn tunnel(&self, target: &str) -> Client {
        self.client().tunnel(target)
    }

    pub fn admin_get(&self, route: &str) -> Response {
        Client::to(self.admin).send(format!("GET {route} HTTP/1.1\r\n\r\n")).response()
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.admin_get("/v1/status").body).unwrap()
    }

    /// Returns the sum of the series that have this name and all of these labels.
    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let metrics = self.admin_get("/metrics").body;
        let series = metrics.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        let series = series
            .filter(|line| labels.iter().all(|(k, v)| line.contains(&format!("{k}=\"{v}\""))));
        let values = series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("no {name} {labels:?} in:\n{metrics}"))
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("audit.log")).unwrap_or_default()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(self.path("stderr")).unwrap()
    }

    /// Returns the audit lines with this event that have been written so far.
    pub fn logged_so_far(&self, event: &str) -> Vec<Value> {
        super::audit_lines_of(&self.log(), event)
    }

    /// Waits for `count` audit lines with this event, and asserts that there are no more.
    #[track_caller]
    pub fn events(&self, event: &str, count: usize) -> Vec<Value> {
        let what = format!("{count} `{event}` lines");
        let lines = eventually(&what, || {
            Some(self.logged_so_far(event)).filter(|lines| lines.len() >= count)
        });
        assert_eq!(lines.len(), count, "{}", self.log());
        lines
    }

    #[track_caller]
    pub fn event(&self, event: &str) -> Value {
        self.events(event, 1).remove(0)
    }

    /// Calls `change`, and returns the `policy` audit line that it causes.
    #[track_caller]
    pub fn policy_event_after(&self, change: impl FnOnce()) -> Value {
        let seen = eventually("the first policy line", || {
            Some(self.logged_so_far("policy").len()).filter(|&n| n > 0)
        });
        change();
        self.events("policy", seen + 1).remove(seen)
    }

    /// Replaces the policy file by a rename, as editors do.
    pub fn replace_policy(&self, policy: &str) {
        fs::write(self.path("policy.new"), policy).unwrap();
        fs::rename(self.path("policy.new"), self.path("policy.yaml")).unwrap();
    }

    /// Replaces the policy, and waits until the proxy has applied it.
    #[track_caller]
    pub fn apply(&self, policy: &str) {
        let line = self.policy_event_after(|| self.replace_policy(policy));
        assert_eq!(line["result"], "applied", "{line}");
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn exit_status(&mut self) -> ExitStatus {
        eventually("the proxy to exit", || self.child.try_wait().unwrap())
    }
}

/// Starts the proxy and waits for its `ready:` line. Returns the process, the addresses of its
/// listeners for sandboxes, and the address of its admin listener.
fn launch(command: &mut Command, folder: &Path) -> (Child, Vec<SocketAddr>, SocketAddr) {
    let errors = folder.join("stderr");
    let mut child = command.stderr(File::create(&errors).unwrap()).spawn().unwrap();
    let mut listeners: Vec<SocketAddr> = eventually("the proxy to be ready", || {
        let has_exited = child.try_wait().unwrap().is_some();
        let stderr = fs::read_to_string(&errors).unwrap();
        assert!(!has_exited, "the proxy did not start: {stderr}");
        let (line, _) = stderr.split_once("ready: ")?.1.split_once('\n')?;
        Some(line.split([' ', ',']).filter_map(|word| word.parse().ok()).collect())
    });
    let admin = listeners.pop().unwrap();
    (child, listeners, admin)
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let tail: Vec<_> = log.lines().rev().take(12).collect();
            eprintln!(
                "the proxy's stderr:\n{}\nits last audit lines, newest first:\n{}",
                self.stderr(),
                tail.join("\n")
            );
        }
    }
}
