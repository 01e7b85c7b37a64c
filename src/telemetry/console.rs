//! Diagnostics on standard error.

use std::fmt::Display;
use std::io::{
    Write, {self},
};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::time::Duration;

use anstream::{AutoStream, ColorChoice};
use anstyle::AnsiColor;
use prometheus::IntCounter;

use super::log_writer::LogWriter;

static SPOOL: OnceLock<LogWriter> = OnceLock::new();

/// From now on a thread does the writing, so that a reader that stops does not stop the proxy.
pub fn detach() {
    if let Some(writer) = start() {
        let _ = SPOOL.set(writer);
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

/// Writes text and a newline. Its colours are kept only for a terminal.
pub fn print(text: impl Display) {
    let mut text = format!("{text}\n");
    if AutoStream::choice(&io::stderr()) == ColorChoice::Never {
        text = anstream::adapter::strip_str(&text).to_string();
    }
    match SPOOL.get() {
        Some(writer) => writer.push(text.as_bytes()),
        None => drop(io::stderr().write_all(text.as_bytes())),
    }
}

/// Must be called before the process ends.
pub fn flush() {
    if let Some(writer) = SPOOL.get() {
        writer.flush(Duration::from_millis(500));
    }
}

fn start() -> Option<LogWriter> {
    let file = io::stderr().as_fd().try_clone_to_owned().ok()?.into();
    let dropped = IntCounter::new("dropped", "Diagnostics that were lost.").ok()?;
    let report =
        |count, out: &mut Vec<u8>| drop(writeln!(out, "sandgate: {count} lines were lost"));
    LogWriter::start(file, dropped, report).ok()
}
