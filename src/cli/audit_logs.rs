//! Opens and streams the audit logs that `learn` and `diff --replay` are given.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use super::output::pluralize;
use crate::review::AuditRecord;
use crate::telemetry::{LineCounts, console, read_log};

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("cannot read {}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error(
        "{} is not an audit log. If it is compressed, decompress it into a pipe and give `-` as \
         the file name",
        path.display()
    )]
    NotAnAuditLog { path: PathBuf },
}

/// Calls `on_record` for each record in the logs, and warns of what the logs lack. Returns
/// the counts of all logs together. The path `-` means standard input.
pub fn read(
    paths: &[PathBuf],
    mut on_record: impl FnMut(&AuditRecord<'_>),
) -> Result<LineCounts, ReadError> {
    let mut total = LineCounts::default();
    for path in paths {
        let mut counts = LineCounts::default();
        let result = if path == Path::new("-") {
            read_log(io::stdin().lock(), &mut counts, &mut on_record)
        } else {
            File::open(path)
                .and_then(|file| read_log(BufReader::new(file), &mut counts, &mut on_record))
        };
        result.map_err(|source| ReadError::Io { path: path.clone(), source })?;
        // A single bad line may be the first line of a real log, still being written.
        if counts.read == 0 && counts.skipped > 1 {
            return Err(ReadError::NotAnAuditLog { path: path.clone() });
        }
        for (count, verb, noun, explanation) in [
            (counts.skipped, "skipped", "line", "incomplete, or not in the audit log's format"),
            (counts.summarized, "left out", "denial", "`deny_summary` lines have only their count"),
            (counts.dropped, "lacks", "line", "`dropped` lines say that the proxy lost them"),
        ] {
            if count > 0 {
                let amount = pluralize(count as usize, noun);
                console::warn(format_args!("{}: {verb} {amount} ({explanation})", path.display()));
            }
        }
        total.add(&counts);
    }
    Ok(total)
}
