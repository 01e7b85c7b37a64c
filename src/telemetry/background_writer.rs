//! Writes lines on a separate thread, so that a slow or broken file never delays a request.
//!
//! The queue is bounded. Each [`Sender`] has a share of it, so none can take the room of another.
//! Lines that cannot be written are dropped and counted, and the count is written when the file
//! works again. The audit log and the console each have one writer.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use parking_lot::{Condvar, Mutex};
use prometheus::IntCounter;

use super::fair_share::FairShare;

/// The room for the proxy's own lines, which no traffic can use.
const MAX_OWN_BYTES: usize = 8 << 20;
/// A batch is written in parts of about this size, so that a slow reader does not look stalled.
const PART_BYTES: usize = 16 << 10;
/// A burst must not keep a buffer larger than this allocated.
const KEPT_BYTES: usize = 256 << 10;
/// The time between `request_summary` and the summary.
const SUMMARY_DELAY: Duration = Duration::from_secs(1);
/// The thread waits this long after a write, so that under load one system call writes many lines.
const BATCH_INTERVAL: Duration = Duration::from_millis(5);
/// The interval at which an idle thread tries again to report lost lines.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// A write that takes this long counts as stalled, as on a pipe that nobody reads.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);

pub struct BackgroundWriter(Arc<Shared>);

/// Whose share of the queue a line uses. The number is a hash that identifies a sandbox.
#[derive(Clone, Copy)]
pub enum Sender {
    Proxy,
    Traffic(u64),
    /// Refusals have their own room, so that a flood of them costs no line about allowed traffic.
    Refusals(u64),
}

/// The lines that the thread itself produces. They need no room in the queue.
pub trait Reporter: Send + 'static {
    /// Formats the line that says how many others were lost.
    fn loss_line(&self, count: u64) -> Vec<u8>;

    /// Passes each summary to `write`, which returns whether it was written. Returns whether any
    /// are left for the next time.
    fn write_summaries(&self, _write: &mut dyn FnMut(&[u8]) -> bool) -> bool {
        false
    }
}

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
    own_bytes: usize,
    traffic: FairShare,
    refusals: FairShare,
    summary_due: Option<Instant>,
    /// The number of lost lines that have not been reported in the file yet.
    unreported: u64,
    /// The file to use from the next batch on, after a rotation.
    next_file: Option<File>,
    /// When the current part of a batch was started.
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
    pub fn start(file: File, dropped: IntCounter, reporter: impl Reporter) -> io::Result<Self> {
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
            let _ = catch_unwind(AssertUnwindSafe(|| shared.run(writer, &reporter)));
            // `run` ends only by a panic, and the proxy must not keep running without its log.
            std::process::exit(1)
        })?;
        Ok(handle)
    }

    /// Queues text that ends in a newline. Returns false if the sender has used its share.
    #[must_use]
    pub fn push(&self, sender: Sender, line: &[u8]) -> bool {
        let mut queue = self.0.queue.lock();
        let has_room = match sender {
            Sender::Traffic(sandbox) => queue.traffic.try_add(sandbox, line.len()),
            Sender::Refusals(sandbox) => queue.refusals.try_add(sandbox, line.len()),
            Sender::Proxy if queue.own_bytes >= MAX_OWN_BYTES => false,
            Sender::Proxy => {
                queue.own_bytes += line.len();
                true
            }
        };
        if has_room {
            queue.bytes.extend_from_slice(line);
            self.0.has_work.notify_one();
        }
        has_room
    }

    /// Returns whether a sandbox has nearly used its share for lines about allowed traffic.
    pub fn is_backlogged(&self, sandbox: u64) -> bool {
        self.0.queue.lock().traffic.is_nearly_used(sandbox)
    }

    /// Makes the thread call [`Reporter::write_summaries`] in about a second, or at a flush.
    pub fn request_summary(&self) {
        self.0.request_summary();
    }

    /// Counts lines that were lost before they reached the queue.
    pub fn count_lost(&self, lines: u64) {
        self.0.count_lost(lines);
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

    /// Waits until the queue is written, or the timeout passes. Returns whether it was written.
    pub fn flush(&self, timeout: Duration) -> bool {
        let is_busy = |queue: &mut Queue| queue.writing_since.is_some() || queue.has_work();
        let mut queue = self.0.queue.lock();
        queue.is_flushing = true;
        queue.summary_due = queue.summary_due.map(|_| Instant::now());
        self.0.has_work.notify_one();
        self.0.flush_requested.notify_one();
        self.0.batch_written.wait_while_for(&mut queue, is_busy, timeout);
        queue.is_flushing = false;
        !is_busy(&mut queue)
    }
}

