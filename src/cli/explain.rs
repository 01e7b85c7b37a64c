//! `sandgate explain`

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::SystemTime;

use anstyle::AnsiColor;
use http::Method;
use serde_json::json;

use super::{Format, Status, invalid, invalid_policy, print};
use crate::control::source;
use crate::model::{Address, Decision, Host, Protocol};
use crate::policy::{
    Advice, DEFAULT_PROFILE, Facts, Policy, Profile, TestRequest, Verdict, parse_method,
    parse_test_request,
};
use crate::telemetry::Time;

#[derive(clap::Args)]
pub struct Args {
    /// HOST[:PORT], on port 443 by default; or a URL, after a method if that is not GET
    #[arg(value_name = "[METHOD] DESTINATION", required = true, num_args = 1..=2)]
    words: Vec<String>,

    /// The request's method, if it is not given before the URL
    #[arg(long, value_parser = parse_method)]
    method: Option<Method>,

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
    let words: Vec<_> = args
        .method
        .iter()
        .map(Method::as_str)
        .chain(args.words.iter().map(String::as_str))
        .collect();
    let TestRequest { target, request } = match parse_test_request(&words.join(" ")) {
        Ok(inquiry) => inquiry,
        Err(why) => return invalid(why),
    };
    if matches!(target.host, Host::Ip(_)) && args.resolves_to.is_some() {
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
    let (now, by_name) =
        (SystemTime::now(), Facts { request: request.as_ref(), ..Facts::of(&target) });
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
        Some(Advice {
            reason: self.verdict.reason()?,
            target,
            has_port: true,
            profile: &self.profile.name,
            rule,
        })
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

    /// What is done to requests there, if they are read.
    fn inspection(&self) -> Option<String> {
        let asked = if self.facts.request.is_some() { "" } else { ": give a method and a URL" };
        self.profile.inspects(self.facts).then(|| format!("each is judged by itself{asked}"))
    }

    /// The headers that are added, and the names of their secrets.
    fn injections(&self) -> Vec<String> {
        let is_sent = self.protocol().is_some_and(|protocol| protocol != Protocol::Http);
        let request = self.facts.request.filter(|_| is_sent);
        let found =
            request.map(|it| self.profile.injections(self.facts.target, it, SystemTime::now()));
        let added = found.unwrap_or_default().added.into_iter();
        added.map(|inject| format!("{} from secret {}", inject.header, inject.secret)).collect()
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
            ("requests", self.inspection()),
            ("injects", Some(self.injections().join(", ")).filter(|text| !text.is_empty())),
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
            "inspected": self.profile.inspects(self.facts),
            "injects": self.injections(),
            "message": self.summary(),
            "revision": self.policy.revision(),
        })
    }
}
