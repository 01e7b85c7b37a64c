//! `sandgate diff` compares two policies with `review::diff`, and can replay audit logs against
//! both. `report` formats the result.

mod report;

use std::path::PathBuf;
use std::time::SystemTime;

use report::{ReplayReport, Report};

use super::audit_logs::{self, ReadError};
use super::output::{Status, invalid_input, invalid_policy, print};
use crate::control::source;
use crate::review::{Effect, Replay, diff};

/// Show what access a policy change opens and closes
///
/// This compares what the two policies allow, not their text, so moving or rewording a rule is not
/// a change. The exit status is 0 if access is the same, 1 if it differs, and 2 if an input is
/// invalid.
#[derive(clap::Args)]
pub struct Args {
    /// Policy before the change: a file, or a folder of policy files
    old: PathBuf,

    /// Policy after the change: a file, or a folder of policy files
    new: PathBuf,

    /// Also show which traffic in this audit log the change would affect. Use `-` for standard
    /// input. Can be repeated
    #[arg(long, value_name = "AUDIT")]
    replay: Vec<PathBuf>,

    /// Output format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    /// Tables for a terminal
    #[default]
    Text,
    /// A comment to post on a pull request
    Markdown,
    /// One JSON object, for scripts
    Json,
}

pub fn run(args: &Args) -> Status {
    let (old, new) = match (source::load(&args.old), source::load(&args.new)) {
        (Ok(old), Ok(new)) => (old, new),
        (Err(error), _) | (_, Err(error)) => return invalid_policy(&error),
    };
    let now = SystemTime::now();
    let replay = match replay_logs(&args.replay, Replay::new(&old, &new, now)) {
        Ok(replay) => replay,
        Err(error) => return invalid_input(error),
    };
    let diff = diff::compare(&old, &new, now);
    let report = Report { changed: !diff.is_empty(), diff, replay };
    match args.format {
        Format::Text => print(report.to_text()),
        Format::Markdown => print(report.to_markdown()),
        Format::Json => print(serde_json::json!(report)),
    }
    if report.changed { Status::Failure } else { Status::Success }
}

fn replay_logs(logs: &[PathBuf], mut replay: Replay) -> Result<Option<ReplayReport>, ReadError> {
    if logs.is_empty() {
        return Ok(None);
    }
    let counts = audit_logs::read(logs, |record| replay.add_record(record))?;
    Ok(Some(ReplayReport {
        attempts: replay.attempts(),
        skipped_lines: counts.skipped,
        summarized_denials: counts.summarized,
        dropped_lines: counts.dropped,
        let_in_omitted: replay.omitted(Effect::NewlyAllowed),
        cut_off_omitted: replay.omitted(Effect::NewlyDenied),
        newly_allowed: replay.impacts(Effect::NewlyAllowed),
        newly_denied: replay.impacts(Effect::NewlyDenied),
    }))
}
