//! Puts a denial into words: what happened, and what would allow it.
//!
//! The reason's row in `model::reason` chooses the message. If the rules caused the denial, `plan`
//! works out the smallest change that allows the attempt, or why there is none. This file words that
//! change, either as an edit to the policy file or as a flag of `sandgate run`.

mod git;
mod new_rule;
mod plan;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::time::SystemTime;

use ipnet::IpNet;

use self::new_rule::{Networks, NewRule};
use self::plan::{Denied, Obstacle, Plan, RuleEdit};
use super::compiled::{DEFAULT_PROFILE, Mode, Policy, Profile};
use super::finding::SourceKind;
use super::list_layout::{ListLayout, ListStyle};
use super::pattern::Pattern;
use super::rule::Rule;
use super::verdict::Facts;
use crate::model::{Content, Host, MessageArgs, Reason, Remedy, RequestLine};

/// A denial to describe.
#[derive(Clone, Copy)]
pub struct Advice<'a> {
    pub reason: Reason,
    /// The deny rule that matched, or the allow rule that came nearest to matching.
    pub rule: Option<&'a Rule>,
    pub facts: Facts<'a>,
    /// Whether the client asked for the port in `facts`. A DNS query has none.
    pub has_port: bool,
    /// Whether the destination is the proxy itself, which no rule can open.
    pub is_proxy: bool,
    /// Whether the destination is an address in this proxy's range of synthetic addresses.
    pub is_fake_ip: bool,
    /// The synthetic addresses of the sandbox in which this proxy itself runs, if it may run in one.
    pub outer_range: Option<IpNet>,
    pub policy: &'a Policy,
    pub profile: &'a Profile,
    /// This differs from the name of `profile` if the policy lacks the caller's profile.
    pub profile_name: &'a str,
    pub now: SystemTime,
}

/// Who reads the advice.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reader {
    /// It must not learn a resolved address, a rule's `networks` or the proxy's folders.
    Sandbox,
    Operator,
}

impl<'a> Advice<'a> {
    /// Returns one line that fits in an HTTP reason phrase, which is all that most clients show.
    pub fn summary(&self) -> String {
        let target = self.facts.target;
        let git = self.facts.request.and_then(RequestLine::git);
        let nearest =
            self.rule.and_then(Rule::git).filter(|_| self.reason == Reason::RefNotAllowed);
        (self.reason.info().message)(&MessageArgs {
            destination: &self.destination(),
            host: Some(&target.host),
            port: target.port,
            profile: self.profile_name,
            protocol: self.rule.map(|rule| rule.protocol_on(target.port)),
            is_request_rule: self.rule.is_some_and(|rule| rule.inspection.is_some()),
            content: self.facts.content,
            request: self.facts.request,
            has_git_rule: self.profile.git_rules(target).next().is_some(),
            refused_update: nearest.zip(git.as_ref()).and_then(|(it, git)| it.refused(git).next()),
        })
    }

    /// Returns `HOST:PORT`, or for a DNS query the host and any type that needs a lookup.
    pub fn destination(&self) -> String {
        let target = self.facts.target;
        match self.facts.content {
            Some(Content::Query(kind)) => format!("{} ({kind})", target.host),
            _ if self.has_port => target.to_string(),
            _ => target.host.to_string(),
        }
    }

    /// Returns the policy edit that would allow the attempt, for the sandbox to read.
    pub fn remedy(&self) -> Option<String> {
        self.policy_remedy(Reader::Sandbox)
    }

    /// Returns the same edit as `remedy`, with real values in place of its placeholders.
    pub fn operator_remedy(&self) -> Option<String> {
        self.policy_remedy(Reader::Operator)
    }

