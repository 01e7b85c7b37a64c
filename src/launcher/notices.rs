//! Tells the user of each denial once, with the flag that would permit it.

use std::collections::HashSet;

use parking_lot::Mutex;
use rustix::termios::{LocalModes, tcgetattr};

use crate::model::{Host, Reason};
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
        let Event::Deny { subject, reason, detail, .. } = event else { return };
        let notice = match (subject.destination(), detail) {
            (Some(destination), None) => describe(subject, &destination, *reason),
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

fn describe(subject: &Subject<'_>, destination: &str, reason: Reason) -> String {
    let is_name = matches!(subject.host, Some(Host::Name(_)));
    let map = |more: &str| format!("to permit it: --allow '{{host: \"{destination}\", {more}}}'");
    let remedy = match (reason, subject.address) {
        _ if subject.transport.is_some() => "UDP never leaves the sandbox".into(),
        (Reason::PrivateAddress, Some(address)) if is_name => {
            map(&format!("networks: \"{address}\""))
        }
        (
            Reason::NotListed | Reason::PortNotAllowed | Reason::Expired | Reason::PrivateAddress,
            _,
        ) => {
            let quote = if destination.starts_with('[') { "'" } else { "" };
            let ports =
                if subject.port.is_none() { " (add :PORT unless it is 80 or 443)" } else { "" };
            format!("to permit it: --allow {quote}{destination}{quote}{ports}")
        }
        (Reason::ProtocolMismatch, _) => map("protocol: tcp"),
        (Reason::MethodNotAllowed | Reason::PathNotAllowed, _) => {
            let request =
                printable(&[subject.method, subject.path].map(Option::unwrap_or_default).join(" "));
            format!("no rule's `methods` and `paths` hold {request}")
        }
        (Reason::DenyRule, _) => "a deny rule in the policy wins over any --allow".into(),
        (Reason::SniMismatch | Reason::HostMismatch, _) => {
            "the connection named another host".into()
        }
        _ => "no --allow permits it".into(),
    };
    format!("denied {destination} ({reason}); {remedy}")
}
