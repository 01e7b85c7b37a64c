//! Saves changes to the registrations, so that they survive a restart.
//!
//! One task does all the writing. Changes that arrive during a write share the next one, and a write
//! that fails is retried until it succeeds.

use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::IntGauge;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::state_file::{Changes, Record, StateFile};
use crate::control::blocking;
use crate::telemetry::console;

/// A write that takes longer than this counts as failed until it returns.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// The default value saves nothing and never fails, for a proxy without `--state-dir`.
#[derive(Default)]
pub struct Store {
    is_enabled: bool,
    queue: Mutex<Queue>,
    wake_writer: Notify,
    progress: watch::Sender<Progress>,
}

/// The position of a change in the order of all changes.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sequence(u64);

#[derive(Default)]
struct Queue {
    changes: Changes,
    last: Sequence,
    is_closing: bool,
}

#[derive(Default)]
struct Progress {
    saved: Sequence,
    /// The last change that the latest write failed to save, and why.
    failure: Option<(Sequence, SaveError)>,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot write {path}: {cause}")]
pub struct SaveError {
    path: Arc<Path>,
    cause: String,
}

impl Sequence {
    /// While a write hangs, every later change fails too.
    const ALL: Self = Self(u64::MAX);
}

impl Store {
    /// Starts the writing task. It leaves the file alone until the first change or `request_write`.
    pub fn start(file: StateFile, is_saved: IntGauge) -> Arc<Self> {
        let store = Arc::new(Self { is_enabled: true, ..Self::default() });
        tokio::spawn(store.clone().write_changes(file, is_saved));
        store
    }

    /// Adds a record that was loaded from the file, so that the first write keeps it.
    pub fn keep(&self, record: Record) {
        self.queue.lock().changes.insert(record.registration.id.clone(), Some(record));
    }

    /// Queues a sandbox's new record, or its removal.
    pub fn set(&self, id: &Arc<str>, record: Option<Record>) -> Sequence {
        self.enqueue(|queue| drop(queue.changes.insert(id.clone(), record)))
    }

    /// Saves a record. If that fails, `previous` is what a later write saves.
    pub async fn replace(&self, record: Record, previous: Option<Record>) -> Result<(), SaveError> {
        // Refusing here keeps the queue from growing for as long as a write hangs.
        if let Some((Sequence::ALL, error)) = &self.progress.borrow().failure {
            return Err(error.clone());
        }
        let id = record.registration.id.clone();
        self.outcome(self.set(&id, Some(record))).await.inspect_err(|_| {
            self.set(&id, previous);
        })
    }

    pub fn request_write(&self) {
        self.enqueue(|_| {});
    }

    /// Makes this and every later write leave a file without a journal.
    pub fn close(&self) {
        self.enqueue(|queue| queue.is_closing = true);
    }

    /// Waits until every change so far is saved, or an attempt to save them has failed.
    pub async fn flush(&self) -> Result<(), SaveError> {
        let last = self.queue.lock().last;
        self.outcome(last).await
    }

    /// Waits until a change is saved, or an attempt to save it has failed.
    pub async fn outcome(&self, change: Sequence) -> Result<(), SaveError> {
        let mut outcome = Ok(());
        let is_decided = |progress: &Progress| match &progress.failure {
            Some((failed, error)) if progress.saved < change && change <= *failed => {
                outcome = Err(error.clone());
                true
            }
            _ => change <= progress.saved,
        };
        let _ = self.progress.subscribe().wait_for(is_decided).await;
        outcome
    }

    /// Waits until a change is saved, however many attempts that takes.
    pub async fn until_saved(&self, change: Sequence) {
        let _ = self.progress.subscribe().wait_for(|progress| change <= progress.saved).await;
    }

    fn enqueue(&self, change: impl FnOnce(&mut Queue)) -> Sequence {
        let mut queue = self.queue.lock();
        if self.is_enabled {
            change(&mut queue);
            queue.last.0 += 1;
            self.wake_writer.notify_one();
        }
        queue.last
    }

    async fn write_changes(self: Arc<Self>, mut file: StateFile, is_saved: IntGauge) {
        let path: Arc<Path> = file.path().into();
        let fail = |failed, cause| {
            let error = SaveError { path: path.clone(), cause };
            if is_saved.get() == 1 {
                console::error(format_args!("{error}. Registrations are refused until it can"));
            }
            is_saved.set(0);
            self.progress.send_modify(|progress| progress.failure = Some((failed, error)));
        };
        loop {
            if is_saved.get() == 1 {
                self.wake_writer.notified().await;
            } else {
                let _ = timeout(RETRY_INTERVAL, self.wake_writer.notified()).await;
            }
            let (changes, last, is_closing) = {
                let mut queue = self.queue.lock();
                (std::mem::take(&mut queue.changes), queue.last, queue.is_closing)
            };
            if last == self.progress.borrow().saved {
                continue;
            }
            let mut write = pin!(blocking(move || (file.write(&changes, !is_closing), file)));
            let result;
            (result, file) = match timeout(WRITE_TIMEOUT, &mut write).await {
                Ok(finished) => finished,
                Err(_) => {
                    fail(Sequence::ALL, format!("a write has not returned in {WRITE_TIMEOUT:?}"));
                    write.await
                }
            };
            match result {
                Ok(()) => {
                    if is_saved.get() == 0 {
                        console::note("the registrations are saved again");
                    }
                    is_saved.set(1);
                    self.progress.send_replace(Progress { saved: last, failure: None });
                }
                Err(error) => fail(last, error.to_string()),
            }
        }
    }
}
