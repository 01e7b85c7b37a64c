//! Prints notices, warnings and errors on standard error.
//!
//! Short commands write directly. A running proxy calls `write_in_background`, after which a thread writes.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::time::Duration;

use anstream::{AutoStream, ColorChoice};
use anstyle::AnsiColor;
use prometheus::IntCounter;

use super::background_writer::{BackgroundWriter, Reporter, Sender};

const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

static WRITER: OnceLock<BackgroundWriter> = OnceLock::new();

/// Moves all later writes to a thread, so that a stalled reader of standard error cannot block the
/// proxy. If the thread cannot be started, writes stay direct.
pub fn write_in_background() {
    if let Some(writer) = start_writer() {
        let _ = WRITER.set(writer);
    }
}

pub fn note(message: impl Display) {
    print(format_args!("sandgate: {message}"));
}

pub fn warn(message: impl Display) {
    let style = AnsiColor::Yellow.on_default().bold();
    print(format_args!("sandgate: {style}warning{style:#}: {message}"));
}

pub fn error(message: impl Display) {
    let style = AnsiColor::Red.on_default().bold();
    print(format_args!("sandgate: {style}error{style:#}: {message}"));
}

/// Writes text and a newline. Colours are kept only if standard error is a terminal.
pub fn print(text: impl Display) {
    let mut text = format!("{text}\n");
    if AutoStream::choice(&io::stderr()) == ColorChoice::Never {
        text = anstream::adapter::strip_str(&text).to_string();
    }
    match WRITER.get() {
        Some(writer) if writer.push(Sender::Proxy, text.as_bytes()) => {}
        Some(writer) => writer.count_lost(1),
        None => drop(io::stderr().write_all(text.as_bytes())),
    }
}

/// Waits briefly for queued lines to be written. Call this before the process exits.
pub fn flush() {
    if let Some(writer) = WRITER.get() {
        writer.flush(FLUSH_TIMEOUT);
    }
}

fn start_writer() -> Option<BackgroundWriter> {
    let file = io::stderr().as_fd().try_clone_to_owned().ok()?.into();
    // The writer requires a counter. This one is not registered, so it is never exported.
    let dropped = IntCounter::new("dropped", "Diagnostics that were lost.").ok()?;
    BackgroundWriter::start(file, dropped, LossReporter).ok()
}

struct LossReporter;

impl Reporter for LossReporter {
    fn loss_line(&self, count: u64) -> Vec<u8> {
        format!("sandgate: {count} lines could not be written to standard error\n").into()
    }
}
