//! `sandgate check`

use std::path::PathBuf;
use std::time::SystemTime;

use serde_json::json;

use super::{Status, counted, print};
use crate::control::source;
use crate::control::source::Revision;
use crate::policy::{Finding, Findings, Policy, Severity};
use crate::telemetry::console;

#[derive(clap::Args)]
pub struct Args {
    /// A policy file, or a folder of them
    path: PathBuf,

    /// Fail on warnings too
    #[arg(long)]
    strict: bool,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    /// Annotations for a pull request, from GitHub Actions
    Github,
}

pub fn run(args: &Args) -> Status {
    let (revision, (policy, findings), unreadable) = match source::read(&args.path) {
        Ok(Revision { id, sources }) => {
            (Some(id.clone()), Policy::review(sources, &id, SystemTime::now()), None)
        }
        Err(why) => (None, (None, Findings::default()), Some(why)),
    };
    let (errors, warnings) = (findings.count(Severity::Error), findings.count(Severity::Warning));
    let passed = policy.filter(|_| errors == 0 && !(args.strict && warnings > 0));
    let (path, warnings) = (args.path.display(), counted(warnings, "warning"));
    let verdict = match &passed {
        Some(policy) => format!("{path}: ok: {}, {warnings}", contents(policy)),
        None => format!("{path}: failed: {}, {warnings}", counted(errors, "error")),
    };
    match (args.format, unreadable) {
        (Format::Json, error) => {
            print(
                json!({"ok": passed.is_some(), "revision": revision, "error": error, "findings": findings.0}),
            );
        }
        (Format::Text, Some(why)) => console::error(why),
        (Format::Text, None) => {
            findings.0.iter().for_each(|finding| print(format_args!("{}\n", finding.render())));
            print(verdict);
        }
        (Format::Github, Some(why)) => print(format_args!("::error::{}", escaped(&why))),
        (Format::Github, None) => {
            findings.0.iter().map(annotation).for_each(print);
            print(escaped(&verdict));
        }
    }
    if passed.is_some() { Status::Success } else { Status::Finding }
}

fn annotation(Finding { severity, file, line, column, message, .. }: &Finding) -> String {
    let file = escaped(file.trim_start_matches("./")).replace(':', "%3A").replace(',', "%2C");
    format!("::{severity} file={file},line={line},col={column}::{}", escaped(message))
}

/// A line break would let a pull request's text give the runner commands.
fn escaped(text: &str) -> String {
    text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A")
}

fn contents(policy: &Policy) -> String {
    format!(
        "revision {}, {}, {}, {} passed",
        policy.revision(),
        counted(policy.profiles().len(), "profile"),
        counted(policy.rules().count(), "rule"),
        counted(policy.tests().len(), "test"),
    )
}
