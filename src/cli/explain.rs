//! `sandgate explain` decides one connection or request offline, and prints the decision.
//!
//! It judges in the same order as the proxy, so it reports the same reason.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use anstyle::AnsiColor;
use http::Method;
use serde_json::json;

use super::output::{Format, Status, invalid_input, invalid_policy, print};
use crate::authz::LOCAL_API_HOST;
use crate::authz::fake_ip::FakeIpRange;
use crate::control::source;
use crate::model::{
    Address, Content, Decision, GitBody, GitOperation, Host, Protocol, Reason, RecordKind,
    parse_any_sandbox_id,
};
use crate::policy::{
    Advice, DEFAULT_PROFILE, Facts, Injection, Mode, Opening, Placement, Policy, Profile,
    TestRequest, Verdict, parse_method, parse_test_request,
};
use crate::telemetry::{Time, console};

const EXAMPLES: &str = "\
Examples:
  Ask about a host, on port 443:
    sandgate explain api.example.com --policy policy.yaml

  Ask about another port, for the profile `build`:
    sandgate explain git.example.com:22 --profile build --policy policy.yaml

  Ask about one HTTP request:
    sandgate explain POST https://api.example.com/v1/jobs --policy policy.yaml

  Ask about a push, where a colon before a ref deletes it:
    sandgate explain git push https://git.test/acme/app refs/heads/fix --policy policy.yaml

  Ask about a DNS query:
    sandgate explain _mongodb._tcp.db.example.com --dns SRV --policy policy.yaml

  Ask about a host that resolves to a private address:
    sandgate explain db.test:5432 --resolves-to 10.1.0.5 --policy policy.yaml";

/// Show whether a policy allows a destination, and why
///
/// This sends no traffic and does no DNS lookup. The exit status is 0 if the destination is
/// allowed, 1 if it is denied, and 2 if an input is invalid.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// HOST (for port 443), HOST:PORT or a URL. An HTTP method can come before a URL, and the
    /// default is GET. For Git, write `git fetch URL` or `git push URL REF...`
    #[arg(value_name = "[METHOD] DESTINATION", required = true, num_args = 1..)]
    destination: Vec<String>,

    /// HTTP method of the request, as an alternative to writing it before the URL
    #[arg(long, value_parser = parse_method)]
    method: Option<Method>,

    /// Policy file, or folder of policy files
    #[arg(long, value_name = "PATH", env = "SANDGATE_POLICY")]
    policy: PathBuf,

    /// Profile whose rules apply
    #[arg(long, value_name = "NAME", default_value = DEFAULT_PROFILE)]
    profile: String,

    /// Id of the sandbox that pushes, for `{sandbox}` in a rule's refs
    #[arg(long, value_name = "ID", value_parser = parse_any_sandbox_id)]
    sandbox: Option<Arc<str>>,

    /// Assume that the host name resolves to this IP address, and check the address too
    #[arg(long, value_name = "ADDRESS")]
    resolves_to: Option<IpAddr>,

    /// Ask about a DNS query for the name's SRV, TXT or MX records, instead of a connection
    #[arg(long, value_name = "TYPE", value_parser = parse_record_kind, conflicts_with = "resolves_to")]
    dns: Option<RecordKind>,

    /// Output format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

fn parse_record_kind(text: &str) -> Result<RecordKind, &'static str> {
    text.parse().map_err(|_| "expected SRV, TXT or MX")
}

/// Returns advice if one of two words is a DNS record type, as `dig` takes it.
fn record_type_advice(destination: &str) -> Option<String> {
    let (first, second) = destination.split_once(' ')?;
    [(first, second), (second, first)].into_iter().find_map(|(word, name)| {
        let (word, name) = (word.to_ascii_uppercase(), name.escape_debug());
        let advice = match &*word {
            _ if parse_record_kind(&word).is_ok() => {
                format!("write `sandgate explain {name} --dns {word}`")
            }
            "A" | "AAAA" => {
                "leave it out, because a name resolves if a port of it is allowed".into()
            }
            "ANY" | "CAA" | "CNAME" | "NS" | "PTR" | "SOA" => {
                "--dns asks about SRV, TXT and MX, and no rule can allow this type".into()
            }
            _ => return None,
        };
        Some(format!("{word} is a DNS record type, not an HTTP method: {advice}"))
    })
}

