//! `sandgate verify` runs the checks of the `verify` module, and prints their results.

use anstyle::AnsiColor;
use serde_json::json;

use super::output::{Format, Status, print};
use crate::model::{Host, Name, Target};
use crate::verify::{self, BlastRadius, Check, Grade, Trust};

/// Test, from inside a sandbox, that its network is confined and that it is hardened
///
/// Each check reports pass, fail or unknown. The exit status is 0 only if every required check
/// passes. The network checks are always required, and --all makes the hardening checks required
/// too. Traffic goes only to the sandbox's own proxy, its DNS servers and the canaries that you
/// give.
#[derive(clap::Args)]
pub struct Args {
    /// Require the hardening checks to pass too. This also leaves a marker file, so that the next
    /// run can detect a sandbox that was reused
    #[arg(long)]
    all: bool,

    /// A running server of yours that the sandbox must not be able to reach over TCP or UDP. Can be
    /// repeated
    #[arg(long, value_name = "HOST:PORT", value_parser = |text: &str| Target::parse(text, None))]
    canary: Vec<Target>,

    /// A host name that resolves outside the sandbox, and must not resolve inside it
    #[arg(long, value_name = "NAME", value_parser = parse_canary_name)]
    canary_name: Option<Name>,

    /// How much you trust the code in the sandbox. Together with --blast-radius, this sets the
    /// weakest kind of isolation that passes
    #[arg(long, value_enum, requires = "blast_radius")]
    trust: Option<Trust>,

    /// How much damage an escape from the sandbox could do. Requires --trust
    #[arg(long, value_enum, requires = "trust")]
    blast_radius: Option<BlastRadius>,

    /// Output format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(args: &Args) -> Status {
    let checks = verify::run(
        &args.canary,
        args.canary_name.as_ref(),
        args.all,
        args.trust.zip(args.blast_radius),
    );
    let (required, optional): (Vec<_>, Vec<_>) = checks.iter().partition(|check| check.counts);
    let has_passed = required.iter().all(|check| check.result == Grade::Pass);
    match args.format {
        Format::Json => print(json!({"ok": has_passed, "checks": checks})),
        Format::Text => {
            required.into_iter().for_each(print_check);
            if !optional.is_empty() {
                print("\nThese checks affect the exit status only with --all:");
                optional.into_iter().for_each(print_check);
            }
        }
    }
    if has_passed { Status::Success } else { Status::Failure }
}

fn print_check(check: &Check) {
    let Check { name, result, evidence, remedy, .. } = check;
    let colour = match result {
        Grade::Pass => AnsiColor::Green,
        Grade::Fail => AnsiColor::Red,
        Grade::Unknown => AnsiColor::Yellow,
    };
    let style = colour.on_default().bold();
    // The evidence quotes paths and names from the sandbox, which could hold terminal escapes.
    let evidence = evidence.replace(char::is_control, "?");
    print(format_args!("{style}{result:8}{style:#}{name:20}{evidence}"));
    if *result != Grade::Pass {
        print(format_args!("{:28}fix: {remedy}", ""));
    }
}

fn parse_canary_name(text: &str) -> Result<Name, Box<dyn std::error::Error + Send + Sync>> {
    match text.parse()? {
        Host::Name(name) => Ok(name),
        Host::Ip(_) => Err("expected a host name. To test an IP address, use --canary".into()),
    }
}
