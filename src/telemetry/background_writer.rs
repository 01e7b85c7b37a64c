//! Writes lines on a separate thread, so that a slow or broken file never delays a request.
//!
//! The queue is bounded. Lines that do not fit in it, or that cannot be written, are dropped and
//! counted, and the count is written when the file works again. The audit log and the console each
//! have one writer.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use parking_lot::{Condvar, Mutex};
use prometheus::IntCounter;

/// The size of the queue, which is about 30,000 audit lines.
const MAX_QUEUED_BYTES: usize = 8 << 20;
/// The thread waits this long after a write, so that under load one system call writes many lines.
const BATCH_INTERVAL: Duration = Duration::from_millis(5);
/// The interval at which an idle thread tries again to report lost lines.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// A write that takes this long counts as stalled, as on a pipe that nobody reads.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);

pub struct BackgroundWriter(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    /// Wakes the thread when there are lines to write or a new file to switch to.
    has_work: Condvar,
    /// Ends the thread's wait between batches.
    flush_requested: Condvar,
    /// Wakes `flush` after each batch.
    batch_written: Condvar,
    dropped: IntCounter,
}

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    /// The number of lost lines that have not been reported in the file yet.
    unreported: u64,
    /// The file to use from the next batch on, after a rotation.
    next_file: Option<File>,
    writing_since: Option<Instant>,
    is_flushing: bool,
}

/// Writes to a file so that a failed write never leaves part of a line before another line.
struct LineFile {
    file: File,
    /// The rest of a partly written line that could not be truncated, as on a pipe.
    unfinished_line: Vec<u8>,
}

impl BackgroundWriter {
    /// Starts the thread. `report_loss` formats the line that says how many others were lost.
    pub fn start(
        file: File,
        dropped: IntCounter,
        report_loss: impl Fn(u64, &mut Vec<u8>) + Send + 'static,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            queue: Mutex::default(),
            has_work: Condvar::new(),
            flush_requested: Condvar::new(),
            batch_written: Condvar::new(),
            dropped,
        });
        let handle = Self(shared.clone());
        let writer = LineFile { file, unfinished_line: Vec::new() };
        thread::Builder::new().name("log-writer".into()).spawn(move || {
            let _ = catch_unwind(AssertUnwindSafe(|| shared.run(writer, report_loss)));
            // `run` ends only by a panic, and the proxy must not keep running without its log.
            std::process::exit(1)
        })?;
        Ok(handle)
    }

    /// Queues text that ends in a newline, or drops it if the queue is full.
    pub fn push(&self, line: &[u8]) {
        let mut queue = self.0.queue.lock();
        if queue.bytes.len() + line.len() > MAX_QUEUED_BYTES {
            queue.unreported += 1;
            self.0.dropped.inc();
        } else {
            queue.bytes.extend_from_slice(line);
            self.0.has_work.notify_one();
        }
    }

    /// Counts lines that were lost before they reached the queue.
    pub fn count_lost(&self, lines: u64) {
        self.0.queue.lock().unreported += lines;
        self.0.dropped.inc_by(lines);
    }

    /// Returns whether lines are being lost, or a write has stalled.
    pub fn is_failing(&self) -> bool {
        let queue = self.0.queue.lock();
        queue.unreported > 0
            || queue.writing_since.is_some_and(|since| since.elapsed() > STALL_TIMEOUT)
    }

    pub fn switch_to(&self, file: File) {
        self.0.queue.lock().next_file = Some(file);
        self.0.has_work.notify_one();
    }

    /// Waits until the queue is written, or the timeout passes.
    pub fn flush(&self, timeout: Duration) {
        let is_busy = |queue: &mut Queue| queue.writing_since.is_some() || !queue.bytes.is_empty();
        let mut queue = self.0.queue.lock();
        queue.is_flushing = true;
        self.0.flush_requested.notify_one();
        self.0.batch_written.wait_while_for(&mut queue, is_busy, timeout);
        queue.is_flushing = false;
    }
}

impl Shared {
    fn run(&self, mut writer: LineFile, report_loss: impl Fn(u64, &mut Vec<u8>)) {
        let mut batch = Vec::new();
        loop {
            let mut reported = self.next_batch(&mut batch, &mut writer);
            if reported > 0 {
                let mut report = Vec::new();
                report_loss(reported, &mut report);
                let is_report_lost = writer.write(&report) > 0;
                if is_report_lost {
                    reported = 0;
                }
            }
            let lost = writer.write(&batch);
            self.dropped.inc_by(lost);
            batch.clear();
            // A burst must not keep a large buffer allocated.
            batch.shrink_to(MAX_QUEUED_BYTES / 32);

            let mut queue = self.queue.lock();
            queue.unreported = queue.unreported - reported + lost;
            queue.writing_since = None;
            self.batch_written.notify_all();
            self.flush_requested.wait_while_for(
                &mut queue,
                |queue| !queue.is_flushing,
                BATCH_INTERVAL,
            );
        }
    }

    /// Waits for work and moves the queue into `batch`. Returns the number of lost lines to report.
    fn next_batch(&self, batch: &mut Vec<u8>, writer: &mut LineFile) -> u64 {
        let mut queue = self.queue.lock();
        let is_idle = |queue: &mut Queue| queue.bytes.is_empty() && queue.next_file.is_none();
        if queue.unreported == 0 {
            self.has_work.wait_while(&mut queue, is_idle);
        } else {
            self.has_work.wait_while_for(&mut queue, is_idle, RETRY_INTERVAL);
        }
        if let Some(file) = queue.next_file.take() {
            *writer = LineFile { file, unfinished_line: Vec::new() };
        }
        mem::swap(&mut queue.bytes, batch);
        queue.writing_since = Some(Instant::now());
        queue.unreported
    }
}

impl LineFile {
    /// Writes whole lines, and returns how many were lost.
    fn write(&mut self, lines: &[u8]) -> u64 {
        let finished = write_until_error(&mut self.file, &self.unfinished_line);
        self.unfinished_line.drain(..finished);
        let written = if self.unfinished_line.is_empty() {
            write_until_error(&mut self.file, lines)
        } else {
            0
        };
        let (done, mut rest) = lines.split_at(written);
        let partial_len = done.iter().rev().take_while(|&&byte| byte != b'\n').count();
        if partial_len > 0 && self.truncate_by(partial_len).is_err() {
            let end = rest.iter().position(|&byte| byte == b'\n').map_or(0, |index| index + 1);
            self.unfinished_line.extend(&rest[..end]);
            rest = &rest[end..];
        }
        rest.iter().filter(|&&byte| byte == b'\n').count() as u64
    }

    /// Removes the last `count` bytes from the file.
    fn truncate_by(&mut self, count: usize) -> io::Result<()> {
        let end = self.file.seek(io::SeekFrom::Current(-(count as i64)))?;
        self.file.set_len(end)
    }
}

/// Returns the number of bytes that were written.
fn write_until_error(file: &mut File, bytes: &[u8]) -> usize {
    let mut written = 0;
    while written < bytes.len() {
        match file.write(&bytes[written..]) {
            Ok(count @ 1..) => written += count,
            // Another process that shares standard output may have made it non-blocking.
            Err(error) if error.kind() == ErrorKind::WouldBlock => thread::sleep(BATCH_INTERVAL),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            _ => break,
        }
    }
    written
}
