//! Measures the release build beside nginx, HAProxy, Squid and Tinyproxy, as root:
//! `cargo bench --bench peers [-- [--no-peers] WORKLOAD...]`. `docs/performance.md` gives the method.
//!
//! `workloads` lists what is compared. For each sample, `measure` starts one of the `proxies`, an
//! `origin` and the clients in `load`. `report` and `chart` present the results.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a failure must stop the benchmark")]
#![allow(clippy::print_stdout, clippy::print_stderr, reason = "the figures are the output")]
#![allow(clippy::disallowed_methods, reason = "the benchmark is the proxy's client")]

mod chart;
mod load;
mod measure;
mod origin;
mod peer_configs;
mod proxies;
mod report;
#[allow(dead_code, unused_imports, reason = "only part of the test support code is needed")]
#[path = "../../tests/binary/support/mod.rs"]
mod support;
mod workloads;

use std::path::Path;
use std::process::ExitCode;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use report::Results;
use support::{requires, requires_program};
use workloads::WORKLOADS;

fn main() -> ExitCode {
    let has_peers = std::env::args().all(|word| word != "--no-peers");
    let is_flag = |word: &String| word == "--bench" || word == "--no-peers";
    let names: Vec<_> = std::env::args().skip(1).filter(|word| !is_flag(word)).collect();
    let known = WORKLOADS.map(|workload| workload.name);
    if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
        eprintln!("there is no workload `{name}`: choose from {}", known.join(", "));
        return ExitCode::FAILURE;
    }
    if !has_prerequisites(has_peers) {
        return ExitCode::FAILURE;
    }
    // Tinyproxy syncs its log after each line, so on a disk its figures would measure the disk.
    tempfile::env::override_temp_dir(Path::new("/dev/shm")).unwrap();
    let rounds = std::env::var("ROUNDS").map_or(11, |text| text.parse().unwrap());
    let chosen = WORKLOADS.iter().filter(|w| names.is_empty() || names.iter().any(|n| n == w.name));
    let mut results: Vec<_> = chosen.map(|workload| Results::of(workload, has_peers)).collect();
    for round in 0..rounds {
        eprintln!("round {} of {rounds}", round + 1);
        for Results { entries, samples, .. } in &mut results {
            // The order rotates, so that no entry always runs first.
            for index in (0..samples.len()).map(|step| (step + round) % entries.len()) {
                samples[index].push(measure::run(entries[index]));
            }
        }
    }
    for results in &results {
        println!("{results}");
    }
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("performance.svg");
    std::fs::write(&path, chart::draw(&results)).unwrap();
    println!("The chart is at {}", path.display());
    ExitCode::SUCCESS
}

fn has_prerequisites(has_peers: bool) -> bool {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let peers = ["nginx", "haproxy", "squid", "tinyproxy"].into_iter().filter(|_| has_peers);
    peers.chain(["dnsmasq", "dig"]).all(|program| requires_program(&[program, "-v"]))
        && requires_program(&["curl", "--version"])
        && requires("two cores", std::thread::available_parallelism().unwrap().get() >= 2)
        && requires("16,000 descriptors", limit.maximum.is_none_or(|most| most >= 16_000))
        && support::isolate()
}