pub fn run(args: &Args) -> Status {
    let mut destination = args.destination.join(" ");
    if let Some(method) = &args.method {
        destination = format!("{method} {destination}");
    }
    if let Some(advice) = record_type_advice(&destination).filter(|_| !destination.contains("://"))
    {
        return invalid_input(advice);
    }
    let TestRequest { target, mut request } = match parse_test_request(&destination) {
        Ok(parsed) => parsed,
        Err(error) => {
            let destination = destination.escape_debug();
            return invalid_input(format_args!("invalid destination `{destination}`: {error}"));
        }
    };
    if let (Some(request), Some(id)) = (&mut request, &args.sandbox)
        && let GitBody::Push(push) = &request.git_body
    {
        request.git_body = GitBody::push(id.clone(), push.updates.clone());
    }
    if matches!(target.host, Host::Ip(_)) && args.resolves_to.is_some() {
        return invalid_input(format_args!(
            "{} is already an IP address: remove --resolves-to",
            target.host
        ));
    }
    if args.dns.is_some() && (request.is_some() || matches!(target.host, Host::Ip(_))) {
        return invalid_input("--dns asks about a name: give one, with no method or path");
    }
    let policy = match source::load(&args.policy) {
        Ok(policy) => policy,
        Err(error) => return invalid_policy(&error),
    };
    let profile = match policy.require_profile(&args.profile) {
        Ok(profile) => profile,
        Err(error) => return invalid_input(error),
    };

    let now = SystemTime::now();
    let query = args.dns.map(Content::Query);
    let facts = Facts {
        target: &target,
        address: args.resolves_to.map(Address::new),
        content: query.as_ref(),
        request: request.as_ref(),
    };
    let denied_at =
        facts.first_denial(Opening::Request, |known| profile.decide(known, now).outcome());
    let judged = denied_at.map_or(facts, |at| facts.known_at(at, Opening::Request));
    let verdict = profile.decide(judged, now);

    let explanation = Explanation { policy: &policy, profile, facts, verdict, now };
    match args.format {
        Format::Text => print(explanation.to_text()),
        Format::Json => print(explanation.to_json()),
    }
    if verdict.reason() == Some(Reason::RefNotAllowed) && args.sandbox.is_none() {
        console::note("if a pattern has {sandbox}, give the sandbox's id with --sandbox");
    }
    if verdict.passes() { Status::Success } else { Status::Failure }
}

/// A verdict, with everything that is needed to print it.
struct Explanation<'a> {
    policy: &'a Policy,
    profile: &'a Profile,
    facts: Facts<'a>,
    verdict: Verdict<'a>,
    now: SystemTime,
}

