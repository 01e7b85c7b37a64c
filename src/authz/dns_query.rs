//! Authorizes a sandbox's DNS query that the policy alone answers. `record_query` has the others.
//!
//! A client's resolver also tries each name under its search domains, so one lookup of `bad.test`
//! can be four queries. Those extra queries are logged as `dns_search`, and only the name that the
//! program asked for is a denial.

use std::sync::Arc;

use super::caller::Caller;
use super::context::{Attempt, AuthzContext, LOCAL_API_HOST};
use crate::model::{Host, Name, Reason, Target, Via};
use crate::policy::{Facts, Outcome, Verdict, has_public_suffix};

pub enum DnsVerdict {
    Exists,
    Refused,
    /// The name is refused, but how to record that depends on the sandbox's other queries.
    MaybeSearch(Box<PendingDenial>),
}

/// A refused query for a name under a search domain. Dropping it records a denial, so it cannot
/// go unrecorded.
pub struct PendingDenial {
    context: Box<AuthzContext>,
    reason: Reason,
    /// The names that the program may have asked for.
    pub base_names: Vec<Name>,
    is_search: bool,
}

pub(super) async fn authorize(caller: Arc<Caller>, name: &Name, is_repeat: bool) -> DnsVerdict {
    if name.as_str() == LOCAL_API_HOST {
        return DnsVerdict::Exists;
    }
    let target = Target { host: Host::Name(name.clone()), port: 0 };
    let mut context = AuthzContext::new(Attempt::new(caller, Via::Dns, target)).await;
    let profile = context.binding.profile_or_default();
    context.attempt.target.port = profile.best_port(&context.attempt.target.host, context.now());
    let verdict = context.verdict();
    context.recorder().note_outcome(verdict.outcome());
    let reason = match verdict {
        // An allowed query has no log line, because the connection that follows it has one.
        Verdict::Allow(_) => return DnsVerdict::Exists,
        Verdict::Observe(reason) | Verdict::Deny(reason, _) => reason,
    };

    let exists_if = |passes| if passes { DnsVerdict::Exists } else { DnsVerdict::Refused };
    let base_names = context.resolver().base_names(name);
    if base_names.iter().any(|base| would_resolve(&context, base)) {
        if !is_repeat {
            context.record_dns_search(reason);
        }
        DnsVerdict::Refused
    } else if is_repeat {
        exists_if(verdict.passes())
    } else if verdict.passes() || base_names.is_empty() {
        exists_if(context.confirm().is_ok())
    } else {
        DnsVerdict::MaybeSearch(PendingDenial::new(context, reason, base_names))
    }
}

/// Returns whether the client's resolver will get an answer when it goes on to ask for `name`.
pub(super) fn would_resolve(context: &AuthzContext, name: &Name) -> bool {
    let Ok(profile) = context.binding.profile(&context.attempt.caller) else { return false };
    let host = Host::Name(name.clone());
    let target = Target { port: profile.best_port(&host, context.now()), host };
    let content = context.attempt.content.as_ref();
    match profile.decide(Facts { content, ..Facts::of(&target) }, context.now()).outcome() {
        _ if name.as_str() == LOCAL_API_HOST => true,
        Outcome::Allow => true,
        // In observe mode every name passes, so the name must at least look complete.
        Outcome::Observe(_) => name.as_str().contains('.') && has_public_suffix(name.as_str()),
        Outcome::Deny(_) => false,
    }
}

impl PendingDenial {
    pub(super) fn new(
        context: Box<AuthzContext>,
        reason: Reason,
        base_names: Vec<Name>,
    ) -> Box<Self> {
        Box::new(Self { context, reason, base_names, is_search: false })
    }

    pub fn record_as_search(mut self) {
        self.is_search = true;
    }
}

impl Drop for PendingDenial {
    fn drop(&mut self) {
        if self.is_search {
            self.context.record_dns_search(self.reason);
        } else {
            self.context.deny(self.reason, self.context.verdict().rule());
        }
    }
}
