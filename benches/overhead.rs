//! Measures the time that `sandgate run` adds to a command: `cargo bench --bench overhead`.
//!
//! Each round runs `true` in a sandbox and then directly, and takes the difference.
#![allow(clippy::print_stdout, reason = "the figures are the output")]

use std::io;
use std::process::Command;
use std::time::{Duration, Instant};

const ROUNDS: usize = 200;

fn main() -> io::Result<()> {
    let mut sandboxed = Command::new(env!("CARGO_BIN_EXE_sandgate"));
    sandboxed.args([
        "run",
        "--resolver",
        "127.0.0.1:1",
        "--allow",
        "api.example.com",
        "--",
        "true",
    ]);
    let mut direct = Command::new("true");
    let mut overheads = Vec::new();
    for _ in 0..ROUNDS {
        overheads.push(time(&mut sandboxed)?.saturating_sub(time(&mut direct)?));
    }
    overheads.sort();
    let median = overheads[ROUNDS / 2];
    let p95 = overheads[ROUNDS * 95 / 100];
    println!(
        "overhead of `run` in {ROUNDS} rounds: median {median:.1?}, 95th percentile {p95:.1?}"
    );
    Ok(())
}

fn time(command: &mut Command) -> io::Result<Duration> {
    let start = Instant::now();
    let status = command.status()?;
    if status.success() {
        Ok(start.elapsed())
    } else {
        Err(io::Error::other(format!("{command:?}: {status}")))
    }
}
