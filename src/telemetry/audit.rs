//! The audit log: JSON lines, or readable ones on a terminal.

use std::cell::RefCell;
use std::fs::{File, OpenOptions};
use std::io::{
    IsTerminal, Write, {self},
};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use prometheus::IntCounter;

use super::event::{Event, EventId, LogLine};
use super::log_writer::LogWriter;
use super::terminal;

/// Sees each event as it is recorded. It must not block.
pub type EventObserver = Arc<dyn Fn(&Event<'_>) + Send + Sync>;

pub struct AuditLog {
    log: Option<Log>,
    observer: Option<EventObserver>,
}

struct Log {
    writer: LogWriter,
    format: Format,
    /// None for standard output.
    path: Option<PathBuf>,
}

#[derive(Clone, Copy)]
enum Format {
    Json,
    Terminal { is_coloured: bool },
}

impl AuditLog {
    /// Appends to a file, or writes to standard output if the path is `-`.
    pub fn open(
        path: Option<&Path>,
        observer: Option<EventObserver>,
        dropped: &IntCounter,
    ) -> io::Result<Self> {
        Ok(Self { log: path.map(|path| Log::open(path, dropped.clone())).transpose()?, observer })
    }

    /// Queues one line. It never waits for the disk.
    pub fn record(&self, event: Event<'_>) -> EventId {
        thread_local!(static TEXT: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        let line = LogLine::new(event);
        if let Some(log) = &self.log {
            TEXT.with_borrow_mut(|text| {
                text.clear();
                log.format.write(text, &line);
                log.writer.push(text);
            });
        }
        if let Some(observer) = &self.observer {
            observer(&line.event);
        }
        line.id
    }

    /// Owns up to events that never got as far as being recorded.
    pub fn missed(&self, count: u64) {
        if let Some(log) = &self.log {
            log.writer.count_lost(count);
        }
    }

    pub fn is_failing(&self) -> bool {
        self.log.as_ref().is_some_and(|log| log.writer.is_failing())
    }

    /// Follows a rotation. On an error, lines go on to the file that is open.
    pub fn reopen(&self) -> io::Result<()> {
        if let Some(Log { writer, path: Some(path), .. }) = &self.log {
            // Opening a pipe that has no reader would wait for one.
            writer.switch_to(open(path, libc::O_NONBLOCK)?);
        }
        Ok(())
    }

    /// Waits until all lines are written, or patience runs out.
    pub fn flush(&self, timeout: Duration) {
        if let Some(log) = &self.log {
            log.writer.flush(timeout);
        }
    }
}

impl Log {
    fn open(path: &Path, dropped: IntCounter) -> io::Result<Self> {
        let path = (path != Path::new("-")).then(|| path.to_owned());
        let file = match &path {
            Some(path) => append_to(path)?,
            None => io::stdout().as_fd().try_clone_to_owned()?.into(),
        };
        let format = if file.is_terminal() {
            let colour = anstream::AutoStream::choice(&file);
            Format::Terminal { is_coloured: colour != anstream::ColorChoice::Never }
        } else {
            Format::Json
        };
        let writer = LogWriter::start(file, dropped, move |lines, out| {
            format.write(out, &LogLine::new(Event::Dropped { lines }));
        })?;
        Ok(Self { writer, format, path })
    }
}

impl Format {
    fn write(self, out: &mut Vec<u8>, line: &LogLine<'_>) {
        // Writing to memory does not fail, and every field serialises.
        let _ = match self {
            Self::Json => serde_json::to_writer(&mut *out, line)
                .map_err(io::Error::from)
                .and_then(|()| writeln!(out)),
            Self::Terminal { is_coloured } => terminal::write(out, line, is_coloured),
        };
    }
}

/// Opens a log, and creates it if need be.
pub fn append_to(path: &Path) -> io::Result<File> {
    open(path, 0)
}

fn open(path: &Path, flags: i32) -> io::Result<File> {
    let mut file =
        OpenOptions::new().append(true).create(true).mode(0o640).custom_flags(flags).open(path)?;
    // A kill can leave half a line, which must not swallow the next one.
    if let Some(end) = file.metadata()?.len().checked_sub(1) {
        let mut last = [b'\n'];
        let _ = File::open(path).and_then(|file| file.read_exact_at(&mut last, end));
        if last != [b'\n'] {
            let _ = writeln!(file);
        }
    }
    Ok(file)
}
