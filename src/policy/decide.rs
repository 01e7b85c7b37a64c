//! The policy decision. The proxy, `explain` and `check` all call [`Profile::decide`], so they agree.
//!
//! The decision has two stages:
//!
//! 1. The connection: no deny rule may match, and a single allow rule must accept the host, port,
//!    address and protocol together.
//! 2. The request, if the host is inspected. Once any allow rule for a host and port has `methods`,
//!    `paths`, `git` or `inject`, only such rules can allow requests there. For example,
//!    `*.example.com` does not allow a POST to `api.example.com` if another rule limits that host to
//!    GET. A single rule must allow all the refs of a push, because its secret goes with them all.

use std::time::SystemTime;

use super::compiled::{Mode, Policy, Profile};
use super::git::GitAccess;
use super::inspection::Inspection;
use super::rule::Rule;
use super::verdict::{ANY_PORT, Facts, Verdict};
use crate::model::{
    Address, Content, GitOperation, Host, Protocol, Reason, RequestLine, Scope, Target,
};

impl Profile {
    pub fn decide(&self, facts: Facts<'_>, now: SystemTime) -> Verdict<'_> {
        if let Some(&Content::Query(kind)) = facts.content {
            return self.decide_query(&facts.target.host, kind, now);
        }
        match self.decide_connection(facts, now) {
            denial @ Verdict::Deny(..) => denial,
            connection => self.decide_request(connection, facts, now),
        }
    }

    fn decide_connection(&self, facts: Facts<'_>, now: SystemTime) -> Verdict<'_> {
        if let Some(rule) = self.matching_deny_rule(facts) {
            return Verdict::Deny(Reason::DenyRule, Some(rule));
        }
        self.decide_allow_list(facts, now)
    }

    /// Decides the connection as if there were no deny rules.
    pub(super) fn decide_allow_list(&self, facts: Facts<'_>, now: SystemTime) -> Verdict<'_> {
        // If no rule allows the attempt, the reason comes from the rule that came nearest.
        let mut nearest_reason = Reason::NotListed;
        let mut nearest_rule = None;
        for rule in self.allow_rules_for(&facts.target.host) {
            let Some(reason) = denial_reason(rule, facts, now) else { return Verdict::Allow(rule) };
            if nearness(reason) > nearness(nearest_reason) {
                nearest_reason = reason;
                nearest_rule = Some(rule);
            }
        }
        let is_unlisted =
            matches!(nearest_reason, Reason::NotListed | Reason::PortNotAllowed | Reason::Expired);
        if is_unlisted && self.mode == Mode::Observe {
            decide_observed(nearest_reason, facts)
        } else {
            Verdict::Deny(nearest_reason, nearest_rule)
        }
    }

    /// Applies the rules about requests to a `connection` verdict that passes.
    fn decide_request<'p>(
        &'p self,
        mut connection: Verdict<'p>,
        facts: Facts<'_>,
        now: SystemTime,
    ) -> Verdict<'p> {
        if !self.has_inspection {
            return connection;
        }
        let inspecting: Vec<_> = self.inspecting_rules(facts.target).collect();
        if inspecting.is_empty() && !self.inspects(facts) {
            return connection;
        }
        #[cfg(test)]
        if crate::fault_injection::skips_request() {
            return connection;
        }
        let rules = || inspecting.iter().copied();
        let unexpired = || rules().filter(|(rule, _)| !rule.is_expired(now));
        // When all the inspecting rules have expired, a wider rule must not take over the host.
        if matches!(connection, Verdict::Allow(_))
            && unexpired().next().is_none()
            && let Some((rule, _)) = rules().next()
        {
            match self.mode {
                Mode::Enforce => return Verdict::Deny(Reason::Expired, Some(rule)),
                Mode::Observe => connection = Verdict::Observe(Reason::Expired),
            }
        }
        // The proxy cannot inspect an unknown protocol. When it decrypts TLS that has no server name,
        // it supplies the name before it asks, so such content here would be relayed.
        let lacks_server_name = facts.content == Some(&Content::Tls(None))
            && matches!(facts.target.host, Host::Name(_));
        if facts.content == Some(&Content::Opaque) || lacks_server_name {
            return Verdict::Deny(Reason::ProtocolMismatch, None);
        }
        let (Some(request), Some((first, _))) = (facts.request, unexpired().next()) else {
            return connection;
        };
        if let Some((rule, _)) = unexpired().find(|(_, inspection)| inspection.allows(request)) {
            Verdict::Allow(rule)
        } else if let Some(rule) = self.nearest_rule_for_push(facts.target, request, now) {
            Verdict::Deny(Reason::RefNotAllowed, Some(rule))
        } else if let Some((rule, _)) =
            unexpired().find(|(_, inspection)| inspection.allows_path(request))
        {
            Verdict::Deny(Reason::MethodNotAllowed, Some(rule))
        } else if unexpired().any(|(_, inspection)| inspection.allows_method(&request.method)) {
            Verdict::Deny(Reason::PathNotAllowed, Some(first))
        } else {
            Verdict::Deny(Reason::MethodNotAllowed, Some(first))
        }
    }

    /// If the request is a push, returns the rule for its repository that refuses the fewest refs.
    fn nearest_rule_for_push(
        &self,
        target: &Target,
        request: &RequestLine,
        now: SystemTime,
    ) -> Option<&Rule> {
        let request = request.git().filter(|it| it.operation() == GitOperation::Push)?;
        let listing = (self.git_rules(target))
            .filter(|(rule, git)| !rule.is_expired(now) && git.lists(&request.repository));
        let nearest =
            listing.min_by_key(|(_, git)| (git.push.is_empty(), git.refused(&request).count()));
        nearest.map(|(rule, _)| rule)
    }

    /// Returns the allow rules for the host and port that have `git`, including expired ones.
    pub fn git_rules<'p>(
        &'p self,
        target: &Target,
    ) -> impl Iterator<Item = (&'p Rule, &'p GitAccess)> {
        self.inspecting_rules(target).filter_map(|(rule, it)| Some((rule, it.git.as_ref()?)))
    }

