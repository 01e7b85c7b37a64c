//! The audit log as a person reads it: one aligned, coloured line for each event.

use std::io::{
    Write, {self},
};

use anstyle::{AnsiColor, Style};

use super::event::{Event, LogLine, PolicyChange, SandboxChange, Selftest, Subject};

pub fn write(out: &mut impl Write, line: &LogLine<'_>, is_coloured: bool) -> io::Result<()> {
    let paint = |style: Style| if is_coloured { style } else { Style::new() };
    let (word, colour, text) = describe(&line.event);
    let (dim, strong) = (paint(Style::new().dimmed()), paint(colour.on_default().bold()));
    let time = line.time.to_string();
    let clock = time.split_once('T').map_or(&*time, |(_, clock)| clock);
    writeln!(out, "{dim}{clock}{dim:#} {strong}{word:8}{strong:#} {}", printable(text.trim_end()))
}

fn describe(event: &Event<'_>) -> (&'static str, AnsiColor, String) {
    use AnsiColor::{Blue, BrightBlack, Green, Magenta, Red, Yellow};
    match event {
        Event::Allow { subject, rule } => ("allow", Green, columns(subject, &rule.to_string())),
        Event::Observe { subject, reason } => {
            ("observe", Yellow, columns(subject, reason.into_str()))
        }
        Event::Deny { subject, reason, detail: Some(flaw), .. } => {
            ("deny", Red, columns(subject, &format!("{reason}: {flaw}")))
        }
        Event::Deny { subject, reason, .. } => ("deny", Red, columns(subject, reason.into_str())),
        Event::DnsSearch { subject, reason } => {
            ("search", BrightBlack, columns(subject, reason.into_str()))
        }
        Event::Error { subject, reason } => ("error", Magenta, columns(subject, reason.into_str())),
        Event::Close { subject, reason, bytes_up, bytes_down, duration_ms } => {
            let outcome =
                format!("{reason}, {bytes_up} B up, {bytes_down} B down, {duration_ms} ms");
            ("close", BrightBlack, columns(subject, &outcome))
        }
        Event::Policy(PolicyChange { error: Some(error), in_force, .. }) => {
            ("policy", Red, format!("rejected, {in_force} stays in force: {error}"))
        }
        Event::Policy(change) => ("policy", Blue, format!("applied {}", change.in_force)),
        Event::Selftest(test) => {
            ("selftest", if test.failed.is_empty() { Blue } else { Red }, selftest(test))
        }
        Event::Sandbox(SandboxChange { sandbox, profile, result, error, .. }) => {
            let text =
                format!("{sandbox:15} {profile:10} {result:11} {}", error.unwrap_or_default());
            ("sandbox", if error.is_some() { Red } else { Blue }, text)
        }
        Event::Firewall { result, detail: None } => ("firewall", Blue, result.to_string()),
        Event::Firewall { result, detail: Some(detail) } => {
            ("firewall", Red, format!("{result}: {detail}"))
        }
        Event::Dropped { lines } => ("dropped", Red, format!("{lines} lines were lost")),
    }
}

fn columns(subject: &Subject<'_>, outcome: &str) -> String {
    let Subject { sandbox, profile, via, .. } = subject;
    let target = subject.destination().unwrap_or("-".into());
    let (method, path) = (subject.method.unwrap_or_default(), subject.path.unwrap_or_default());
    format!("{sandbox:15} {profile:10} {via:11} {target:32} {outcome:16} {method} {path}")
}

fn selftest(test: &Selftest) -> String {
    let Selftest { result, stage, revision, probes, failed, not_enforcing } = test;
    let mut text = format!("{result}: {probes} probes of {revision} ({stage})");
    if !not_enforcing.is_empty() {
        text += &format!("; not enforcing: {}", not_enforcing.join(", "));
    }
    failed.iter().fold(text, |text, failure| text + "; " + failure)
}

/// A sandbox chooses parts of a line, and must not get to drive the terminal with them.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for symbol in text.chars() {
        match symbol {
            ' '..='~' => shown.push(symbol),
            _ => shown.extend(symbol.escape_default()),
        }
    }
    shown
}
