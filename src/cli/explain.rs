//! `sandgate explain`

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::SystemTime;

use anstyle::AnsiColor;
use serde_json::json;

use super::{Format, Status, invalid, invalid_policy, print};
use crate::model::{Address, Decision, Host, Protocol, Target};
use crate::observe::Time;
use crate::policy::{Advice, DEFAULT_PROFILE, Facts, Policy, Profile, Verdict, parse_destination};
use crate::source;

#[derive(clap::Args)]
pub struct Args {
    /// The destination, or its URL; the port defaults to 443
    #[arg(value_name = "HOST[:PORT]", value_parser = parse_destination)]
    target: Target,

    /// A policy file, or a folder of them
    #[arg(long, value_name = "PATH", env = "SANDGATE_POLICY")]
    policy: PathBuf,

    /// The profile that is asking
    #[arg(long, value_name = "NAME", default_value = DEFAULT_PROFILE)]
    profile: String,

    /// Also judge this address, as though the name had resolved to it
    #[arg(long, value_name = "ADDRESS")]
    resolves_to: Option<IpAddr>,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

struct Explanation<'a> {
    policy: &'a Policy,
    profile: &'a Profile,
    facts: Facts<'a>,
    verdict: Verdict<'a>,
}

pub fn run(args: &Args) -> Status {
    if matches!(args.target.host, Host::Ip(_)) && args.resolves_to.is_some() {
        return invalid("an address is not resolved: leave out --resolves-to");
    }
    let policy = match source::load(&args.policy) {
        Ok(policy) => policy,
        Err(error) => return invalid_policy(&error),
    };
    let profile = match policy.require_profile(&args.profile) {
        Ok(profile) => profile,
        Err(error) => return invalid(error),
    };
    // In the proxy's order: a name that is denied is never resolved.
    let (now, by_name) = (SystemTime::now(), Facts::of(&args.target));
    let facts = Facts { address: args.resolves_to.map(Address::new), ..by_name };
    let verdict = Some(profile.decide(by_name, now)).filter(|verdict| !verdict.passes());
    let verdict = verdict.unwrap_or_else(|| profile.decide(facts, now));

    let explanation = Explanation { policy: &policy, profile, facts, verdict };
    match args.format {
        Format::Text => print(explanation.text()),
        Format::Json => print(explanation.json()),
    }
    if verdict.passes() { Status::Success } else { Status::Finding }
}

impl Explanation<'_> {
    fn decision(&self) -> Decision {
        match self.verdict {
            Verdict::Allow(_) => Decision::Allow,
            Verdict::Observe(_) => Decision::Observe,
            Verdict::Deny(..) => Decision::Deny,
        }
    }

    fn advice(&self) -> Option<Advice<'_>> {
        let (target, rule) = (self.facts.target, self.verdict.rule());
        Some(Advice { reason: self.verdict.reason()?, target, profile: &self.profile.name, rule })
    }

    fn summary(&self) -> String {
        let (target, profile) = (self.facts.target, &self.profile.name);
        match (self.advice(), self.verdict) {
            (None, _) => format!("{target} is on the allowlist of profile {profile}"),
            (Some(advice), Verdict::Observe(_)) => {
                format!("{}, which only observes", advice.summary())
            }
            (Some(advice), _) => advice.summary(),
        }
    }

    fn protocol(&self) -> Option<Protocol> {
        let port = self.facts.target.port;
        let by_rule = self.verdict.rule().map(|rule| rule.protocol_on(port));
        self.verdict.passes().then(|| by_rule.unwrap_or(Protocol::default_for(port)))
    }

    fn text(&self) -> String {
        let (rule, passes) = (self.verdict.rule(), self.verdict.passes());
        let is_unresolved =
            matches!(self.facts.target.host, Host::Name(_)) && self.facts.address.is_none();
        let details = [
            ("reason", self.verdict.reason().map(|reason| reason.to_string())),
            ("rule", rule.map(|rule| format!("{rule} at {}", self.policy.origin(rule)))),
            ("note", rule.and_then(|rule| Some(rule.reason.as_ref()?.escape_debug().to_string()))),
            ("expires", rule.and_then(|rule| Some(Time(rule.expires?).to_string()))),
            ("protocol", self.protocol().map(|protocol| protocol.to_string())),
            ("address", (passes && is_unresolved).then(|| "not judged: give --resolves-to".into())),
        ];
        let style = if passes { AnsiColor::Green } else { AnsiColor::Red }.on_default().bold();
        let mut text = format!("{style}{}{style:#}: {}", self.decision(), self.summary());
        for (label, value) in details {
            text.extend(value.map(|value| format!("\n  {label:9}{value}")));
        }
        text.extend(
            self.advice().and_then(|advice| advice.remedy()).map(|fix| format!("\n\n{fix}")),
        );
        text
    }

    fn json(&self) -> serde_json::Value {
        let rule = self.verdict.rule();
        json!({
            "decision": self.decision(),
            "host": self.facts.target.host,
            "port": self.facts.target.port,
            "profile": self.profile.name,
            "address": self.facts.address.map(Address::ip),
            "reason": self.verdict.reason(),
            "rule": rule,
            "source": rule.map(|rule| self.policy.origin(rule)),
            "expires": rule.and_then(|rule| rule.expires).map(Time),
            "protocol": self.protocol(),
            "message": self.summary(),
            "revision": self.policy.revision(),
        })
    }
}
