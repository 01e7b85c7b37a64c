//! `sandgate verify`

use anstyle::AnsiColor;
use serde_json::json;

use super::{Format, Status, print};
use crate::model::{Host, Name, Target};
use crate::verify;
use crate::verify::{BlastRadius, Check, Grade, Trust};

#[derive(clap::Args)]
pub struct Args {
    /// Count the hardening checks too, and leave a marker for the next run to look for
    #[arg(long)]
    all: bool,

    /// A server of yours that the sandbox must not reach by TCP or UDP; repeatable
    #[arg(long, value_name = "HOST:PORT", value_parser = |text: &str| Target::parse(text, None))]
    canary: Vec<Target>,

    /// A name that resolves outside the sandbox, and must not resolve inside
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    canary_name: Option<Name>,

    /// How far the code is trusted; with --blast-radius, sets the least isolation that will do
    #[arg(long, value_enum, requires = "blast_radius")]
    trust: Option<Trust>,

    /// How much an escape would put at risk
    #[arg(long, value_enum, requires = "trust")]
    blast_radius: Option<BlastRadius>,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

fn parse_name(text: &str) -> Result<Name, String> {
    match text.parse::<Host>().map_err(|error| error.to_string())? {
        Host::Name(name) => Ok(name),
        Host::Ip(_) => Err("this is an address: give a name, or use --canary".into()),
    }
}

pub fn run(args: &Args) -> Status {
    let checks = verify::run(
        &args.canary,
        args.canary_name.as_ref(),
        args.all,
        args.trust.zip(args.blast_radius),
    );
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
