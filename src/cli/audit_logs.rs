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

/// Calls `on_record` for each record in the logs, and returns the number of lines that were
/// skipped. The path `-` means standard input.
pub fn read(
    paths: &[PathBuf],
    mut on_record: impl FnMut(&AuditRecord<'_>),
) -> Result<u64, ReadError> {
    let mut skipped = 0;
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
        if counts.skipped > 0 {
            console::warn(format_args!(
                "{}: skipped {} (incomplete, or not in the audit log's format)",
                path.display(),
                pluralize(counts.skipped as usize, "line")
            ));
        }
        skipped += counts.skipped;
    }
    Ok(skipped)
}
