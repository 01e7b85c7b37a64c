//! Prints each distinct denial once on standard error, with the flag that would allow the request.
//!
//! The proxy passes every audit event here, whether or not there is an audit log.

use std::collections::HashSet;

use parking_lot::Mutex;
use rustix::termios::{LocalModes, tcgetattr};

use crate::model::{Host, Reason, Target};
use crate::policy::{Advice, Rule};
use crate::telemetry::{Event, Subject, console, printable};

/// The command chooses the hosts, so without a limit it could fill the memory and the screen.
const MAX_NOTICES: usize = 200;

#[derive(Default)]
pub struct DenialNotices(Mutex<State>);

#[derive(Default)]
struct State {
    /// Every notice so far, for recognising duplicates.
    seen: HashSet<String>,
    /// The notices that have not been printed yet.
    pending: Vec<String>,
}

impl DenialNotices {
    /// Prints a notice if the event is a new denial. While the terminal is in raw mode the notice
    /// is queued instead, because it would corrupt the display of a full-screen program.
    pub fn record(&self, event: &Event<'_>) {
        let notice = match event {
            Event::Deny { subject, reason, rule, detail, .. } => match (subject.host, detail) {
                (_, Some(detail)) => format!("denied a request ({reason}): {detail}"),
                (Some(host), None) => describe_denial(subject, host, *reason, *rule),
                (None, None) => format!("denied a request ({reason})"),
            },
            // A denial past `denial_lines` still arrives as `Deny`, so this is only what was never read.
            Event::DenySummary(_) => {
                "dropped DNS queries or UDP datagrams that the command sent too fast (limit_exceeded)".into()
            }
            _ => return,
        };
        if self.enqueue(notice) && !is_terminal_raw() {
            self.flush();
        }
    }

    /// Prints the queued notices.
    pub fn flush(&self) {
        self.0.lock().pending.drain(..).for_each(console::note);
    }

    /// Returns false if the notice was dropped, as a duplicate or because of the limit.
    fn enqueue(&self, notice: String) -> bool {
        let mut state = self.0.lock();
        if state.seen.len() > MAX_NOTICES || !state.seen.insert(notice.clone()) {
            return false;
        }
        if state.seen.len() > MAX_NOTICES {
            state
                .pending
                .push("further denials are not shown; use --audit-log to record them".into());
        } else {
            state.pending.push(notice);
        }
        true
    }
}

fn is_terminal_raw() -> bool {
    tcgetattr(std::io::stderr())
        .is_ok_and(|terminal| !terminal.local_modes.contains(LocalModes::ICANON))
}

fn describe_denial(
    subject: &Subject<'_>,
    host: &Host,
    reason: Reason,
    rule: Option<&Rule>,
) -> String {
    let target = Target { host: host.clone(), port: subject.port.unwrap_or_default() };
    let advice = Advice {
        reason,
        target: &target,
        has_port: subject.port.is_some(),
        profile: subject.profile,
        rule,
    };
    let request = [subject.method, subject.path].map(Option::unwrap_or_default).join(" ");
    // Only a UDP denial names its transport.
    let fix = match subject.transport {
        Some(_) => "UDP is always blocked, and no rule can allow it".into(),
        None => advice.flag_remedy(subject.address, &printable(&request)),
    };
    format!("denied {} ({reason}); {fix}", subject.destination().unwrap_or_default())
}
