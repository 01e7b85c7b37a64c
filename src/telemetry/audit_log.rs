//! Writes the audit log. Every request is logged by a call to `AuditLog::record`.
//!
//! `event` defines the lines. They are written by `json`, or by `terminal` in a readable form if the
//! output is a terminal. `reader` parses a JSON log, for the commands that learn from one.
//! `summary` counts the events that get no line of their own.

pub mod event;
pub mod git_fields;
mod json;
pub mod reader;
mod summary;
pub mod terminal;

use std::cell::RefCell;
use std::fs::{File, OpenOptions};
use std::hash::BuildHasher;
use std::io::{self, IsTerminal, Write};
use std::mem;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::quality::RandomState;
use parking_lot::Mutex;
use prometheus::IntCounter;

use self::event::{DenySummary, Event, EventId, LogLine, Subject};
use self::summary::{Summaries, Tally};
use super::background_writer::{BackgroundWriter, Reporter, Sender, exclusively};
use crate::model::Reason;

const FLUSH_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A callback that gets each event as it is recorded. It must not block.
pub type EventObserver = Arc<dyn Fn(&Event<'_>) + Send + Sync>;

pub struct AuditLog {
    output: Option<Output>,
    observer: Option<EventObserver>,
}

struct Output {
    writer: BackgroundWriter,
    format: Format,
    /// The path to reopen after a rotation, or `None` for standard output.
    path: Option<PathBuf>,
    summaries: Arc<Mutex<Summaries>>,
    hasher: RandomState,
    dropped: IntCounter,
}

struct LogReporter {
    format: Format,
    summaries: Arc<Mutex<Summaries>>,
}

#[derive(Clone, Copy)]
enum Format {
    Json,
    Terminal { is_coloured: bool },
}

impl AuditLog {
    /// Appends to a file, or writes to standard output if the path is `-`. With no path, events go
    /// only to the observer. `dropped` counts the lines that could not be written.
    pub fn open(
        path: Option<&Path>,
        observer: Option<EventObserver>,
        dropped: &IntCounter,
    ) -> io::Result<Self> {
        let output = path.map(|path| Output::open(path, dropped.clone())).transpose()?;
        Ok(Self { output, observer })
    }

    /// Queues one line, and returns its id. This never waits for the disk.
    ///
    /// If the line's sandbox has used its share of the queue, the event is counted in a summary.
    pub fn record(&self, event: Event<'_>) -> EventId {
        // Each thread reuses one buffer, to avoid an allocation for each line.
        thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        let line = LogLine::new(event);
        if let Some(output) = &self.output {
            BUFFER.with_borrow_mut(|buffer| {
                buffer.clear();
                output.format.write(buffer, &line);
                output.push(&line.event, buffer);
            });
        }
        if let Some(observer) = &self.observer {
            observer(&line.event);
        }
        line.id
    }

    /// Counts an event in its sandbox's next summary, and writes no line for it.
    pub fn summarize(&self, event: Event<'_>) -> EventId {
        if let (Some(output), Some(Subject { sandbox, profile, .. })) =
            (&self.output, event.subject())
        {
            output.tally(sandbox, profile, |tally| tally.add(&event));
        }
        if let Some(observer) = &self.observer {
            observer(&event);
        }
        EventId::random()
    }

    /// Counts denials of which only the number is known in the sandbox's next summary.
    pub fn summarize_unseen(&self, sandbox: &str, profile: &str, reason: Reason, count: u64) {
        if let Some(output) = &self.output {
            output.tally(sandbox, profile, |tally| tally.add_denials(reason, count));
        }
        if let Some(observer) = &self.observer {
            let reasons = [(reason, count)].into();
            let summary = DenySummary { sandbox, profile, count, reasons, ..Default::default() };
            observer(&Event::DenySummary(&summary));
        }
    }

    /// Returns whether the sandbox's lines about allowed traffic are about to be dropped, because
    /// it causes them faster than they can be written.
    pub fn is_backlogged(&self, sandbox: &str) -> bool {
        (self.output.as_ref())
            .is_some_and(|output| output.writer.is_backlogged(output.hasher.hash_one(sandbox)))
    }

    /// Returns whether the file cannot be written, or a write has stalled.
    pub fn is_failing(&self) -> bool {
        self.output.as_ref().is_some_and(|output| output.writer.is_failing())
    }

    /// Opens the path again after a rotation. If that fails, lines still go to the old file.
    pub fn reopen(&self) -> io::Result<()> {
        if let Some(Output { writer, path: Some(path), .. }) = &self.output {
            // Opening a pipe that has no reader would wait for one.
            writer.switch_to(open_with_flags(path, libc::O_NONBLOCK)?);
        }
        Ok(())
    }

    /// Waits until all lines and summaries are written, or the timeout passes. Returns whether they were.
    pub fn flush(&self, timeout: Duration) -> bool {
        self.output.as_ref().is_none_or(|output| output.writer.flush(timeout))
    }

    /// Like `flush`, but gives up before the timeout if the reader has stopped.
    pub fn flush_while_read(&self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        while !self.flush(FLUSH_CHECK_INTERVAL) {
            if self.is_failing() || Instant::now() >= deadline {
                return false;
            }
        }
        true
    }
}

impl Output {
    fn open(path: &Path, dropped: IntCounter) -> io::Result<Self> {
        let path = (path != Path::new("-")).then(|| path.to_owned());
        let file = match &path {
            Some(path) => open_log_file(path)?,
            None => io::stdout().as_fd().try_clone_to_owned()?.into(),
        };
        let format = if file.is_terminal() {
            let colour = anstream::AutoStream::choice(&file);
            Format::Terminal { is_coloured: colour != anstream::ColorChoice::Never }
        } else {
            Format::Json
        };
        let summaries = Arc::<Mutex<Summaries>>::default();
        let reporter = LogReporter { format, summaries: summaries.clone() };
        let writer = BackgroundWriter::start(file, dropped.clone(), reporter)?;
        Ok(Self { writer, format, path, summaries, hasher: RandomState::default(), dropped })
    }

    fn push(&self, event: &Event<'_>, line: &[u8]) {
        let Some((sandbox, profile)) = event.caused_by() else {
            if !self.writer.push(Sender::Proxy, line) {
                self.writer.count_lost(1);
            }
            return;
        };
        let key = self.hasher.hash_one(sandbox);
        let sender = if event.is_refusal() { Sender::Refusals(key) } else { Sender::Traffic(key) };
        if !self.writer.push(sender, line) {
            self.tally(sandbox, profile, |tally| tally.add(event));
            if !event.is_refusal() {
                self.dropped.inc();
            }
        }
    }

    fn tally(&self, sandbox: &str, profile: &str, add: impl FnOnce(&mut Tally)) {
        let mut summaries = self.summaries.lock();
        if summaries.is_empty() {
            self.writer.request_summary();
        }
        add(summaries.tally(sandbox, profile));
    }
}

impl LogReporter {
    fn line(&self, event: Event<'_>) -> Vec<u8> {
        let mut line = Vec::new();
        self.format.write(&mut line, &LogLine::new(event));
        line
    }
}

impl Reporter for LogReporter {
    fn loss_line(&self, lines: u64) -> Vec<u8> {
        self.line(Event::Dropped { lines, sandbox: None, profile: None })
    }

    fn write_summaries(&self, write: &mut dyn FnMut(&[u8]) -> bool) -> bool {
        // The lock is not held during a write, which can block.
        let mut taken = mem::take(&mut *self.summaries.lock());
        taken.write(|event| write(&self.line(event)));
        let has_unwritten = !taken.is_empty();
        self.summaries.lock().merge(taken);
        has_unwritten
    }
}

impl Format {
    fn write(self, out: &mut Vec<u8>, line: &LogLine<'_>) {
        match self {
            Self::Json => json::write(out, line),
            // Writing to memory does not fail.
            Self::Terminal { is_coloured } => drop(terminal::write(out, line, is_coloured)),
        }
    }
}

/// Opens a log file for appending, and creates it if necessary.
pub fn open_log_file(path: &Path) -> io::Result<File> {
    open_with_flags(path, 0)
}

fn open_with_flags(path: &Path, flags: i32) -> io::Result<File> {
    let file =
        OpenOptions::new().append(true).create(true).mode(0o640).custom_flags(flags).open(path)?;
    // A process that was killed can leave half a line. A newline keeps the next line apart from it.
    if file.metadata()?.len() > 0
        && let Ok(reader) = File::open(path)
    {
        exclusively(&file, || {
            let end = file.metadata().map_or(0, |metadata| metadata.len().saturating_sub(1));
            let mut last = [b'\n'];
            let _ = reader.read_exact_at(&mut last, end);
            if last != [b'\n'] {
                let _ = writeln!(&file);
            }
        });
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::AsRawFd;
    use std::sync::mpsc;

    use serde_json::{Value, json};

    use super::*;
    use crate::model::Via;

    #[test]
    fn a_flush_ends_at_its_timeout_although_the_reader_makes_progress() {
        let (mut reader, writer) = io::pipe().unwrap();
        let path = PathBuf::from(format!("/proc/self/fd/{}", writer.as_raw_fd()));
        let dropped = IntCounter::new("dropped", "Lost lines.").unwrap();
        let log = AuditLog::open(Some(&path), None, &dropped).unwrap();
        for _ in 0..20_000 {
            log.record(Event::Dropped { lines: 1, sandbox: None, profile: None });
        }
        let (hurry, is_hurried) = mpsc::channel::<()>();
        std::thread::spawn(move || {
            while reader.read(&mut [0; 1024]).is_ok() {
                let _ = is_hurried.recv_timeout(Duration::from_millis(50));
            }
        });
        let (start, timeout) = (Instant::now(), Duration::from_millis(500));
        assert!(!log.flush_while_read(timeout) && start.elapsed() >= timeout);
        drop(hurry);
        assert!(log.flush_while_read(Duration::from_secs(60)));
    }

    #[test]
    fn searches_and_unseen_denials_are_in_the_summary_that_a_flush_writes() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let dropped = IntCounter::new("dropped", "Lost lines.").unwrap();
        let log = AuditLog::open(Some(file.path()), None, &dropped).unwrap();
        let subject = Subject {
            labels: None,
            via: Via::Dns,
            client: ([127, 0, 0, 1], 1).into(),
            sandbox: "job",
            profile: "build",
            host: None,
            port: None,
            transport: None,
            record_type: None,
            method: None,
            path: None,
            git: None,
            address: None,
            follows: None,
            revision: "r",
        };
        log.summarize(Event::DnsSearch { subject, reason: Reason::NotListed });
        log.summarize_unseen("job", "build", Reason::LimitExceeded, 1 << 40);
        log.flush(Duration::from_secs(10));

        let text = std::fs::read_to_string(file.path()).unwrap();
        let lines: Vec<Value> = text.lines().map(|line| line.parse().unwrap()).collect();
        let sum = |field| lines.iter().map(|line| line[field].as_u64().unwrap()).sum::<u64>();
        assert_eq!((sum("count"), sum("dns_searches")), (1 << 40, 1));
        assert_eq!(lines.last().unwrap()["reasons"], json!({"limit_exceeded": 1_u64 << 40}));
        assert!(!log.is_failing() && dropped.get() == 0);
    }
}
