//! `sandgate check`

use std::path::PathBuf;
use std::time::SystemTime;

use serde_json::json;

use super::{Format, Status, print};
use crate::observe::console;
use crate::policy::{Findings, Policy, Severity};
use crate::source::{self, LoadError};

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

pub fn run(args: &Args) -> Status {
    let loaded = source::load(&args.path);
    let (revision, findings, unreadable) = match &loaded {
        Ok(policy) => (Some(policy.revision()), policy.check(SystemTime::now()), None),
        Err(LoadError::Invalid { revision, findings }) => (Some(revision), findings.clone(), None),
        Err(LoadError::Unreadable(why)) => (None, Findings::default(), Some(why)),
    };
    let (errors, warnings) = (findings.count(Severity::Error), findings.count(Severity::Warning));
    let is_ok = loaded.is_ok() && errors == 0 && !(args.strict && warnings > 0);
    match (args.format, unreadable) {
        (Format::Json, _) => {
            print(
                json!({"ok": is_ok, "revision": revision, "error": unreadable, "findings": findings.0}),
            );
        }
        (Format::Text, Some(why)) => console::error(why),
        (Format::Text, None) => {
            findings.0.iter().for_each(|finding| print(format_args!("{}\n", finding.render())));
            let (path, warnings) = (args.path.display(), counted(warnings, "warning"));
            match &loaded {
                Ok(policy) if is_ok => {
                    print(format_args!("{path}: ok: {}, {warnings}", contents(policy)))
                }
                _ => {
                    print(format_args!("{path}: failed: {}, {warnings}", counted(errors, "error")))
                }
            }
        }
    }
    if is_ok { Status::Success } else { Status::Finding }
}

fn contents(policy: &Policy) -> String {
    format!(
        "revision {}, {}, {}, {} passed",
        policy.revision(),
        counted(policy.profiles().len(), "profile"),
        counted(policy.rules().count(), "rule"),
        counted(policy.expectations().len(), "test"),
    )
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