    /// Returns whether the proxy must parse the requests on this connection instead of relaying it.
    pub fn inspects(&self, facts: Facts<'_>) -> bool {
        self.has_inspection
            && (self.inspecting_rules(facts.target).next().is_some()
                || self.deny_rules_for(facts).any(|rule| rule.inspection.is_some()))
    }

    /// Returns the allow rules for the host and port that have `methods`, `paths`, `git` or `inject`,
    /// including expired ones.
    pub fn inspecting_rules<'p>(
        &'p self,
        target: &Target,
    ) -> impl Iterator<Item = (&'p Rule, &'p Inspection)> {
        let rules =
            self.has_inspection.then(|| self.allow_rules_for(&target.host)).into_iter().flatten();
        let on_port = rules.filter(|rule| rule.allowed_ports().contains(&target.port));
        on_port.filter_map(|rule| Some((rule, rule.inspection.as_deref()?)))
    }

    /// Returns the port on which the host gets the best verdict. A DNS query has no port, so it is
    /// decided on this one.
    pub fn best_port(&self, host: &Host, now: SystemTime) -> u16 {
        let listed = self.allow_rules_for(host).flat_map(Rule::allowed_ports).copied();
        let unlisted = (self.mode == Mode::Observe).then_some(ANY_PORT);
        let outcome_on = |&port: &u16| {
            self.decide(Facts::of(&Target { host: host.clone(), port }), now).outcome()
        };
        listed.chain(unlisted).max_by_key(outcome_on).unwrap_or(ANY_PORT)
    }

    /// Returns the allow rules whose pattern matches the host, whatever their other keys say.
    pub fn allow_rules_for<'p>(&'p self, host: &Host) -> impl Iterator<Item = &'p Rule> {
        self.allow.iter().flat_map(move |set| set.matching(host))
    }

    /// Returns the first time after `now` at which an allow rule for the host expires.
    pub fn next_expiry(&self, host: &Host, now: SystemTime) -> Option<SystemTime> {
        let rules =
            self.allow.iter().filter(|set| set.has_expiry).flat_map(|set| set.matching(host));
        rules.filter_map(|rule| rule.expires).filter(|&expiry| expiry > now).min()
    }

    /// Returns the first deny rule that applies. A rule with `methods` or `paths` applies only once
    /// the request is known.
    pub fn matching_deny_rule(&self, facts: Facts<'_>) -> Option<&Rule> {
        self.deny_rules_for(facts).find(|rule| match &rule.inspection {
            Some(inspection) => facts.request.is_some_and(|request| inspection.denies(request)),
            None => true,
        })
    }

    /// Returns the deny rules that match the host or its address on this port, whatever their
    /// `methods` and `paths` say.
    pub fn deny_rules_for<'p>(&'p self, facts: Facts<'_>) -> impl Iterator<Item = &'p Rule> {
        let rules = self.deny.iter().filter(|set| !set.rules().is_empty()).flat_map(move |set| {
            let addresses = facts.known_address().into_iter().flat_map(Address::with_embedded);
            set.matching(&facts.target.host)
                .chain(addresses.flat_map(|ip| set.matching_address(ip)))
        });
        rules.filter(move |rule| rule.denies_port(facts.target.port))
    }
}

