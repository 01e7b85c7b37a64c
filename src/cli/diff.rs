//! `sandgate diff`

mod report;

use std::path::PathBuf;
use std::time::SystemTime;

use report::{Replayed, Report};

use super::{Status, invalid, invalid_policy, logs, print};
use crate::control::source;
use crate::review::{Replay, diff};

#[derive(clap::Args)]
pub struct Args {
    /// The policy as it is: a file, or a folder of them
    old: PathBuf,

    /// The policy as it would be
    new: PathBuf,

    /// Also run an audit log against both; `-` is standard input; repeatable
    #[arg(long, value_name = "AUDIT")]
    replay: Vec<PathBuf>,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    /// A comment for a pull request
    Markdown,
    Json,
}

pub fn run(args: &Args) -> Status {
    let (old, new) = match (source::load(&args.old), source::load(&args.new)) {
        (Ok(old), Ok(new)) => (old, new),
        (Err(error), _) | (_, Err(error)) => return invalid_policy(&error),
    };
    let now = SystemTime::now();
    let mut replay = Replay::new(&old, &new, now);
    let skipped_lines = match logs::read(&args.replay, |audit_record| replay.take(audit_record)) {
        Ok(skipped) => skipped,
        Err(why) => return invalid(why),
    };
    let replay = (!args.replay.is_empty()).then(|| Replayed {
        attempts: replay.attempts,
        skipped_lines,
        let_in: replay.impacts(true),
        cut_off: replay.impacts(false),
    });
    let diff = diff::compare(&old, &new, now);
    let report = Report { changed: !diff.is_empty(), diff, replay };
    match args.format {
        Format::Text => print(report.text()),
        Format::Markdown => print(report.markdown()),
        Format::Json => print(serde_json::json!(report)),
    }
    if report.changed { Status::Finding } else { Status::Success }
}
