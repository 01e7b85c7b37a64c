//! The line between a thread that follows a policy and the task that puts it in force.

use std::sync::mpsc::{
    RecvTimeoutError, {self},
};
use std::time::Duration;
use std::{io, mem, thread};

use tokio::sync::{mpsc as async_mpsc, oneshot};

use super::Loaded;
use crate::telemetry::PolicyChange;

type Waiter = oneshot::Sender<PolicyChange>;

pub struct Update {
    pub loaded: Loaded,
    /// Those who asked for it, and wait to hear what becomes of it.
    pub waiting: Vec<Waiter>,
}

pub type Updates = async_mpsc::Receiver<Update>;

/// Has the policy loaded now, changed or not.
#[derive(Clone)]
pub struct ReloadHandle(mpsc::Sender<Waiter>);

/// The following thread's end.
pub(super) struct UpdateSender {
    updates: async_mpsc::Sender<Update>,
    nudges: mpsc::Receiver<Waiter>,
    waiting: Vec<Waiter>,
}

impl ReloadHandle {
    pub fn send(&self) -> oneshot::Receiver<PolicyChange> {
        let (waiter, outcome) = oneshot::channel();
        let _ = self.0.send(waiter);
        outcome
    }
}

impl UpdateSender {
    pub fn spawn(
        follow: impl FnOnce(Self) + Send + 'static,
    ) -> io::Result<(Updates, ReloadHandle)> {
        let ((updates, receiver), (reload_handle, nudges)) =
            (async_mpsc::channel(1), mpsc::channel());
        let feed = Self { updates, nudges, waiting: Vec::new() };
        thread::Builder::new().name("follow".into()).spawn(move || follow(feed))?;
        Ok((receiver, ReloadHandle(reload_handle)))
    }

    /// Waits, and says whether a nudge cut that short. `None` means that the proxy has gone.
    pub fn pause(&mut self, length: Duration) -> Option<bool> {
        match self.nudges.recv_timeout(length) {
            Ok(waiter) => self.waiting.extend(self.nudges.try_iter().chain([waiter])),
            Err(RecvTimeoutError::Timeout) => return Some(false),
            Err(RecvTimeoutError::Disconnected) => return None,
        }
        Some(true)
    }

    /// Whether a nudge is still unanswered.
    pub fn is_awaited(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn send(&mut self, loaded: Loaded) {
        let _ =
            self.updates.blocking_send(Update { loaded, waiting: mem::take(&mut self.waiting) });
    }
}