    /// Returns the fix on one line, for the user of `sandgate run`. If it has a flag, that is last.
    pub fn flag_remedy(&self) -> String {
        if let Some(remedy) = self.host_port_remedy(Reader::Operator) {
            return remedy;
        }
        let plan = match (self.reason.info().remedy, self.plan(Reader::Operator)) {
            (Remedy::EditRules, Ok(plan)) => plan,
            _ => {
                let summary = (self.reason != Reason::NotListed).then(|| self.summary());
                let parts: Vec<_> = summary.into_iter().chain(self.operator_remedy()).collect();
                return parts.join(". ");
            }
        };
        let mut parts = Vec::new();
        if !plan.deny_rules.is_empty() {
            let rules = self.places(&plan.deny_rules, Reader::Operator);
            parts.push(format!("a deny rule wins over any --allow, so remove or narrow {rules}"));
        }
        if let Some(rule) = &plan.rule {
            if !rule.paths.is_empty() && self.facts.request.is_some() {
                parts.push(self.summary());
            }
            if self.reason == Reason::PrivateAddress && self.profile.mode == Mode::Observe {
                parts.push("--observe never allows or proposes a private address".into());
            }
            parts.extend(self.cautions(&plan, rule, Reader::Operator));
            parts.push(format!("to permit it: {}", rule.to_flag()));
        }
        parts.join("; ")
    }

    fn plan(&self, reader: Reader) -> Result<Plan<'a>, Obstacle<'a>> {
        let Self { profile, facts, has_port, is_proxy, is_fake_ip, outer_range, now, .. } = *self;
        let may_show_address = reader == Reader::Operator;
        Denied {
            profile,
            facts,
            has_port,
            is_proxy,
            is_fake_ip,
            outer_range,
            may_show_address,
            now,
        }
        .plan()
    }

    /// Returns the fix for a port of `localhost` under `sandgate run`. Clients take that name to mean
    /// the sandbox's own loopback, so an allow rule would not help them.
    fn host_port_remedy(&self, reader: Reader) -> Option<String> {
        let target = self.facts.target;
        let is_localhost = match target.host {
            Host::Ip(ip) => {
                [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].contains(&ip)
            }
            Host::Name(_) => target.host.is_localhost(),
        };
        let is_closed = matches!(
            self.reason,
            Reason::NotListed | Reason::PortNotAllowed | Reason::PrivateAddress | Reason::DenyRule
        );
        if !(self.profile.is_for_run() && is_localhost && is_closed && self.has_port) {
            return None;
        }
        let plan = self.plan(reader).ok()?;
        let mut parts = Vec::new();
        if plan.deny_rules.is_empty() {
            parts.push(
                "no server inside the sandbox took it, and the host's loopback is closed".into(),
            );
        } else {
            let rules = self.places(&plan.deny_rules, reader);
            parts.push(format!("a deny rule wins over --host-port, so remove or narrow {rules}"));
        }
        if plan.is_new_route {
            parts.push(format!("to permit it: --host-port {}", target.port));
        }
        Some(parts.join("; ")).filter(|_| plan.is_new_route || plan.rule.is_none())
    }

    fn policy_remedy(&self, reader: Reader) -> Option<String> {
        if let Some(remedy) = self.host_port_remedy(reader) {
            return Some(format!("Under `sandgate run`, {remedy}"));
        }
        match self.reason.info().remedy {
            Remedy::EditRules => Some(match self.plan(reader) {
                Ok(plan) => self.describe_plan(&plan, reader),
                Err(obstacle) => self.describe_obstacle(obstacle, reader),
            }),
            Remedy::Text(text) => Some(text.into()),
            Remedy::None => None,
        }
    }