impl Explanation<'_> {
    fn record_kind(&self) -> Option<RecordKind> {
        self.facts.content.and_then(Content::record_kind)
    }

    fn is_inspected(&self) -> bool {
        self.record_kind().is_none() && self.profile.inspects(self.facts)
    }

    fn to_text(&self) -> String {
        let colour = if self.verdict.passes() { AnsiColor::Green } else { AnsiColor::Red };
        let style = colour.on_default().bold();
        let mut text = format!("{style}{}{style:#}: {}", self.decision(), self.summary());
        for (label, value) in self.details() {
            text += &format!("\n  {label:9}{value}");
        }
        if let Some(fix) = self.fix() {
            text += &format!("\n\n{fix}");
        }
        text
    }

    fn to_json(&self) -> serde_json::Value {
        let rule = self.verdict.rule();
        let mut value = json!({
            "decision": self.decision(),
            "host": self.facts.target.host,
            "port": self.facts.target.port,
            "profile": self.profile.name,
            "address": self.facts.address.map(Address::ip),
            "reason": self.verdict.reason(),
            "rule": rule,
            "source": rule.map(|rule| self.policy.location_of(rule)),
            "expires": rule.and_then(|rule| rule.expires).map(Time),
            "protocol": self.protocol(),
            "inspected": self.is_inspected(),
            "injects": self.injected_secrets(),
            "message": self.summary(),
            "revision": self.policy.revision(),
        });
        if let Some(kind) = self.record_kind() {
            value["record_type"] = json!(kind);
            value["port"] = json!(null);
        }
        value
    }

    /// Returns the labelled lines that follow the summary in the text format.
    fn details(&self) -> Vec<(&'static str, String)> {
        let mut details = Vec::new();
        if let Some(reason) = self.verdict.reason() {
            details.push(("reason", reason.to_string()));
        }
        if let Some(rule) = self.verdict.rule() {
            details.push(("rule", format!("{rule} at {}", self.policy.location_of(rule))));
            if let Some(git) = rule.git() {
                details.push(("allows", git.to_string()));
            }
            if let Some(note) = &rule.reason {
                details.push(("note", note.escape_debug().to_string()));
            }
            if let Some(expires) = rule.expires {
                details.push(("expires", Time(expires).to_string()));
            }
        }
        if let Some(protocol) = self.protocol() {
            details.push(("protocol", protocol.to_string()));
        }
        if self.is_inspected() {
            let mut text = String::from("the proxy inspects each request to this host");
            if self.facts.request.is_none() {
                text += "; to check one, give a method and a URL";
            }
            let git = self.facts.request.and_then(|request| request.git());
            if git.is_some_and(|it| it.operation() == GitOperation::Push && it.push().is_none())
                && self.verdict.passes()
                && self.verdict.rule().is_some_and(|rule| rule.git().is_some())
            {
                text += "; to check the refs too, write `git push URL REF...`";
            }
            details.push(("requests", text));
        }
        let injected = self.injected_secrets();
        if !injected.is_empty() {
            details.push(("injects", injected.join(", ")));
        }
        if self.verdict.passes()
            && self.facts.known_address().is_none()
            && self.record_kind().is_none()
        {
            let text = "not checked; to check what the name resolves to, add --resolves-to ADDRESS";
            details.push(("address", text.into()));
        }
        details
    }

    fn decision(&self) -> Decision {
        match self.verdict {
            Verdict::Allow(_) => Decision::Allow,
            Verdict::Observe(_) => Decision::Observe,
            Verdict::Deny(..) => Decision::Deny,
        }
    }

    /// Returns `None` if a rule allows the destination.
    fn advice(&self) -> Option<Advice<'_>> {
        Some(Advice {
            reason: self.verdict.reason()?,
            rule: self.verdict.rule(),
            facts: self.facts,
            has_port: self.record_kind().is_none(),
            is_fake_ip: matches!(self.facts.target.host, Host::Ip(ip) if FakeIpRange::DEFAULT.contains(ip)),
            outer_range: FakeIpRange::DEFAULT.outer(),
            is_proxy: self.facts.target.host.to_string() == LOCAL_API_HOST,
            policy: self.policy,
            profile: self.profile,
            profile_name: &self.profile.name,
            now: self.now,
        })
    }

    /// Returns the change that puts the destination on the allowlist, even in observe mode.
    fn fix(&self) -> Option<String> {
        let mut profile = self.profile.clone();
        if self.verdict.passes() {
            profile.mode = Mode::Enforce;
        }
        Advice { profile: &profile, ..self.advice()? }.operator_remedy()
    }

    fn summary(&self) -> String {
        let Some(advice) = self.advice() else {
            let target = match self.record_kind() {
                Some(kind) => format!("{} ({kind})", self.facts.target.host),
                None => self.facts.target.to_string(),
            };
            return format!("{target} is on the allowlist of profile {}", self.profile.name);
        };
        if self.verdict.passes() {
            format!("{}, but the profile is in observe mode and lets it through", advice.summary())
        } else {
            advice.summary()
        }
    }

    /// Returns the protocol that the connection must carry, or `None` if it is denied.
    fn protocol(&self) -> Option<Protocol> {
        let port = self.facts.target.port;
        match self.verdict {
            _ if self.record_kind().is_some() => None,
            Verdict::Allow(rule) => Some(rule.protocol_on(port)),
            Verdict::Observe(_) => Some(Protocol::default_for(port)),
            Verdict::Deny(..) => None,
        }
    }

    /// Names each credential that the proxy would add to the request, and its secret.
    fn injected_secrets(&self) -> Vec<String> {
        // The proxy never sends a secret over plain HTTP.
        let (Some(request), Some(Protocol::Tls | Protocol::Tcp)) =
            (self.facts.request, self.protocol())
        else {
            return Vec::new();
        };
        let added = self.profile.injections(self.facts.target, request, self.now).added;
        let describe = |Injection { placement, secret, .. }: &Injection| match placement {
            Placement::Header(name, _) => format!("{name} from secret {secret}"),
            _ => format!("{placement} from secret {secret}"),
        };
        added.iter().map(|injection| describe(injection)).collect()
    }
}
