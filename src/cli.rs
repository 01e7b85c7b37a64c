//! The command line, one file for each command.

mod admin_client;
mod check;
mod explain;
mod gate_args;
mod run;
mod sandbox;
mod serve;
mod token;
mod verify;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand, ValueEnum};

use crate::observe::console;
use crate::sandbox::launch::SETUP_FAILED;
use crate::source::LoadError;

/// A deny-by-default egress proxy for code sandboxes that tests its own policy.
#[derive(Parser)]
#[command(version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy
    Serve(serve::Args),
    /// Run one command whose only way out is the proxy
    Run(run::Args),
    /// From inside a sandbox, test that it is confined and hardened
    Verify(verify::Args),
    /// Load a policy and run its tests
    Check(check::Args),
    /// Say what the proxy would decide, and why, without sending anything
    Explain(explain::Args),
    /// Register, remove and list the sandboxes of a running proxy
    Sandbox(sandbox::Args),
    /// Print a signed proxy credential
    Token(token::Args),
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

/// How a command went, as its exit status says it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Success = 0,
    /// A denial, a bad policy given to `check`, or a proxy that broke.
    Finding = 1,
    Invalid = 2,
    NoSandbox = SETUP_FAILED as isize,
}

pub fn main() -> ExitCode {
    let status = match Cli::parse().command {
        Command::Serve(args) => serve::run(args),
        Command::Run(args) => return ExitCode::from(run::run(args)),
        Command::Verify(args) => verify::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Explain(args) => explain::run(&args),
        Command::Sandbox(args) => sandbox::run(&args),
        Command::Token(args) => token::run(args),
    };
    console::flush();
    ExitCode::from(status as u8)
}

/// Writes a result to standard output. A reader that has left, as `head` does, is no error.
fn print(text: impl Display) {
    let _ = writeln!(anstream::stdout(), "{text}");
}

fn invalid(message: impl Display) -> Status {
    console::error(message);
    Status::Invalid
}

fn invalid_policy(error: &LoadError) -> Status {
    match error {
        LoadError::Unreadable(why) => console::error(why),
        LoadError::Invalid { findings, .. } => {
            findings.0.iter().for_each(|finding| console::print(finding.render()));
        }
    }
    Status::Invalid
}