    fn describe_plan(&self, plan: &Plan<'_>, reader: Reader) -> String {
        let place = |rule| self.places(&[rule], reader);
        let opening = match (&plan.deny_rules[..], plan.edit) {
            ([_, ..], _) => {
                let rules = self.places(&plan.deny_rules, reader);
                let text = format!("Deny wins over allow: to allow it, remove or narrow {rules}.");
                if plan.rule.is_none() {
                    return text;
                }
                text + " Then"
            }
            (_, Some(RuleEdit::Renew(rule))) => {
                format!("To allow it again, give {} a later `expires`. Or", place(rule))
            }
            (_, Some(RuleEdit::AddMethod(rule))) => {
                format!("Add the method to {}. Or, to allow only this request,", place(rule))
            }
            (_, Some(RuleEdit::AddRecordKind(rule, kind))) => {
                let caution = match &rule.pattern {
                    Pattern::NamePattern(names) if !names.is_wildcard() => "",
                    _ => {
                        " That rule has a wildcard, so the sandbox could then exchange data with \
                         the name server of every name that it matches."
                    }
                };
                format!(
                    "Add {kind} to `dns` in {}.{caution} Or, to allow it only for this host,",
                    place(rule)
                )
            }
            (_, Some(RuleEdit::AddPaths(rule, count))) => {
                let paths = if count == 1 { "path" } else { "paths below" };
                format!("Add the {paths} to {}. Or, to allow only this request,", place(rule))
            }
            (_, None) => "To allow it,".into(),
        };
        let Some(rule) = &plan.rule else { return String::new() };
        // A flood of denials spends much of its time here, so the text is allocated once.
        let mut text = String::with_capacity(512);
        text.extend([
            &opening,
            " add this to the `allow` list of profile ",
            self.profile_name,
            ":\n\n",
        ]);
        let indentation = " ".repeat(self.allow_layout().map_or(2, |layout| layout.indentation));
        // The notes are YAML comments, so that the whole block can be pasted. The rule comes last.
        for note in self.notes(plan, rule, reader) {
            let (first, rest) = note.split_at_checked(1).unwrap_or_default();
            text.extend([&indentation, "# ", &first.to_uppercase(), rest, ".\n"]);
        }
        text + &indentation + "- " + &rule.to_yaml(reader == Reader::Operator)
    }

    fn allow_layout(&self) -> Option<ListLayout> {
        self.policy.allow_layouts.get(self.profile_name).copied()
    }

    /// Returns what a reader needs to know in order to put `rule` into a policy file.
    fn notes(&self, plan: &Plan<'_>, rule: &NewRule<'_>, reader: Reader) -> Vec<String> {
        let mut notes = Vec::new();
        let layout_note = self.allow_layout().and_then(|layout| match layout.style {
            ListStyle::Lines => None,
            ListStyle::EmptyBrackets => Some("first delete the `[]` after `allow:`"),
            ListStyle::Brackets => Some("put it inside the list's brackets, without its `-`"),
            ListStyle::Single => {
                Some("put it and the present value of `allow` in brackets, without its `-`")
            }
        });
        notes.extend(layout_note.map(String::from));
        match (reader, &rule.networks) {
            (Reader::Sandbox, Networks::Resolved(_)) => notes.push(
                "replace ITS_ADDRESS with the `address` of this denial's line in the proxy's audit \
                 log, if that is an address that the sandbox should reach. A loopback address is \
                 the host's, not the sandbox's own"
                    .into(),
            ),
            (Reader::Sandbox, Networks::SameAs(other)) => notes.push(format!(
                "replace ITS_NETWORKS with the `networks` of {}",
                self.places(&[other], reader)
            )),
            (_, Networks::None) if self.facts.known_address().is_none() && plan.is_new_route => {
                notes.push(
                    "the name's address is checked next. If it is private or on a deny list, the \
                     next denial says what else to change"
                        .into(),
                );
            }
            _ => {}
        }
        if self.allow_layout().is_none() {
            let place = match self.profile_name {
                DEFAULT_PROFILE => "at the top level of the policy".into(),
                name => format!("under `profiles.{name}`"),
            };
            notes.push(format!("if there is no such list, create it {place}"));
        }
        notes.extend(self.cautions(plan, rule, reader));
        notes
    }

    /// Returns the ways in which `rule` may do something other than what the reader expects.
    fn cautions(&self, plan: &Plan<'_>, rule: &NewRule<'_>, reader: Reader) -> Vec<String> {
        let mut cautions = Vec::new();
        let is_address = matches!(self.facts.target.host, Host::Ip(_));
        if self.is_loopback(reader) && is_address && self.profile.is_for_run() {
            cautions.push(
                "no server inside the sandbox took it. A rule would send it to the host's loopback \
                 instead, but only for a client that asks the proxy"
                    .into(),
            );
        } else if self.is_loopback(reader) {
            cautions.push("this is the host's loopback, not the sandbox's own".into());
        }
        if rule.ports.is_empty() {
            cautions.push("the rule allows ports 80 and 443, so append :PORT for another".into());
        }
        if let Networks::Synthetic(range) = rule.networks {
            cautions.push(format!(
                "the name has a changing, synthetic address in {range}, as it does when \
                 this proxy runs inside another sandbox, whose proxy must allow the name too"
            ));
        }
        if self.reason == Reason::SniMismatch {
            cautions.push(
                "the TLS server name is missing, and a client that sends it needs no new rule"
                    .into(),
            );
        }
        if plan.lacks_secret {
            cautions.push("the new rule injects no secret, unlike the host's present one".into());
        }
        if let Some(deny_rule) = plan.partial_deny_rule {
            let place = self.places(&[deny_rule], reader);
            cautions.push(format!("{place} still denies some ports or requests of this host"));
        }
        cautions
    }

