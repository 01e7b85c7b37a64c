//! A policy's own `tests`.

use std::time::SystemTime;

use http::Method;

use super::decide::{Facts, Verdict};
use super::document::parse_method;
use super::finding::{Finding, Findings, Position, Severity};
use super::pattern::parse_destination;
use super::{Policy, ProfileId};
use crate::model::{Reason, RequestLine, Target};

/// One host in an entry of `tests`.
#[derive(Clone, Debug)]
pub struct PolicyTest {
    pub profile: ProfileId,
    pub target: Target,
    pub request: Option<RequestLine>,
    pub is_allowed: bool,
    pub position: Position,
}

/// What a test, or `explain`, asks about.
#[derive(Clone, Debug)]
pub struct TestRequest {
    pub target: Target,
    pub request: Option<RequestLine>,
}

/// Parses `HOST[:PORT]` or `[METHOD] URL`. A URL with a path and no method is a GET.
pub fn parse_test_request(text: &str) -> Result<TestRequest, String> {
    let (method, place) = match text.trim().split_once(' ') {
        Some((method, place)) => (Some(parse_method(method)?), place.trim()),
        None => (None, text.trim()),
    };
    let authority = place.find("://").map_or(0, |at| at + 3);
    let (site, path) = place.split_at(
        place[authority..].find(['/', '?', '#']).map_or(place.len(), |at| authority + at),
    );
    if authority == 0 && method.is_none() && !path.is_empty() {
        return Err("this must be one host, or a URL that begins with https:// or http://".into());
    }
    let path = path.split(['?', '#']).next().filter(|path| !path.is_empty()).unwrap_or("/");
    let method = method.or((path != "/").then_some(Method::GET));
    let path = path.parse().map_err(|_| "the path has a character that must be percent-encoded")?;
    Ok(TestRequest {
        target: parse_destination(site)?,
        request: method.map(|method| RequestLine::new(method, path)),
    })
}

impl Policy {
    /// Runs the policy's tests. Returns their failures, and the warnings from compiling it.
    pub fn check(&self, now: SystemTime) -> Findings {
        // Tests describe the files, so a flag that opens more does not fail them.
        let written = self.without_overrides.as_deref().unwrap_or(self);
        let failures = self.tests.iter().filter_map(|test| test.run(written, now));
        Findings(failures.chain(self.warnings.iter().cloned()).collect())
    }
}

impl PolicyTest {
    /// Tests describe the lists, so what `observe` mode lets through counts as denied.
    fn run(&self, policy: &Policy, now: SystemTime) -> Option<Finding> {
        let profile = policy.profile(self.profile);
        let facts = Facts { request: self.request.as_ref(), ..Facts::of(&self.target) };
        let (name, target) = match &self.request {
            Some(request) => {
                (&profile.name, format!("{} {}{}", request.method, self.target, request.path()))
            }
            None => (&profile.name, self.target.to_string()),
        };
        let (severity, outcome) = match profile.decide(facts, now) {
            Verdict::Allow(_) if self.is_allowed => return None,
            Verdict::Allow(rule) => (
                Severity::Error,
                format!("allows {target}, by `{rule}` at {}", policy.origin(rule)),
            ),
            _ if !self.is_allowed => return None,
            // The calendar must not turn a policy that passed into one that cannot start.
            Verdict::Observe(Reason::Expired) | Verdict::Deny(Reason::Expired, _) => {
                (Severity::Warning, format!("no longer allows {target}, whose rule has expired"))
            }
            Verdict::Observe(reason) | Verdict::Deny(reason, _) => {
                (Severity::Error, format!("does not allow {target} ({reason})"))
            }
        };
        let message = format!("test failed: profile {name} {outcome}: change the rule or the test");
        Some(self.position.problem(message).into_finding(severity, &policy.sources))
    }
}
