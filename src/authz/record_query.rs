//! Authorizes a query for SRV, TXT or MX records, and looks them up.
//!
//! These are the only queries that reach a name server, so each is limited and logged as a
//! connection is. The line is written before the lookup starts.

use std::sync::Arc;
use std::time::Instant;

use super::caller::Caller;
use super::context::{Attempt, AuthzContext, LOCAL_API_HOST};
use super::dns_client::Records;
use super::dns_query::{self, PendingDenial};
use super::limiter::ConnectionGuard;
use crate::model::{Content, Host, Name, Reason, RecordKind, Target, Via};
use crate::policy::Verdict;

pub enum RecordVerdict {
    LookUp(Box<RecordPermit>),
    /// The name is allowed, and this type is not. NXDOMAIN would make caches forget its address.
    NoRecords,
    NoSuchName,
    /// A limit or the audit log stops the query for now.
    Unavailable,
    /// The name is refused, but how to record that depends on the sandbox's other queries.
    MaybeSearch(Box<PendingDenial>),
}

/// Permission for one lookup.
pub struct RecordPermit {
    context: Box<AuthzContext>,
    name: Name,
    kind: RecordKind,
    /// A waiting query counts as a connection, which bounds how many one sandbox can have.
    _guard: ConnectionGuard,
}

pub(super) async fn authorize(caller: Arc<Caller>, name: &Name, kind: RecordKind) -> RecordVerdict {
    if name.as_str() == LOCAL_API_HOST {
        return RecordVerdict::NoRecords;
    }
    let target = Target { host: Host::Name(name.clone()), port: 0 };
    let content = Some(Content::Query(kind));
    let attempt = Attempt { content, ..Attempt::new(caller, Via::Dns, target) };
    let mut context = AuthzContext::new(attempt).await;
    let verdict = context.verdict();
    if let Some(reason) = verdict.reason() {
        let base_names = context.resolver().base_names(name);
        if base_names.iter().any(|base| dns_query::would_resolve(&context, base)) {
            context.record_dns_search(reason);
            return RecordVerdict::NoSuchName;
        }
        if let Verdict::Deny(_, rule) = verdict {
            if reason != Reason::RecordNotAllowed && !base_names.is_empty() {
                return RecordVerdict::MaybeSearch(PendingDenial::new(context, reason, base_names));
            }
            context.deny(reason, rule);
            return match reason {
                Reason::RecordNotAllowed => RecordVerdict::NoRecords,
                _ => RecordVerdict::NoSuchName,
            };
        }
    }
    match admit(&context) {
        None => RecordVerdict::Unavailable,
        Some(_) if context.confirm().is_err() => RecordVerdict::NoSuchName,
        Some(_guard) => RecordVerdict::LookUp(Box::new(RecordPermit {
            context,
            name: name.clone(),
            kind,
            _guard,
        })),
    }
}

/// Charges the query to the sandbox's limits, or records a denial.
fn admit(context: &AuthzContext) -> Option<ConnectionGuard> {
    let (sandbox, recorder) = (&context.attempt.caller.sandbox, context.recorder());
    if !recorder.is_available() || recorder.is_backlogged(&sandbox.id) {
        context.deny(Reason::AuditUnavailable, None);
        return None;
    }
    let guard = context.acquire_connection().ok()?;
    let (usage, limits, now) = (&sandbox.usage, context.limits(), Instant::now());
    let charged = usage.check_upload(&limits, now).and_then(|()| usage.count_request(&limits, now));
    charged.map_err(|exceeded| context.deny_limit(exceeded)).ok().map(|()| guard)
}

impl RecordPermit {
    /// Returns `None` if the lookup failed, which is then logged, or if the drain cut it short.
    pub async fn look_up(mut self: Box<Self>) -> Option<Records> {
        let caller = self.context.attempt.caller.clone();
        let mut watcher = caller.watch();
        let result = tokio::select! {
            biased;
            result = caller.services.resolver.records(&self.name, self.kind, &caller.sandbox) => result,
            () = watcher.until_shutdown() => return None,
        };
        match result {
            // The policy may have changed during the lookup.
            Ok(_) if self.context.confirm().is_err() => Some(Records::NoSuchName),
            Ok(records) => Some(records),
            Err(failure) => {
                self.context.fail(failure);
                None
            }
        }
    }
}
