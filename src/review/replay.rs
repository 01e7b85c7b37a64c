//! Runs what really happened against two policies.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use serde::Serialize;

use super::audit_record::{AuditRecord, destination};
use crate::model::{Content, Decision, Host, Protocol, Reason};
use crate::policy::{Policy, Profile, Verdict};

/// Sandboxes come and go by the thousand, so only a few are named.
const MAX_NAMED: usize = 5;

pub struct Replay<'a> {
    old: &'a Policy,
    new: &'a Policy,
    now: SystemTime,
    pub attempts: u64,
    /// By whether the new policy lets it through, the profile, and the destination.
    impacts: BTreeMap<(bool, String, Host, Option<u16>), Impact>,
}

#[derive(Clone, Default, Serialize)]
pub struct Impact {
    pub profile: String,
    pub destination: String,
    pub attempts: u64,
    pub sandboxes: BTreeSet<String>,
    pub has_more_sandboxes: bool,
}

impl<'a> Replay<'a> {
    pub fn new(old: &'a Policy, new: &'a Policy, now: SystemTime) -> Self {
        Self { old, new, now, attempts: 0, impacts: BTreeMap::new() }
    }

    pub fn take(&mut self, seen: &AuditRecord<'_>) {
        self.attempts += 1;
        let [old, new] = [self.old, self.new].map(|policy| match seen.known_by {
            Some(client) if policy.profile_of(client).is_some() || self.is_by_clients(seen) => {
                Some(policy.profile(policy.profile_of(client).unwrap_or_default()))
            }
            _ => policy.profile_named(seen.profile),
        });
        let content = old.and_then(|profile| self.content_of(seen, profile));
        let passes = |side: Option<&Profile>| {
            side.is_some_and(|p| seen.verdict(p, content.as_ref(), self.now).passes())
        };
        let (passed, passes) = (passes(old), passes(new));
        if passed == passes {
            return;
        }
        let key = (passes, seen.profile.to_owned(), seen.host.clone(), seen.port);
        let impact = self.impacts.entry(key).or_insert_with(|| Impact {
            profile: seen.profile.into(),
            destination: destination(&seen.host, seen.port),
            ..Impact::default()
        });
        impact.attempts += 1;
        if impact.sandboxes.len() < MAX_NAMED {
            impact.sandboxes.insert(seen.sandbox.into());
        }
        impact.has_more_sandboxes |= !impact.sandboxes.contains(seen.sandbox);
    }

    /// Those that would be let in, or else cut off. The most frequent come first.
    pub fn impacts(&self, is_let_in: bool) -> Vec<Impact> {
        let chosen = self.impacts.iter().filter(|((passes, ..), _)| *passes == is_let_in);
        let mut impacts: Vec<_> = chosen.map(|(_, impact)| impact.clone()).collect();
        impacts.sort_by_key(|impact| std::cmp::Reverse(impact.attempts));
        impacts
    }

    /// Whether the old policy's `clients` explain the profile in the log.
    fn is_by_clients(&self, seen: &AuditRecord<'_>) -> bool {
        let id = seen.known_by.and_then(|client| self.old.profile_of(client));
        *self.old.profile(id.unwrap_or_default()).name == *seen.profile
    }

    /// What got through is taken to have been the protocol that the old rule asks for.
    fn content_of(&self, seen: &AuditRecord<'_>, old: &Profile) -> Option<Content> {
        if seen.reason == Some(Reason::ProtocolMismatch) {
            return Some(Content::Opaque);
        }
        let Verdict::Allow(rule) = seen.verdict(old, None, self.now) else { return None };
        match rule.protocol_on(seen.port.filter(|_| seen.decision == Decision::Allow)?) {
            Protocol::Tls => Some(Content::Tls(Some(seen.host.clone()))),
            Protocol::Http => Some(Content::Http(Some(seen.host.clone()))),
            Protocol::Tcp => None,
        }
    }
}