impl Queue {
    fn has_work(&self) -> bool {
        !self.bytes.is_empty() || self.next_file.is_some() || self.is_summary_due()
    }

    fn is_summary_due(&self) -> bool {
        self.summary_due.is_some_and(|due| due <= Instant::now())
    }
}

impl Shared {
    fn run(&self, mut writer: LineFile, reporter: &impl Reporter) {
        let mut batch = Vec::new();
        loop {
            let mut reported = self.next_batch(&mut batch, &mut writer);
            if reported > 0 && self.write(&mut writer, &reporter.loss_line(reported)) > 0 {
                reported = 0;
            }
            let mut rest = &batch[..];
            loop {
                let (part, later) = split_part(rest);
                let lost = self.write(&mut writer, part);
                if lost > 0 {
                    self.count_lost(lost);
                }
                self.write_summaries_if_due(&mut writer, reporter);
                rest = later;
                if rest.is_empty() {
                    break;
                }
            }
            batch.clear();
            batch.shrink_to(KEPT_BYTES);

            let mut queue = self.queue.lock();
            queue.unreported -= reported;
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
        let retry = Instant::now() + RETRY_INTERVAL;
        while !queue.has_work() {
            let retry = (queue.unreported > 0).then_some(retry);
            match retry.into_iter().chain(queue.summary_due).min() {
                None => self.has_work.wait(&mut queue),
                Some(deadline) if self.has_work.wait_until(&mut queue, deadline).timed_out() => {
                    break;
                }
                Some(_) => {}
            }
        }
        if let Some(file) = queue.next_file.take() {
            *writer = LineFile { file, unfinished_line: Vec::new() };
        }
        mem::swap(&mut queue.bytes, batch);
        queue.own_bytes = 0;
        queue.traffic.clear();
        queue.refusals.clear();
        queue.writing_since = Some(Instant::now());
        queue.unreported
    }

    /// Writes whole lines, and returns how many were lost.
    fn write(&self, writer: &mut LineFile, lines: &[u8]) -> u64 {
        let lost = writer.write(lines);
        self.queue.lock().writing_since = Some(Instant::now());
        lost
    }

    fn write_summaries_if_due(&self, writer: &mut LineFile, reporter: &impl Reporter) {
        let due = self.queue.lock().summary_due.take_if(|due| *due <= Instant::now());
        if due.is_none() {
            return;
        }
        if reporter.write_summaries(&mut |line| self.write(writer, line) == 0) {
            self.request_summary();
        }
        // The delay starts now, so that a slow reader still gets the queued lines too.
        let mut queue = self.queue.lock();
        if !queue.is_flushing {
            queue.summary_due = queue.summary_due.map(|_| Instant::now() + SUMMARY_DELAY);
        }
    }

    fn request_summary(&self) {
        self.queue.lock().summary_due.get_or_insert_with(|| Instant::now() + SUMMARY_DELAY);
        self.has_work.notify_one();
    }

    fn count_lost(&self, lines: u64) {
        self.queue.lock().unreported += lines;
        self.dropped.inc_by(lines);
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

/// Splits after the first line that ends beyond `PART_BYTES`.
fn split_part(lines: &[u8]) -> (&[u8], &[u8]) {
    let end = lines.get(PART_BYTES..).and_then(|rest| memchr::memchr(b'\n', rest));
    lines.split_at(end.map_or(lines.len(), |end| PART_BYTES + end + 1))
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
