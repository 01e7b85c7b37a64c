//! Judges a sandbox's DNS query. No query is ever passed on to a name server.
//!
//! A client's resolver also tries each name under its search domains, so one lookup of `bad.test`
//! can be four queries. Those extra queries are logged as `dns_search`, and only the name that the
//! program asked for is a denial.

use std::sync::Arc;

use super::Gate;
use super::context::{Attempt, AuthzContext};
use super::desk::DESK_HOST;
use super::identity::Caller;
use crate::model::{Host, Name, Reason, Target, Via};
use crate::policy::{Facts, Outcome, Verdict, has_public_suffix};

/// A pod's search domains are this, `svc.` before it, and the pod's namespace before that.
const CLUSTER_DOMAIN: &str = "cluster.local";

pub enum DnsVerdict {
    Exists,
    Refused,
    /// The name is refused, but how to record that depends on the sandbox's other queries.
    MaybeSearch(Box<PendingDenial>),
}

/// A refused query for a name under a search domain. Dropping it records a denial, so it cannot
/// go unrecorded.
pub struct PendingDenial {
    case: AuthzContext,
    reason: Reason,
    /// The names that the program may have asked for.
    pub base_names: Vec<Name>,
    is_search: bool,
}

impl Gate {
    /// A repeated query is judged, but not recorded again.
    pub async fn authorize_dns(
        self: &Arc<Self>,
        caller: Arc<Caller>,
        name: &Name,
        is_repeat: bool,
    ) -> DnsVerdict {
        if name.as_str() == DESK_HOST && !caller.is_probe() {
            return DnsVerdict::Exists;
        }
        let target = Target { host: Host::Name(name.clone()), port: 0 };
        let mut case = AuthzContext::open(self, Attempt::new(caller, Via::Dns, target)).await;
        let profile = case.binding.counted_as();
        case.attempt.target.port = profile.best_port(&case.attempt.target.host, case.now());
        let verdict = case.verdict();
        let exists_if = |passes| if passes { DnsVerdict::Exists } else { DnsVerdict::Refused };
        let reason = match verdict {
            _ if case.probe().is_some() => return exists_if(case.confirm().is_ok()),
            // The connection that follows is what gets recorded.
            Verdict::Allow(_) => return DnsVerdict::Exists,
            Verdict::Observe(reason) | Verdict::Deny(reason, _) => reason,
        };
        let base_names = base_names(name, &self.resolver.search_domains);
        if base_names.iter().any(|base| case.would_resolve(base)) {
            if !is_repeat {
                case.record_search(reason);
            }
            DnsVerdict::Refused
        } else if is_repeat {
            exists_if(verdict.passes())
        } else if verdict.passes() || base_names.is_empty() {
            exists_if(case.confirm().is_ok())
        } else {
            let pending = PendingDenial { case, reason, base_names, is_search: false };
            DnsVerdict::MaybeSearch(pending.into())
        }
    }
}

impl PendingDenial {
    pub fn record_as_search(mut self) {
        self.is_search = true;
    }
}

impl Drop for PendingDenial {
    fn drop(&mut self) {
        if self.is_search {
            self.case.record_search(self.reason);
        } else {
            self.case.deny(self.reason, self.case.verdict().rule());
        }
    }
}

impl AuthzContext {
    /// Whether the resolver will get an address when it goes on to ask for `name`.
    fn would_resolve(&self, name: &Name) -> bool {
        let Ok(profile) = self.binding.profile(&self.attempt.caller, self.now()) else {
            return false;
        };
        let (text, host) = (name.as_str(), Host::Name(name.clone()));
        let target = Target { port: profile.best_port(&host, self.now()), host };
        match profile.decide(Facts::of(&target), self.now()).outcome() {
            _ if text == DESK_HOST => true,
            Outcome::Allow => true,
            // In observe mode every name passes, so the name must at least look complete.
            Outcome::Observe(_) => text.contains('.') && has_public_suffix(text),
            Outcome::Deny(_) => false,
        }
    }
}

/// What is left of `name` without each search domain that it ends in.
fn base_names(name: &Name, search_domains: &[String]) -> Vec<Name> {
    fn without<'a>(name: &'a str, domain: &str) -> Option<&'a str> {
        name.strip_suffix(domain)?.strip_suffix('.')
    }
    let in_cluster = without(name.as_str(), CLUSTER_DOMAIN);
    let in_services = in_cluster.and_then(|base| without(base, "svc"));
    let in_namespace = in_services.and_then(|base| Some(base.rsplit_once('.')?.0));
    let listed = search_domains.iter().map(|domain| without(name.as_str(), domain));
    let bases = listed.chain([in_cluster, in_services, in_namespace]).flatten();
    bases
        .filter_map(|base| match base.parse() {
            Ok(Host::Name(base)) => Some(base),
            _ => None,
        })
        .collect()
}
