//! A second, naive evaluator, from which the self-test learns what to expect.
//!
//! It reads every rule in turn and compares plain strings. It must share no matching code with
//! `index`, `pattern`, `rule`, `decide` or `requests`: a fault there shows only if this disagrees.

use std::net::IpAddr;
use std::time::SystemTime;

use ipnet::IpNet;

use super::decide::{ANY_PORT, Facts, Outcome};
use super::pattern::{NameScope, Pattern};
use super::rule::Rule;
use super::{Mode, Profile};
use crate::model::address::is_wholly_non_public;
use crate::model::{Address, Content, Host, Protocol, Reason, Scope, Target};

pub fn evaluate(profile: &Profile, facts: Facts<'_>, now: SystemTime) -> Outcome {
    let connection = evaluate_connection(profile, facts, now);
    if matches!(connection, Outcome::Deny(_)) || !inspects(profile, facts) {
        return connection;
    }
    let rules: Vec<_> = inspecting(profile, facts.target).collect();
    let live = rules.iter().filter(|rule| rule.expires.is_none_or(|end| now < end));
    let live: Vec<_> = live.filter_map(|rule| rule.inspection.as_deref()).collect();
    let has_lapsed = live.is_empty() && !rules.is_empty() && connection == Outcome::Allow;
    match (facts.content, &facts.target.host, facts.request) {
        _ if has_lapsed && profile.mode == Mode::Enforce => Outcome::Deny(Reason::Expired),
        (Some(Content::Opaque), ..) | (Some(Content::Tls(None)), Host::Name(_), _) => {
            Outcome::Deny(Reason::ProtocolMismatch)
        }
        (.., Some(request)) if !live.is_empty() => {
            let fits = live.iter().map(|inspection| {
                let has = |path| inspection.paths.iter().any(|pattern| pattern.matches(path));
                let method =
                    inspection.methods.is_empty() || inspection.methods.contains(&request.method);
                (
                    inspection.paths.is_empty()
                        || request.interpretations().is_some_and(|mut all| all.all(has)),
                    method,
                )
            });
            match fits.max() {
                Some((true, true)) => Outcome::Allow,
                Some((false, true)) => Outcome::Deny(Reason::PathNotAllowed),
                _ => Outcome::Deny(Reason::MethodNotAllowed),
            }
        }
        _ if has_lapsed => Outcome::Observe(Reason::Expired),
        _ => connection,
    }
}

pub fn inspects(profile: &Profile, facts: Facts<'_>) -> bool {
    profile.has_inspection
        && (inspecting(profile, facts.target).next().is_some()
            || denials(profile, facts).any(|rule| rule.inspection.is_some()))
}

fn inspecting<'p>(profile: &'p Profile, target: &Target) -> impl Iterator<Item = &'p Rule> {
    let rules = profile.allow_rules().filter(|rule| rule.inspection.is_some());
    rules.filter(|rule| covers(&rule.pattern, &target.host) && has_port(rule, target.port))
}

fn denials<'p>(profile: &'p Profile, facts: Facts<'_>) -> impl Iterator<Item = &'p Rule> {
    let ips: Vec<IpAddr> = facts.known_address().into_iter().flat_map(Address::forms).collect();
    profile.deny_rules().filter(move |rule| {
        let by_address = matches!(&rule.pattern, Pattern::Range(range) if holds(range, &ips));
        (by_address || covers(&rule.pattern, &facts.target.host))
            && (rule.ports.is_empty() || rule.ports.contains(&facts.target.port))
    })
}

fn has_port(rule: &Rule, port: u16) -> bool {
    rule.ports.contains(&port) || (rule.ports.is_empty() && [80, 443].contains(&port))
}

fn evaluate_connection(profile: &Profile, facts: Facts<'_>, now: SystemTime) -> Outcome {
    let (host, port) = (&facts.target.host, facts.target.port);
    let address = facts.known_address();
    let ips: Vec<IpAddr> = address.into_iter().flat_map(Address::forms).collect();
    let applies = |rule: &Rule| {
        rule.inspection
            .as_ref()
            .is_none_or(|it| facts.request.is_some_and(|request| it.denies(request)))
    };
    if denials(profile, facts).any(applies) {
        return Outcome::Deny(Reason::DenyRule);
    }

    let mut rules: Vec<_> = profile.allow_rules().filter(|r| covers(&r.pattern, host)).collect();
    let mut unlisted = rules.is_empty().then_some(Reason::NotListed);
    rules.retain(|rule| has_port(rule, port));
    unlisted = unlisted.or(rules.is_empty().then_some(Reason::PortNotAllowed));
    rules.retain(|rule| rule.expires.is_none_or(|end| now < end));
    unlisted = unlisted.or(rules.is_empty().then_some(Reason::Expired));
    if let (Some(reason), Mode::Enforce) = (unlisted, profile.mode) {
        return Outcome::Deny(reason);
    }

    if let Some(scope) = address.map(Address::scope).filter(|&scope| scope != Scope::Public) {
        rules.retain(|rule| opens(rule, scope, &ips));
        if rules.is_empty() {
            return Outcome::Deny(Reason::PrivateAddress);
        }
    }

    let usual = Protocol::default_for(port);
    let mut protocols: Vec<_> = rules.iter().map(|rule| rule.protocol.unwrap_or(usual)).collect();
    protocols.extend(unlisted.map(|_| usual));
    match facts.content.and_then(|content| mismatch(&protocols, content, host)) {
        Some(reason) => Outcome::Deny(reason),
        None => unlisted.map_or(Outcome::Allow, Outcome::Observe),
    }
}

