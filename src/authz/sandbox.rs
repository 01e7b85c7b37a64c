//! One sandbox, and all that the gate remembers of it.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::fake_ip::FakeIps;
use super::quota::Usage;
use crate::model::{Host, Reason, Via};
use crate::telemetry::{EventId, Time};

/// As long as a pod's name may be.
const MAX_ID_LEN: usize = 253;
const MAX_DENIALS: usize = 20;

pub struct Sandbox {
    /// Its address, if it has no id of its own.
    pub id: Arc<str>,
    /// None if the policy's `clients` pick it.
    pub(super) profile: Option<Arc<str>>,
    pub(super) usage: Arc<Usage>,
    pub(super) fake_ips: FakeIps,
    pub(super) ended: CancellationToken,
    /// The newest first.
    denials: Mutex<VecDeque<Denial>>,
}

/// As much of a denial as its own sandbox may learn.
#[derive(Clone, Serialize)]
pub struct Denial {
    pub time: Time,
    pub id: EventId,
    pub via: Via,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Host>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    pub reason: Reason,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

impl Sandbox {
    pub fn new(id: Arc<str>, profile: Option<Arc<str>>) -> Arc<Self> {
        let (usage, fake_ips, ended, denials) = Default::default();
        Arc::new(Self { id, profile, usage, fake_ips, ended, denials })
    }

    /// The same sandbox once more, after it has ended, with what it has used of its limits.
    pub fn restarted(&self) -> Arc<Self> {
        let (id, profile, usage) = (self.id.clone(), self.profile.clone(), self.usage.clone());
        let (fake_ips, ended, denials) = Default::default();
        Arc::new(Self { id, profile, usage, fake_ips, ended, denials })
    }

    /// Ids go into URLs, logs and terminals, so they stay plain.
    pub fn parse_id(text: &str) -> Result<Arc<str>, String> {
        let is_plain = text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.:@".contains(&b));
        if is_plain && text.len() <= MAX_ID_LEN && text.starts_with(char::is_alphanumeric) {
            return Ok(text.into());
        }
        Err(format!(
            "a sandbox's id is a letter or digit, and then letters, digits, `-`, `_`, `.`, `:` \
             or `@`, {MAX_ID_LEN} in all at most"
        ))
    }

    /// Cuts its connections, and closes its listeners.
    pub fn end(&self) {
        self.ended.cancel();
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    pub(super) fn remember(&self, denial: Denial) {
        let mut denials = self.denials.lock();
        denials.truncate(MAX_DENIALS - 1);
        denials.push_front(denial);
    }

    pub(super) fn denials(&self) -> Vec<Denial> {
        self.denials.lock().iter().cloned().collect()
    }
}
