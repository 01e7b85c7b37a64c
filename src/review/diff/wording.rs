//! Puts what a search found into words, for something that opens or, backwards, closes.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use super::search::{Example, Gain};
use super::{Change, Comparison, Kind};
use crate::model::address::is_single;
use crate::model::{Content, Limit, Protocol, Reason};
use crate::policy::{Injection, Outcome, Pattern, Profile, Rule};
use crate::review::name_sets::readable;

/// A change's kind, subject and description.
pub type Words = (Kind, String, String);

impl Comparison<'_> {
    /// One entry for each thing that used to stand in the rule's way.
    pub(super) fn describe_allow(&self, rule: &Rule, gains: &[Gain]) -> Vec<Words> {
        let mut kinds: BTreeMap<Kind, Vec<&Gain>> = BTreeMap::new();
        gains.iter().for_each(|gain| kinds.entry(kind_of(rule, gain)).or_default().push(gain));
        let describe = |(kind, gains): (Kind, Vec<&Gain>)| {
            let ports: BTreeSet<_> = gains.iter().map(|gain| gain.target.port).collect();
            let subject = Rule { ports: ports.into_iter().collect(), ..rule.clone() }.to_string();
            (kind, subject, self.account(kind, rule, &gains))
        };
        kinds.into_iter().map(describe).collect()
    }

    fn account(&self, kind: Kind, rule: &Rule, gains: &[&Gain]) -> String {
        let time = |time| humantime::format_rfc3339_seconds(time).to_string();
        let networks = listed(rule.networks.iter().map(IpNet::to_string));
        match kind {
            Kind::Network if networks.is_empty() => {
                self.either("opens", "closes").to_owned() + " a non-public address"
            }
            Kind::Network => {
                format!("{} resolve to {networks}", self.either("may now", "may no longer"))
            }
            Kind::Protocol => {
                let protocols = listed(gains.iter().map(|gain| match gain.content {
                    Content::Tls(_) => Protocol::Tls.to_string(),
                    Content::Http(_) => Protocol::Http.to_string(),
                    _ => "any TCP".into(),
                }));
                format!("{} carry {protocols}", self.either("may now", "may no longer"))
            }
            Kind::Expiry => {
                let sooner = gains.iter().map(|gain| gain.at).min().filter(|&end| end > self.now);
                let [short, long] =
                    [sooner.map_or("now".into(), time), rule.expires.map_or("never".into(), time)];
                let (change, new, old) = if self.is_backwards {
                    ("earlier", short, long)
                } else {
                    ("later", long, short)
                };
                format!("{change} expiry: {new}, and not {old}")
            }
            Kind::Request => self.describe_requests(rule).2,
            Kind::Listing => {
                self.either("now listed, and no longer only observed", "now only observed").into()
            }
            _ => {
                let noun = if matches!(rule.pattern, Pattern::Range(range) if !is_single(&range)) {
                    "range"
                } else {
                    kind.into_str()
                };
                let mut text = format!("{} {noun}", self.either("new", "removed"));
                text.extend(
                    (!networks.is_empty()).then(|| format!(", which may resolve to {networks}")),
                );
                text.extend(rule.inspection.as_ref().map(|requests| format!(", for {requests}")));
                text.extend(rule.protocol.map(|protocol| format!(", as {protocol}")));
                text.extend(rule.expires.map(|end| format!(", until {}", time(end))));
                text
            }
        }
    }

    pub(super) fn describe_deny(&self, rule: &Rule, example: &Example) -> Words {
        let effect = match (example, &rule.inspection) {
            (_, Some(requests)) => format!("for {requests}"),
            (Example::Found(gain), _) => match gain.address {
                Some(address) => format!("as for {} at {}", readable(&gain.target), address.ip()),
                None => format!("as for {}", readable(&gain.target)),
            },
            (Example::Possible, _) => {
                "whose overlap with the allow rules is too tangled to work out".into()
            }
        };
        (
            Kind::Deny,
            rule.to_string(),
            format!("{} deny rule, {effect}", self.either("removed", "new")),
        )
    }

    pub(super) fn describe_secret(&self, rule: &Rule, inject: &Injection) -> Words {
        let source = inject.source.as_ref().map(ToString::to_string).unwrap_or_default();
        let change = self.either("SECRET SENT HERE:", "secret no longer sent here:");
        let requests = rule.inspection.as_ref().map(ToString::to_string).unwrap_or_default();
        (
            Kind::Secret,
            rule.to_string(),
            format!("{change} {} ({source}) in {}, for {requests}", inject.secret, inject.header),
        )
    }

    pub(super) fn describe_requests(&self, rule: &Rule) -> Words {
        let requests = rule.inspection.as_ref().map_or("every request".into(), ToString::to_string);
        (
            Kind::Request,
            rule.to_string(),
            format!("{} {requests}", self.either("now allows", "no longer allows all of")),
        )
    }

    pub(super) fn describe_uninspected(&self, rule: &Rule) -> Words {
        let requests = rule.inspection.as_ref().map(ToString::to_string).unwrap_or_default();
        (
            Kind::Request,
            rule.to_string(),
            format!("{} held to {requests}", self.either("no longer", "now")),
        )
    }

    pub(super) fn describe_unpinned(&self, rule: &Rule) -> Words {
        let words =
            self.either("no longer held to its rule's protocol", "now held to its rule's protocol");
        (Kind::Protocol, rule.to_string(), words.into())
    }

    pub(super) fn describe_mode(&self, profile: &Profile) -> Change {
        let words = self.either("switches to observe mode", "leaves observe mode");
        Change::new(Kind::Mode, profile, "every unlisted host".into(), words.into())
    }

    pub(super) fn describe_limit(&self, limit: Limit, from: &Profile, to: &Profile) -> Change {
        let (old, new) = self.in_order(from, to);
        let [old, new] =
            [old, new].map(|side| side.limits.format_limit(limit).unwrap_or("none".into()));
        Change::new(
            Kind::Limit,
            to,
            limit.to_string(),
            format!("the limit goes from {old} to {new}"),
        )
    }

    pub(super) fn describe_move(&self, range: IpNet, from: &Profile, to: &Profile) -> Change {
        let (old, new) = self.in_order(from, to);
        let words = format!("these clients move from profile {} to {}", old.name, new.name);
        Change::new(Kind::Clients, new, range.to_string(), words)
    }

    fn either(&self, opening: &'static str, closing: &'static str) -> &'static str {
        if self.is_backwards { closing } else { opening }
    }

    /// The old one, and the new.
    fn in_order<T>(&self, from: T, to: T) -> (T, T) {
        if self.is_backwards { (to, from) } else { (from, to) }
    }
}

fn kind_of(rule: &Rule, gain: &Gain) -> Kind {
    match (gain.before, &rule.pattern) {
        (Outcome::Deny(Reason::NotListed), Pattern::Names(names)) if names.is_wildcard() => {
            Kind::Wildcard
        }
        (Outcome::Deny(Reason::NotListed), _) => Kind::Host,
        (Outcome::Deny(Reason::PortNotAllowed), _) => Kind::Port,
        (Outcome::Deny(Reason::Expired), _) => Kind::Expiry,
        (Outcome::Deny(Reason::PrivateAddress), _) => Kind::Network,
        (Outcome::Deny(Reason::MethodNotAllowed | Reason::PathNotAllowed), _) => Kind::Request,
        (Outcome::Deny(_), _) => Kind::Protocol,
        (Outcome::Observe(_) | Outcome::Allow, _) => Kind::Listing,
    }
}

fn listed(words: impl Iterator<Item = String>) -> String {
    Vec::from_iter(words.collect::<BTreeSet<_>>()).join(", ")
}
