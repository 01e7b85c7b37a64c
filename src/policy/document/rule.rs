//! One rule of the policy format, in its short or its long form.

use std::time::SystemTime;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use strum::VariantArray;

use super::{Document, one_of, parsed};
use crate::model::{Protocol, parse_port};
use crate::policy::finding::Problem;
use crate::policy::pattern::{Pattern, parse_range};
use crate::policy::rule::Rule;
use crate::policy::suffix::{SharedSuffix, shared_suffix};
use crate::policy::yaml::{Node, Value};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Allow,
    Deny,
}

impl Document {
    pub(super) fn rule(&mut self, node: &Node, effect: Effect) -> Result<Rule, Problem> {
        let rule = match &node.value {
            Value::Map(entries) => {
                reject_stray_colon(entries)?;
                self.long_rule(node, effect)?
            }
            Value::List(_) => {
                return Err(node.problem(
                    "expected a host, found a list: quote an IPv6 address, as in \"[2001:db8::7]\"",
                ));
            }
            _ => short_rule(node)?,
        };
        if effect == Effect::Allow {
            self.check_breadth(&rule)?;
        }
        Ok(rule)
    }

    fn long_rule(&mut self, node: &Node, effect: Effect) -> Result<Rule, Problem> {
        let [ports, host, networks, protocol, expires, reason, methods, paths, inject] = self
            .fields(
                node,
                [
                    "ports", "host", "networks", "protocol", "expires", "reason", "methods",
                    "paths", "inject",
                ],
            )?;
        let mut rule = short_rule(host.ok_or_else(|| node.problem("the rule needs a `host`"))?)?;

        if effect == Effect::Deny {
            if let Some(expires) = expires {
                return Err(expires.problem("a deny rule cannot expire: remove `expires`"));
            }
            if let Some(value) = networks.or(protocol).or(inject) {
                return Err(value.problem(
                    "a deny rule takes only `host`, `ports`, `methods`, `paths` and `reason`: to \
                     deny addresses, give the range a rule of its own",
                ));
            }
        }
        if let Some(ports) = ports {
            if !rule.ports.is_empty() {
                return Err(ports.problem("`host` has a port already: keep that or `ports`"));
            }
            if ports.list()?.is_empty() {
                return Err(ports.problem("`ports` is empty: list a port, or remove the key"));
            }
            let port = |text: &str| parse_port(text).map_err(|error| error.to_string());
            rule.ports =
                sorted(self.each(Some(ports), |_, n| Ok(parsed(n, "a port", port)?.value)));
        }
        let range = |node: &Node| Ok(parsed(node, "an address range", parse_range)?.value);
        rule.networks = sorted(self.each(networks, |_, node| range(node)));
        rule.protocol = protocol.map(|node| one_of(node, Protocol::VARIANTS)).transpose()?;
        let expires = expires.map(|node| parsed(node, "a date", parse_expiry)).transpose()?;
        rule.expires = expires.map(|end| end.value);
        let reason = reason.filter(|node| !matches!(node.value, Value::Null));
        rule.reason = reason.map(|node| node.text("a note")).transpose()?.map(Into::into);
        rule.inspection = self.inspection([methods, paths, inject], effect)?;
        let is_clear =
            rule.allowed_ports().iter().all(|&port| rule.protocol_on(port) == Protocol::Http);
        match inject.filter(|_| is_clear) {
            Some(inject) => {
                Err(inject.problem("a secret is sent only over TLS, and this rule allows none"))
            }
            None => Ok(rule),
        }
    }

    /// An allowlist that lists the internet is a mistake, not a policy.
    fn check_breadth(&mut self, rule: &Rule) -> Result<(), Problem> {
        let pattern = &rule.pattern;
        let opened = match pattern {
            Pattern::Any => "every host",
            Pattern::Range(range) if range.prefix_len() == 0 => "every address",
            Pattern::Range(_) => return Ok(()),
            Pattern::Names(names) => match shared_suffix(names) {
                None => return Ok(()),
                Some(SharedSuffix::Registry) => "names that anyone can register",
                Some(SharedSuffix::Tenants) => {
                    self.warnings.push(rule.position.problem(format!(
                        "anyone can get a name that `{pattern}` matches: list the exact hosts"
                    )));
                    return Ok(());
                }
            },
        };
        Err(rule.position.problem(format!(
            "`{pattern}` would allow {opened}: list the hosts, or find them with `mode: observe`"
        )))
    }
}

fn short_rule(node: &Node) -> Result<Rule, Problem> {
    let (pattern, port) = parsed(node, "a host", Pattern::parse)?.value;
    Ok(Rule {
        pattern,
        ports: port.into_iter().collect(),
        networks: Box::default(),
        protocol: None,
        expires: None,
        reason: None,
        inspection: None,
        position: node.position,
    })
}

/// To YAML, `- example.com: 443` is a key and a value.
fn reject_stray_colon(entries: &[(Node, Node)]) -> Result<(), Problem> {
    match entries {
        [(key, _)] if key.text("a key").is_ok_and(|key| key.contains(['.', ':'])) => {
            Err(key
                .problem("write `HOST:PORT` with no space, or `host: HOST` with `ports:` below it"))
        }
        _ => Ok(()),
    }
}

/// A date holds through that day, in UTC. A timestamp ends at that instant.
fn parse_expiry(text: &str) -> Result<SystemTime, String> {
    let end = if text.len() == "2027-03-01".len() {
        let next_day = text.parse().and_then(Date::tomorrow);
        next_day
            .and_then(|day| day.to_zoned_datetime(TimeZone::UTC))
            .map(|midnight| midnight.timestamp())
    } else {
        text.parse::<Timestamp>()
    };
    end.ok().and_then(|end| end.try_into().ok()).ok_or_else(|| {
        "write a date such as 2027-03-01, or a time with its zone such as 2027-03-01T12:00:00Z"
            .into()
    })
}

fn sorted<T: Ord>(mut items: Vec<T>) -> Box<[T]> {
    items.sort();
    items.dedup();
    items.into()
}
