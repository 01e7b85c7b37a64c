//! Writes lines on a thread of its own, so that a slow or broken file holds up no request.

use std::fs::File;
use std::io::{
    ErrorKind, Seek, Write, {self},
};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use parking_lot::{Condvar, Mutex};
use prometheus::IntCounter;

/// Some 30,000 lines. Beyond it they are dropped, and counted.
const MAX_QUEUED_BYTES: usize = 8 << 20;
/// Lines gather for this long after a write, so that under load one call carries many.
const BATCH_PAUSE: Duration = Duration::from_millis(5);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// A write that takes this long has a reader that has stopped.
const STALL: Duration = Duration::from_secs(1);

pub struct LogWriter(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    has_work: Condvar,
    is_urgent: Condvar,
    is_drained: Condvar,
    dropped: IntCounter,
}

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    /// Lines lost that no line has yet owned up to.
    unreported: u64,
    next_file: Option<File>,
    writing_since: Option<Instant>,
    is_flushing: bool,
}

struct Writer {
    file: File,
    /// The end of a line whose start is written and cannot be taken back.
    owed: Vec<u8>,
}

impl LogWriter {
    /// `report_loss` writes the line that says how many others were lost.
    pub fn start(
        file: File,
        dropped: IntCounter,
        report_loss: impl Fn(u64, &mut Vec<u8>) + Send + 'static,
    ) -> io::Result<Self> {
        let (queue, has_work, is_urgent, is_drained) = Default::default();
        let shared = Arc::new(Shared { queue, has_work, is_urgent, is_drained, dropped });
        let handle = Self(shared.clone());
        let writer = Writer { file, owed: Vec::new() };
        thread::Builder::new().name("spool".into()).spawn(move || {
            let _ = catch_unwind(AssertUnwindSafe(|| shared.run(writer, report_loss)));
            // Only a panic gets here, and a proxy must not go on with nobody writing its log.
            std::process::exit(1)
        })?;
        Ok(handle)
    }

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

    pub fn count_lost(&self, lines: u64) {
        self.0.queue.lock().unreported += lines;
        self.0.dropped.inc_by(lines);
    }

    /// Whether lines are being lost, or are not moving.
    pub fn is_failing(&self) -> bool {
        let queue = self.0.queue.lock();
        queue.unreported > 0 || queue.writing_since.is_some_and(|since| since.elapsed() > STALL)
    }

    pub fn switch_to(&self, file: File) {
        self.0.queue.lock().next_file = Some(file);
        self.0.has_work.notify_one();
    }

    pub fn flush(&self, timeout: Duration) {
        let is_busy = |queue: &mut Queue| queue.writing_since.is_some() || !queue.bytes.is_empty();
        let mut queue = self.0.queue.lock();
        queue.is_flushing = true;
        self.0.is_urgent.notify_one();
        self.0.is_drained.wait_while_for(&mut queue, is_busy, timeout);
        queue.is_flushing = false;
    }
}

impl Shared {
    fn run(&self, mut writer: Writer, report_loss: impl Fn(u64, &mut Vec<u8>)) {
        let mut batch = Vec::new();
        loop {
            let mut reported = self.take(&mut batch, &mut writer);
            if reported > 0 {
                let mut report = Vec::new();
                report_loss(reported, &mut report);
                if writer.write(&report) > 0 {
                    reported = 0;
                }
            }
            let lost = writer.write(&batch);
            self.dropped.inc_by(lost);
            batch.clear();
            batch.shrink_to(MAX_QUEUED_BYTES / 32);

            let mut queue = self.queue.lock();
            queue.unreported = queue.unreported - reported + lost;
            queue.writing_since = None;
            self.is_drained.notify_all();
            self.is_urgent.wait_while_for(&mut queue, |queue| !queue.is_flushing, BATCH_PAUSE);
        }
    }

    /// Waits for work, and returns the number of lost lines to report with it.
    fn take(&self, batch: &mut Vec<u8>, writer: &mut Writer) -> u64 {
        let mut queue = self.queue.lock();
        let is_idle = |queue: &mut Queue| queue.bytes.is_empty() && queue.next_file.is_none();
        if queue.unreported == 0 {
            self.has_work.wait_while(&mut queue, is_idle);
        } else {
            self.has_work.wait_while_for(&mut queue, is_idle, RETRY_PAUSE);
        }
        if let Some(file) = queue.next_file.take() {
            *writer = Writer { file, owed: Vec::new() };
        }
        mem::swap(&mut queue.bytes, batch);
        queue.writing_since = Some(Instant::now());
        queue.unreported
    }
}

impl Writer {
    /// Writes whole lines, and returns how many were lost.
    fn write(&mut self, lines: &[u8]) -> u64 {
        let paid = write_until_error(&mut self.file, &self.owed);
        self.owed.drain(..paid);
        let written =
            if self.owed.is_empty() { write_until_error(&mut self.file, lines) } else { 0 };
        let (done, mut rest) = lines.split_at(written);
        let torn = done.iter().rev().take_while(|&&byte| byte != b'\n').count();
        if torn > 0 && self.take_back(torn).is_err() {
            let end = rest.iter().position(|&byte| byte == b'\n').map_or(0, |at| at + 1);
            self.owed.extend(&rest[..end]);
            rest = &rest[end..];
        }
        rest.iter().filter(|&&byte| byte == b'\n').count() as u64
    }

    fn take_back(&mut self, count: usize) -> io::Result<()> {
        let end = self.file.seek(io::SeekFrom::Current(-(count as i64)))?;
        self.file.set_len(end)
    }
}

fn write_until_error(file: &mut File, bytes: &[u8]) -> usize {
    let mut written = 0;
    while written < bytes.len() {
        match file.write(&bytes[written..]) {
            Ok(count @ 1..) => written += count,
            // Whoever shares standard output may have made it non-blocking.
            Err(error) if error.kind() == ErrorKind::WouldBlock => thread::sleep(BATCH_PAUSE),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            _ => break,
        }
    }
    written
}