/// What becomes of a DNS question: the best that any port would get.
pub fn evaluate_name(profile: &Profile, host: &Host, now: SystemTime) -> Outcome {
    let mut ports: Vec<u16> = Vec::new();
    for rule in profile.allow_rules().filter(|rule| covers(&rule.pattern, host)) {
        ports.extend(if rule.ports.is_empty() { &[80, 443] } else { &*rule.ports });
    }
    if ports.is_empty() || profile.mode == Mode::Observe {
        ports.push(ANY_PORT);
    }
    let on = |port| evaluate(profile, Facts::of(&Target { host: host.clone(), port }), now);
    ports.into_iter().map(on).max().unwrap_or(Outcome::Deny(Reason::NotListed))
}

fn covers(pattern: &Pattern, host: &Host) -> bool {
    match (pattern, host) {
        (Pattern::Any, _) => true,
        (Pattern::Range(range), Host::Ip(ip)) => range.contains(ip),
        (Pattern::Names(names), Host::Name(name)) => {
            let (glob, name) = (names.labels.as_bytes(), name.as_str());
            let itself = || spells(glob, name.as_bytes());
            let below = || {
                name.match_indices('.').any(|(dot, _)| spells(glob, &name.as_bytes()[dot + 1..]))
            };
            match names.reach {
                NameScope::Itself => itself(),
                NameScope::Below => below(),
                NameScope::ItselfAndBelow => itself() || below(),
            }
        }
        _ => false,
    }
}

fn spells(glob: &[u8], text: &[u8]) -> bool {
    if !glob.contains(&b'*') {
        return glob == text;
    }
    // `reached[n]`: the glob so far can spell the first n bytes.
    let mut reached = vec![false; text.len() + 1];
    reached[0] = true;
    for &symbol in glob {
        if symbol == b'*' {
            (0..text.len()).for_each(|n| reached[n + 1] |= reached[n] && text[n] != b'.');
        } else {
            (0..text.len()).rev().for_each(|n| reached[n + 1] = reached[n] && text[n] == symbol);
            reached[0] = false;
        }
    }
    reached[text.len()]
}

fn holds(range: &IpNet, ips: &[IpAddr]) -> bool {
    ips.iter().any(|ip| range.contains(ip))
}

fn opens(rule: &Rule, scope: Scope, ips: &[IpAddr]) -> bool {
    let is_exact = |range: &IpNet| ips.iter().any(|&ip| *range == IpNet::from(ip));
    let is_wide_enough = |range: &IpNet| scope != Scope::Metadata && holds(range, ips);
    rule.networks.iter().any(|range| is_exact(range) || is_wide_enough(range))
        || matches!(&rule.pattern, Pattern::Range(range)
            if is_exact(range) || (is_wide_enough(range) && is_wholly_non_public(range)))
}

fn mismatch(protocols: &[Protocol], content: &Content, asked: &Host) -> Option<Reason> {
    let tcp = protocols.contains(&Protocol::Tcp);
    match content {
        Content::Opaque if tcp => None,
        Content::Tls(name) if tcp || protocols.contains(&Protocol::Tls) => match name {
            _ if matches!(asked, Host::Ip(_)) => None,
            Some(name) if name == asked => None,
            None if tcp => None,
            _ => Some(Reason::SniMismatch),
        },
        Content::Http(host) if tcp || protocols.contains(&Protocol::Http) => match host {
            Some(host) if host == asked => None,
            _ => Some(Reason::HostMismatch),
        },
        Content::Https(host) if tcp || protocols.contains(&Protocol::Tls) => {
            (host.as_ref() != Some(asked)).then_some(Reason::HostMismatch)
        }
        _ => Some(Reason::ProtocolMismatch),
    }
}
