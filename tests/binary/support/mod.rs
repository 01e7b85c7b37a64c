//! The world that the tests put the built binary in. All of it listens on loopback.

pub mod client;
pub mod dns;
pub mod netns;
pub mod origin;
pub mod package_server;
pub mod proxy;
pub mod repository;
pub mod tls;
pub mod user;

use std::process::{Command, Output};
use std::time::{Duration, Instant};

pub use client::{Client, Response};
pub use dns::NameServer;
pub use origin::Origin;
pub use proxy::Proxy;
pub use user::User;

/// How long anything may take before a test gives up on it. No test asserts a speed.
pub const TIMEOUT: Duration = Duration::from_secs(20);

/// Waits for something to become true.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    while Instant::now() < deadline {
        if let Some(found) = look() {
            return found;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    panic!("gave up waiting for {what}");
}

/// The built binary, untouched by the environment of whoever runs the tests.
pub fn sandgate() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sandgate"));
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
    command
}

/// A policy that opens `good.test`, on loopback, on one port.
pub fn allowing(port: u16, protocol: &str) -> String {
    format!("allow:\n  - {}\n", rule("good.test", port, protocol))
}

pub fn rule(host: &str, port: u16, protocol: &str) -> String {
    format!(
        "{{host: '{host}', ports: {port}, protocol: {protocol}, networks: [127.0.0.0/8, '::1']}}"
    )
}

/// Whether a test may run. What is missing skips it, except in CI, where it fails it.
#[track_caller]
pub fn requires(what: &str, is_there: bool) -> bool {
    if !is_there {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "CI must have {what}");
        // Not `eprintln`, which the test harness would swallow.
        let notice = format!("skipped: {} needs {what}\n", std::thread::current().name().unwrap());
        std::io::Write::write_all(&mut std::io::stderr(), notice.as_bytes()).unwrap();
    }
    is_there
}

#[track_caller]
pub fn requires_program(words: &[&str]) -> bool {
    let output = Command::new(words[0]).args(&words[1..]).output();
    requires(&format!("`{}`", words.join(" ")), output.is_ok_and(|output| output.status.success()))
}

#[track_caller]
pub fn requires_ipv6() -> bool {
    requires("IPv6 on loopback", std::net::TcpListener::bind("[::1]:0").is_ok())
}

/// A figure from a process's status, such as `VmRSS`.
pub fn memory_kib(process: u32, name: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    status.split_once(name).unwrap().1.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// Both of a program's output streams.
pub fn text_of(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr[..]].concat()).into()
}

/// Asserts that a JSON object has these fields, among others.
#[track_caller]
pub fn assert_fields(found: &serde_json::Value, expected: serde_json::Value) {
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&found[name], value, "`{name}` of {found}");
    }
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "no `{part}` in:\n{text}");
}

/// The whole lines of one kind in an audit log.
pub fn lines_of(log: &str, event: &str) -> Vec<serde_json::Value> {
    let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let lines = whole.map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    lines.filter(|line| line["event"] == event).collect()
}

/// Moves the test's thread, and all that it starts, to a network and mounts of its own. There
/// it can use any address, since there is nothing else to reach.
#[track_caller]
pub fn isolate() -> bool {
    use nix::sched::{CloneFlags, unshare};
    let kinds = CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_FS;
    let is_isolated = requires_program(&["ip", "-V"]) && requires("root", unshare(kinds).is_ok());
    if is_isolated {
        shell("mount --make-rprivate / && ip link set lo up");
    }
    is_isolated
}

/// Runs a script that must succeed.
#[track_caller]
pub fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", text_of(&output));
    String::from_utf8(output.stdout).unwrap()
}

/// A new terminal: the end that shows what is written, and the end that a program is given.
pub fn terminal() -> (std::fs::File, std::fs::File) {
    use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = openpt(flags).unwrap();
    unlockpt(&screen).unwrap();
    let device = ioctl_tiocgptpeer(&screen, flags).unwrap();
    (screen.into(), device.into())
}
