//! The command line, one file for each command.

mod admin_client;
mod ca;
mod check;
mod diff;
mod explain;
mod gate_args;
mod git_args;
mod health;
mod import;
mod learn;
mod logs;
mod manual;
mod run;
mod sandbox;
mod serve;
mod token;
mod verify;

use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand, ValueEnum};

use crate::control::source::LoadError;
use crate::launcher::SETUP_FAILED;
use crate::policy::SCHEMA;
use crate::telemetry::console;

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
    Serve(Box<serve::Args>),
    /// Run one command whose only way out is the proxy
    Run(run::Args),
    /// From inside a sandbox, test that it is confined and hardened
    Verify(verify::Args),
    /// Load a policy, lint it and run its tests
    Check(check::Args),
    /// Say what the proxy would decide, and why, without sending anything
    Explain(explain::Args),
    /// Say what access a change to a policy opens and closes
    Diff(diff::Args),
    /// Print a policy that allows what audit logs show was wanted
    Learn(learn::Args),
    /// Print another proxy's list as a policy
    Import(import::Args),
    /// Register, remove and list the sandboxes of a running proxy
    Sandbox(sandbox::Args),
    /// Print a signed proxy credential
    Token(token::Args),
    /// Make the CA for inspected hosts
    #[command(subcommand)]
    Ca(ca::Action),
    /// Exit with 0 if a running proxy is ready, for a container's health check
    Health(admin_client::AdminClient),
    /// Print the policy's JSON Schema, for editors
    Schema,
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, or write one for each command to a folder
    Man { folder: Option<PathBuf> },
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
        Command::Serve(args) => serve::run(*args),
        Command::Run(args) => return ExitCode::from(run::run(args)),
        Command::Verify(args) => verify::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Explain(args) => explain::run(&args),
        Command::Sandbox(args) => sandbox::run(&args),
        Command::Token(args) => token::run(args),
        Command::Ca(action) => ca::run(&action),
        Command::Health(admin) => health::run(&admin),
        Command::Diff(args) => diff::run(&args),
        Command::Learn(args) => learn::run(&args),
        Command::Import(args) => import::run(&args),
        Command::Schema => print_whole(SCHEMA),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { folder } => manual::pages(folder.as_deref()),
    };
    console::flush();
    ExitCode::from(status as u8)
}

/// Writes a result to standard output. A reader that has left, as `head` does, is no error.
fn print(text: impl Display) {
    let _ = writeln!(anstream::stdout(), "{text}");
}

/// Writes a result that is likely to be saved, and so must not be cut short in silence.
fn print_whole(bytes: impl AsRef<[u8]>) -> Status {
    match std::io::stdout().write_all(bytes.as_ref()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            invalid(format_args!("cannot write the output: {error}"))
        }
        _ => Status::Success,
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn table<const N: usize>(rows: &[[String; N]], indent: &str) -> String {
    let widths: [_; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].len()).fold(0, usize::max));
    let lines = rows.iter().map(|row| {
        let cells =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:0$}  ", width.min(60)));
        format!("{indent}{}", cells.collect::<String>().trim_end())
    });
    lines.collect::<Vec<_>>().join("\n")
}

fn invalid(message: impl Display) -> Status {
    console::error(message);
    Status::Invalid
}

fn invalid_policy(error: &LoadError) -> Status {
    match error {
        LoadError::Unreadable(why) | LoadError::Refused { why, .. } => console::error(why),
        LoadError::Invalid { findings, .. } => {
            findings.0.iter().for_each(|finding| console::print(finding.render()));
        }
    }
    Status::Invalid
}
