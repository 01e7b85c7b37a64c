//! Gives each file in `deploy/` and `dashboards/` to the real program that reads it.
#![allow(clippy::unwrap_used, clippy::panic, clippy::print_stderr, reason = "these are tests")]
#![allow(clippy::disallowed_methods, reason = "the tests are the proxy's clients")]

mod balancer;
mod chart;
mod cluster;
mod compose;
mod docker;
mod kubernetes;
mod memory_limits;
mod monitoring;
mod network_policy;
mod sidecar;
#[allow(dead_code, unused_imports, reason = "it needs only a part of the other tests' world")]
#[path = "../binary/support/mod.rs"]
mod support;
mod systemd;
mod vm;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A program that runs for as long as this is held.
struct Daemon(Child, PathBuf);

impl Daemon {
    fn start(folder: &Path, line: &str) -> Self {
        let mut words = line.split_whitespace();
        let program = words.next().unwrap();
        let path = folder.join(format!("{program}.log"));
        let log = File::create(&path).unwrap();
        let mut command = Command::new(program);
        command.args(words).current_dir(folder).stdout(log.try_clone().unwrap()).stderr(log);
        Self(command.spawn().unwrap(), path)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
        if std::thread::panicking() {
            let log = std::fs::read_to_string(&self.1).unwrap_or_default();
            log.lines().rev().take(5).for_each(|line| eprintln!("{}: {line}", self.1.display()));
        }
    }
}

/// Whether a script succeeds.
fn works(script: &str) -> bool {
    Command::new("sh").args(["-ec", script]).output().unwrap().status.success()
}

/// Waits for a script to succeed. Large programs start slowly.
#[track_caller]
fn until(script: &str) {
    let deadline = Instant::now() + Duration::from_secs(90);
    while Instant::now() < deadline {
        if works(script) {
            return;
        }
        std::thread::sleep(Duration::from_millis(300));
    }
    // This last try shows the script's output if it fails.
    support::shell(script);
}

fn documents(yaml: &str) -> Vec<Value> {
    yaml_serde::Deserializer::from_str(yaml)
        .map(|document| Value::deserialize(document).unwrap())
        .collect()
}

fn of_kind(documents: &[Value], kind: &str) -> Value {
    documents.iter().find(|document| document["kind"] == kind).unwrap().clone()
}