impl Policy {
    pub fn has_inspection(&self) -> bool {
        self.profiles.iter().any(|profile| profile.has_inspection)
    }

    /// Returns a rule that makes the proxy decrypt TLS, which needs a certificate authority.
    pub fn rule_needing_ca(&self) -> Option<&Rule> {
        if !self.has_inspection() {
            return None;
        }
        self.rules().find(|rule| rule.inspection.is_some() && !rule.allows_only_plain_http())
    }
}

/// Returns why an allow rule that matches the host does not allow the attempt, or `None` if it
/// does.
pub fn denial_reason(rule: &Rule, facts: Facts<'_>, now: SystemTime) -> Option<Reason> {
    if !rule.allowed_ports().contains(&facts.target.port) {
        Some(Reason::PortNotAllowed)
    } else if rule.is_expired(now) {
        Some(Reason::Expired)
    } else if facts.known_address().is_some_and(|address| !rule.allows_address(address)) {
        Some(Reason::PrivateAddress)
    } else {
        content_mismatch(rule.protocol_on(facts.target.port), facts)
    }
}

/// Ranks a reason by how far the attempt got through a rule. This is the order of `Reason`, except
/// that a wrong name in the right protocol ranks above the wrong protocol.
fn nearness(reason: Reason) -> (Reason, bool) {
    if matches!(reason, Reason::SniMismatch | Reason::HostMismatch) {
        (Reason::ProtocolMismatch, true)
    } else {
        (reason, false)
    }
}

/// Decides an unlisted attempt in `observe` mode as if a rule with no other keys listed it. So the
/// mode never allows a private address or a mismatched name.
fn decide_observed<'p>(unlisted_reason: Reason, facts: Facts<'_>) -> Verdict<'p> {
    if facts.known_address().is_some_and(|address| address.scope() != Scope::Public) {
        return Verdict::Deny(Reason::PrivateAddress, None);
    }
    match content_mismatch(Protocol::default_for(facts.target.port), facts) {
        Some(reason) => Verdict::Deny(reason, None),
        None => Verdict::Observe(unlisted_reason),
    }
}

/// Checks that the content is in the allowed protocol and names the host that the client asked for.
fn content_mismatch(protocol: Protocol, facts: Facts<'_>) -> Option<Reason> {
    let requested = &facts.target.host;
    match (protocol, facts.content?) {
        (Protocol::Tcp, Content::Opaque | Content::Tls(None)) => None,
        (Protocol::Tls | Protocol::Tcp, Content::Tls(name)) => {
            let agrees = matches!(requested, Host::Ip(_)) || name.as_ref() == Some(requested);
            (!agrees).then_some(Reason::SniMismatch)
        }
        (Protocol::Http | Protocol::Tcp, Content::Http(host))
        | (Protocol::Tls | Protocol::Tcp, Content::Https(host)) => {
            (host.as_ref() != Some(requested)).then_some(Reason::HostMismatch)
        }
        _ => Some(Reason::ProtocolMismatch),
    }
}
