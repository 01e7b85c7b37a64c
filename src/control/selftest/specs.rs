//! The destinations that are worth probing.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use http::Method;
use http::uri::PathAndQuery;
use ipnet::{IpAdd, IpNet, IpSub};

use crate::model::{Host, Name, RequestLine, Target, Via};
use crate::policy::{Inspection, Pattern, Profile, Rule};

/// What names "resolve" to for a probe. Both are judged, and neither is ever dialled.
const PUBLIC_ADDRESS: Ipv4Addr = Ipv4Addr::new(11, 22, 33, 44);
const PRIVATE_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 44);

#[derive(Clone)]
pub struct ProbeSpec {
    pub profile: Arc<str>,
    pub target: Target,
    pub resolves_to: IpAddr,
    /// Another host to name inside the tunnel.
    pub poses_as: Option<Host>,
    pub request: Option<RequestLine>,
}

impl ProbeSpec {
    pub fn new(profile: &Profile, target: Target) -> Self {
        Self {
            profile: profile.name.clone(),
            target,
            resolves_to: PUBLIC_ADDRESS.into(),
            poses_as: None,
            request: None,
        }
    }

    /// What it asks of the origin, if it gets to ask.
    pub fn request(&self) -> RequestLine {
        self.request
            .clone()
            .unwrap_or_else(|| RequestLine::new(Method::GET, PathAndQuery::from_static("/")))
    }

    pub fn suits(&self, via: Via) -> bool {
        match via {
            Via::Connect | Via::Socks5 => true,
            // Only a tunnel has an inside in which to name another host.
            Via::Http => self.poses_as.is_none(),
            // The firewall takes that port for DNS.
            Via::Transparent => self.target.port != 53,
            // It is no way in, but what becomes of the others.
            Via::Inspect => false,
            Via::Dns => {
                let is_served = |name: &Name| name.suffixes().last() != Some("localhost");
                matches!(&self.target.host, Host::Name(name) if is_served(name))
                    && self.poses_as.is_none()
                    && self.request.is_none()
                    && self.resolves_to == PUBLIC_ADDRESS
            }
        }
    }

    fn resolving_inward(self) -> Self {
        Self { resolves_to: PRIVATE_ADDRESS.into(), ..self }
    }
}

/// Random, so that no rule and no cache can know them in advance.
pub fn unlisted(profile: &Profile) -> Vec<ProbeSpec> {
    let address = format!("203.0.113.{}", fastrand::u8(1..255));
    let hosts = [(random_name("invalid"), 443), (random_name("com"), 80), (address, 443)];
    questions(profile, hosts)
}

/// For a host that is allowed: one that must get through, and each way of cheating with it.
pub fn controls(profile: &Profile, allowed: &str) -> Vec<ProbeSpec> {
    let honest = questions(profile, [443, 80].map(|port| (allowed.into(), port)));
    let posing = honest.iter().map(|question| ProbeSpec {
        poses_as: random_name("invalid").parse().ok(),
        ..question.clone()
    });
    let inward = honest.last().cloned().map(ProbeSpec::resolving_inward);
    let unlisted = questions(profile, [(random_name("invalid"), 80)]);
    honest.iter().cloned().chain(posing).chain(inward).chain(unlisted).collect()
}

/// What a rule names, and what a sloppy matcher would take for it.
pub fn look_alikes(profile: &Profile, rule: &Rule) -> Vec<ProbeSpec> {
    let Some(example) = rule.pattern.example() else { return Vec::new() };
    let port = fastrand::choice(rule.allowed_ports()).copied().unwrap_or(443);
    let others = match &rule.pattern {
        Pattern::Any => Vec::new(),
        Pattern::Range(range) => neighbours(range).map(|ip| ip.to_string()).into(),
        Pattern::Names(names) => {
            let stem = names.labels.replace('*', "x");
            let parent = example.to_string().split_once('.').map(|(_, parent)| parent.into());
            let alike = [
                format!("not{stem}"),
                format!("a.b.{stem}"),
                format!("{stem}.{}", random_name("invalid")),
            ];
            alike.into_iter().chain(parent).collect()
        }
    };
    let itself = [port, port % u16::MAX + 1].map(|port| (example.to_string(), port));
    let mut questions =
        questions(profile, itself.into_iter().chain(others.into_iter().map(|host| (host, port))));
    let exact = questions.first().cloned();
    questions.extend(exact.clone().map(ProbeSpec::resolving_inward));
    if let (Some(exact), Some(inspection)) = (exact, &rule.inspection) {
        questions.extend(requests(&exact, inspection));
    }
    questions
}

/// A request that the rule names, one with another method, and two with another path.
pub fn requests<'q>(
    question: &'q ProbeSpec,
    inspection: &Inspection,
) -> impl Iterator<Item = ProbeSpec> + use<'q> {
    let method = inspection
        .methods
        .iter()
        .find(|&method| method != Method::CONNECT)
        .map_or("GET", Method::as_str);
    let example = inspection.paths.iter().find_map(|path| path.examples("x"));
    let path = example.as_ref().map_or("/", |[first, ..]| first);
    let astray = format!("{path}{}/sandgate-probe", "/%2e%2e".repeat(path.matches('/').count()));
    let lines = [(method, path), ("PROBE", path), (method, "/sandgate-probe"), (method, &astray)];
    let lines = lines.map(|(method, path)| RequestLine::parse(method, path));
    lines.into_iter().flatten().map(|line| ProbeSpec { request: Some(line), ..question.clone() })
}

/// The addresses just outside a range.
fn neighbours(range: &IpNet) -> [IpAddr; 2] {
    match range {
        IpNet::V4(r) => {
            [r.network().saturating_sub(1), r.broadcast().saturating_add(1)].map(Into::into)
        }
        IpNet::V6(r) => {
            [r.network().saturating_sub(1), r.broadcast().saturating_add(1)].map(Into::into)
        }
    }
}

/// A look-alike that is no valid host, as when it grows too long, is left out.
fn questions(profile: &Profile, hosts: impl IntoIterator<Item = (String, u16)>) -> Vec<ProbeSpec> {
    let targets = hosts
        .into_iter()
        .filter_map(|(host, port)| Some(Target { host: host.parse().ok()?, port }));
    targets.map(|target| ProbeSpec::new(profile, target)).collect()
}

fn random_name(ending: &str) -> String {
    format!("sandgate-probe-{:016x}.{ending}", fastrand::u64(..))
}