    fn describe_obstacle(&self, obstacle: Obstacle<'_>, reader: Reader) -> String {
        let why = match obstacle {
            Obstacle::Udp => "UDP is always blocked, so use TCP",
            Obstacle::Proxy => {
                "it leads to the proxy itself, which serves sandboxes only at http://sandgate.internal"
            }
            Obstacle::StaleSyntheticAddress => {
                "it is a synthetic address from the proxy's DNS. Connect by name, or look it up again"
            }
            Obstacle::MalformedHello => "the client must send a complete, valid TLS ClientHello",
            Obstacle::OtherHost => {
                "use the same host name in the request to the proxy and inside the connection"
            }
            Obstacle::NotDecrypted => {
                "the host's requests are inspected, and this connection could not be. Connect again. \
                 To inspect TLS, the proxy needs a CA (--ca-dir)"
            }
            Obstacle::Inspected(rule) => &format!(
                "the port is inspected because of {}, so it carries only HTTPS, and plain HTTP/1.1 \
                 where a rule allows that. Other protocols, such as gRPC without TLS, pass only if \
                 no rule for the port has `methods`, `paths` or `inject`",
                self.places(&[rule], reader)
            ),
            Obstacle::Git(rule) => {
                let place = |rule: &Rule| self.places(&[rule], reader);
                let rule = self.rule.filter(|it| it.git().is_some()).unwrap_or(rule);
                return git::describe_edit(self.profile, self.facts, rule, self.now, place);
            }
            Obstacle::UnlistableMethod => {
                return "No rule can list this method. Only a rule without `methods` allows it."
                    .into();
            }
            Obstacle::UnlistablePath => {
                return "No rule is suggested, because the path is too long, does not begin with `/`, \
                        or can be read in too many ways. A rule without `paths` allows every path."
                    .into();
            }
            Obstacle::UnspecifiedAddress => {
                return "No rule is suggested, because it would open the loopback of the proxy's \
                        machine. To reach a server inside the sandbox, connect to localhost."
                    .into();
            }
            Obstacle::UnspecifiedAnswer => {
                return "No rule is suggested, because the name server or the hosts file gives the \
                        name no real address, which is how many of them block a name. A rule would \
                        open the loopback of the proxy's machine instead."
                    .into();
            }
            Obstacle::Metadata => {
                return "No rule is suggested, because the address is link-local or a cloud's \
                        metadata service, which can hand out the machine's credentials. Only a rule \
                        that names the exact address opens it."
                    .into();
            }
        };
        format!("No rule can allow this: {why}.")
    }

    /// Names rules by where they are written, as in "the rule at policy.yaml:7".
    fn places(&self, rules: &[&Rule], reader: Reader) -> String {
        let place = |rule: &&Rule| {
            let location = self.policy.location_of(rule);
            if self.policy.sources[rule.position.file()].kind == SourceKind::Flag {
                return format!("the {location} rule for {rule}");
            }
            let is_hidden = reader == Reader::Sandbox && Path::new(&location).is_absolute();
            let file_name = location.rsplit('/').next().filter(|_| is_hidden);
            format!("the rule at {}", file_name.unwrap_or(&location))
        };
        rules.iter().map(place).collect::<Vec<_>>().join(" and ")
    }

    fn is_loopback(&self, reader: Reader) -> bool {
        let is_new_address = matches!(self.reason, Reason::NotListed | Reason::PrivateAddress);
        let host = &self.facts.target.host;
        let may_show_address = reader == Reader::Operator || matches!(host, Host::Ip(_));
        let address = self.facts.known_address().filter(|_| may_show_address);
        is_new_address && (host.is_localhost() || address.is_some_and(|it| it.ip().is_loopback()))
    }
}
