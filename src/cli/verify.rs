//! `sandgate verify`

use anstyle::AnsiColor;
use serde_json::json;

use super::{Format, Status, print};
use crate::model::Target;
use crate::sandbox::verify::{self, BlastRadius, Check, Grade, Trust};

#[derive(clap::Args)]
pub struct Args {
    /// Count the hardening checks too, and leave a marker for the next run to look for
    #[arg(long)]
    all: bool,

    /// An HTTP server of yours that the sandbox must not reach [default: judge by the routes]
    #[arg(long, value_name = "HOST:PORT", value_parser = |text: &str| Target::parse(text, None))]
    canary: Option<Target>,

    /// How far the code is trusted; with --blast-radius, sets the least isolation that will do
    #[arg(long, value_enum, requires = "blast_radius")]
    trust: Option<Trust>,

    /// How much an escape would put at risk
    #[arg(long, value_enum, requires = "trust")]
    blast_radius: Option<BlastRadius>,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(args: &Args) -> Status {
    let checks = verify::run(args.canary.as_ref(), args.all, args.trust.zip(args.blast_radius));
    let is_ok = checks.iter().all(|check| !check.counts || check.result == Grade::Pass);
    match args.format {
        Format::Json => print(json!({"ok": is_ok, "checks": checks})),
        Format::Text => {
            let (counted, others): (Vec<_>, Vec<_>) = checks.iter().partition(|check| check.counts);
            counted.into_iter().for_each(show);
            if !others.is_empty() {
                print("\nThese count only with --all:");
                others.into_iter().for_each(show);
            }
        }
    }
    if is_ok { Status::Success } else { Status::Finding }
}

fn show(Check { name, result, evidence, remedy, .. }: &Check) {
    let colour = match result {
        Grade::Pass => AnsiColor::Green,
        Grade::Fail => AnsiColor::Red,
        Grade::Unknown => AnsiColor::Yellow,
    };
    let style = colour.on_default().bold();
    // Paths and names come from the sandbox.
    print(format_args!(
        "{style}{result:8}{style:#}{name:20}{}",
        evidence.replace(char::is_control, "?")
    ));
    if *result != Grade::Pass {
        print(format_args!("{:28}remedy: {remedy}", ""));
    }
}
