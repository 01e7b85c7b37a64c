//! What `sandgate run` adds to a command: `cargo bench --bench overhead`.
#![allow(clippy::print_stdout, reason = "the figures are the output")]

use std::io;
use std::process::Command;
use std::time::{Duration, Instant};

const ROUNDS: usize = 200;

fn main() -> io::Result<()> {
    let mut confined = Command::new(env!("CARGO_BIN_EXE_sandgate"));
    confined.args(["run", "--resolver", "127.0.0.1:1", "--allow", "api.example.com", "--", "true"]);
    let mut bare = Command::new("true");
    let rounds = (0..ROUNDS).map(|_| Ok(time(&mut confined)?.saturating_sub(time(&mut bare)?)));
    let mut overheads = rounds.collect::<io::Result<Vec<_>>>()?;
    overheads.sort();
    let (median, slow) = (overheads[ROUNDS / 2], overheads[ROUNDS * 95 / 100]);
    println!(
        "overhead of `run` in {ROUNDS} rounds: median {median:.1?}, 95th percentile {slow:.1?}"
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
