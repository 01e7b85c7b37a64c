//! Judges a sandbox's DNS question. No question is ever passed on to a name server.

use std::sync::Arc;

use super::case::Case;
use super::desk::DESK_HOST;
use super::{Attempt, Caller, Gate};
use crate::model::{Host, Name, Target, Via};
use crate::policy::{Facts, Outcome, Verdict, has_registry};

/// Every search domain that Kubernetes gives a pod ends in it, unless the cluster is renamed.
const CLUSTER_DOMAIN: &str = "cluster.local";

impl Gate {
    /// Whether the name is to exist for the caller. A repeat is judged, but not recorded again.
    pub async fn inquire(
        self: &Arc<Self>,
        caller: Arc<Caller>,
        name: &Name,
        is_repeat: bool,
    ) -> bool {
        if name.as_str() == DESK_HOST && !caller.is_probe() {
            return true;
        }
        let target = Target { host: Host::Name(name.clone()), port: 0 };
        let mut case = Case::open(self, Attempt::new(caller, Via::Dns, target)).await;
        let profile = case.footing.counted_as();
        case.attempt.target.port = profile.best_port(&case.attempt.target.host, case.now());
        let verdict = case.verdict();
        match (verdict, case.probe()) {
            (_, Some(_)) => case.confirm().is_ok(),
            // The connection that follows is what gets recorded.
            (Verdict::Allow(_), _) => true,
            _ if case.is_search_step(name) => false,
            _ if is_repeat => verdict.passes(),
            _ => case.confirm().is_ok(),
        }
    }
}

impl Case {
    /// Whether this is only a resolver trying a search domain on its way to a name that passes.
    fn is_search_step(&self, name: &Name) -> bool {
        let Ok(profile) = self.footing.profile(&self.attempt.caller, self.now()) else {
            return false;
        };
        let name = name.as_str();
        let mut domains =
            self.gate.resolver.search_domains.iter().map(String::as_str).chain([CLUSTER_DOMAIN]);
        let Some(front) =
            domains.find_map(|domain| name.strip_suffix(domain).filter(|f| f.ends_with('.')))
        else {
            return false;
        };
        front.match_indices('.').any(|(dot, _)| {
            let Ok(host) = front[..dot].parse() else { return false };
            let target = Target { port: profile.best_port(&host, self.now()), host };
            match profile.decide(Facts::of(&target), self.now()).outcome() {
                _ if &front[..dot] == DESK_HOST => true,
                Outcome::Allow => true,
                // Here everything passes, so the name must at least look complete.
                Outcome::Observe(_) => front[..dot].contains('.') && has_registry(&front[..dot]),
                Outcome::Deny(_) => false,
            }
        })
    }
}
