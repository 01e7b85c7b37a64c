//! The audit logs that `learn` and `diff --replay` are given.

use std::fs::File;
use std::io::{
    BufReader, {self},
};
use std::path::{Path, PathBuf};

use super::counted;
use crate::review::AuditRecord;
use crate::telemetry::{LineCounts, console, read_log};

/// Streams the logs, of which `-` is standard input, and says how many lines were skipped.
pub fn read(paths: &[PathBuf], mut take: impl FnMut(&AuditRecord<'_>)) -> Result<u64, String> {
    let mut skipped = 0;
    for path in paths {
        let (mut counts, name) = (LineCounts::default(), path.display());
        let read = if path == Path::new("-") {
            read_log(io::stdin().lock(), &mut counts, &mut take)
        } else {
            File::open(path).and_then(|file| read_log(BufReader::new(file), &mut counts, &mut take))
        };
        read.map_err(|error| format!("cannot read {name}: {error}"))?;
        if counts.read == 0 && counts.skipped > 1 {
            return Err(format!(
                "{name} holds no line of an audit log: if it is compressed, pipe it in and give `-`"
            ));
        } else if counts.skipped > 0 {
            console::warn(format_args!(
                "{name}: skipped {}, torn or foreign",
                counted(counts.skipped as usize, "line")
            ));
        }
        skipped += counts.skipped;
    }
    Ok(skipped)
}
