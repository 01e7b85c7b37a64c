//! Tells the user of each denial once, with the flag that would permit it.

use std::collections::HashSet;

use parking_lot::Mutex;
use rustix::termios::{LocalModes, tcgetattr};

use crate::model::{Host, Reason, Target};
use crate::policy::{Advice, Rule};
use crate::telemetry::{Event, Subject, console, printable};

/// The sandbox chooses the names, and must not fill the memory or the screen with them.
const MAX_NOTICES: usize = 200;

#[derive(Default)]
pub struct Notices(Mutex<Board>);

#[derive(Default)]
struct Board {
    seen: HashSet<String>,
    held: Vec<String>,
}

impl Notices {
    pub fn take(&self, event: &Event<'_>) {
        let Event::Deny { subject, reason, rule, detail, .. } = event else { return };
        let notice = match (subject.host, detail) {
            (Some(host), None) => describe(subject, host, *reason, *rule),
            (_, flaw) => format!(
                "denied a request ({reason}): {}",
                flaw.map(|f| f.to_string()).unwrap_or_default()
            ),
        };
        let mut board = self.0.lock();
        if board.seen.len() > MAX_NOTICES || !board.seen.insert(notice.clone()) {
            return;
        }
        let is_last = board.seen.len() > MAX_NOTICES;
        board.held.push(if is_last {
            "more denials are not shown: use --audit-log".into()
        } else {
            notice
        });
        drop(board);
        // A line of ours would wreck the screen of a program that draws its own.
        let is_raw = tcgetattr(std::io::stderr())
            .is_ok_and(|terminal| !terminal.local_modes.contains(LocalModes::ICANON));
        if !is_raw {
            self.release();
        }
    }

    /// Shows what has been held back.
    pub fn release(&self) {
        self.0.lock().held.drain(..).for_each(console::note);
    }
}

fn describe(subject: &Subject<'_>, host: &Host, reason: Reason, rule: Option<&Rule>) -> String {
    let target = Target { host: host.clone(), port: subject.port.unwrap_or_default() };
    let advice = Advice {
        reason,
        target: &target,
        has_port: subject.port.is_some(),
        profile: subject.profile,
        rule,
    };
    let request = [subject.method, subject.path].map(Option::unwrap_or_default).join(" ");
    let remedy = match subject.transport {
        Some(_) => "UDP never leaves the sandbox".into(),
        None => advice.flag_remedy(subject.address, &printable(&request)),
    };
    format!("denied {} ({reason}); {remedy}", subject.destination().unwrap_or_default())
}
