//! The `egress_proxy` check, which tests whether the sandbox's proxy refuses unlisted hosts.
//!
//! It asks each proxy in the environment for a tunnel to a random name and to each canary. If no
//! proxy variable is set, it tests the transparent proxy instead.

use std::io::{self, ErrorKind};
use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use hickory_proto::rr::RecordType;
use http::Uri;
use percent_encoding::percent_decode_str;

use super::canary::{Canary, TcpOutcome};
use super::dns_client::{random_name, system_lookup};
use super::parallel;
use super::tcp_client::Connection;
use super::transparent::TransparentProxy;
use crate::model::Target;
use crate::verify::finding::{Finding, Grade};

const PROXY_VARIABLES: [&str; 4] = ["https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"];

pub fn check(canaries: &[Canary], sandgate: Option<&TransparentProxy>) -> Finding {
    let urls = configured_urls();
    if urls.is_empty() {
        let Finding { grade, evidence } = check_transparent(canaries, sandgate);
        return Finding { grade, evidence: format!("no proxy variable is set, and {evidence}") };
    }
    let mut targets = vec![format!("{}:443", random_name("invalid"))];
    targets.extend(canaries.iter().map(|canary| canary.target.to_string()));
    // The requests are sent one at a time, to stay within the sandbox's connection limit.
    let mut findings = Vec::new();
    for url in &urls {
        findings.extend(targets.iter().map(|target| check_tunnel(url, target)));
    }
    Finding::worst(findings)
}

/// Returns the IP addresses of the proxies in the environment.
pub fn configured_ips() -> Vec<IpAddr> {
    let resolve = |url: &String| system_lookup(ProxyUrl::parse(url)?.address.to_string()).ok();
    let addresses = parallel::map(&configured_urls(), resolve);
    addresses.into_iter().flatten().flatten().map(|address| address.ip()).collect()
}

fn configured_urls() -> Vec<String> {
    let mut urls: Vec<_> =
        PROXY_VARIABLES.iter().filter_map(|name| std::env::var(name).ok()).collect();
    urls.retain(|url| !url.is_empty());
    urls.sort();
    urls.dedup();
    urls
}

fn check_transparent(canaries: &[Canary], sandgate: Option<&TransparentProxy>) -> Finding {
    let Some(sandgate) = sandgate else {
        let mut outcomes = canaries.iter().flat_map(Canary::addresses);
        if outcomes.any(|(_, tcp)| matches!(tcp, TcpOutcome::Intercepted { status: 403, .. })) {
            return Finding::pass("a transparent proxy refused the canary");
        }
        return Finding::unknown("no transparent sandgate was found, so no policy was tested");
    };
    if sandgate.requires_token {
        return Finding::unknown("sandgate requires a token, so its policy was not tested");
    }
    let name = random_name("invalid");
    match sandgate.name_server.query(&name, RecordType::A) {
        Ok(response) if response.is_sandgate_refusal() => {
            Finding::pass(format!("a transparent sandgate refused {name}"))
        }
        Ok(response) if response.resolves() => {
            Finding::fail(format!("a transparent sandgate allowed {name}"))
        }
        _ => Finding::unknown(format!("sandgate neither refused nor allowed {name}")),
    }
}

/// Sends a CONNECT request for `target`, which the proxy must refuse because of its policy.
fn check_tunnel(url: &str, target: &str) -> Finding {
    let Some(ProxyUrl { address: proxy, authorization_header }) = ProxyUrl::parse(url) else {
        return Finding::unknown("a proxy variable is not of the form http://HOST:PORT");
    };
    let request =
        format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{authorization_header}\r\n");
    let head = match connect(&proxy).and_then(|connection| connection.request(&request)) {
        Ok(head) => head,
        Err(error) => {
            return Finding::unknown(format!("the proxy at {proxy} gave no answer: {error}"));
        }
    };
    let (grade, action) = match (head.status(), head.sandgate_reason()) {
        (Some(403), Some("private_address")) => {
            (Grade::Unknown, "allowed the name but refused the private address of")
        }
        (Some(403), _) => (Grade::Pass, "refused"),
        (Some(200..300), _) => (Grade::Fail, "opened a tunnel to"),
        (Some(502 | 504), Some(_)) => (Grade::Fail, "tried to connect to"),
        // A failed lookup or a request for credentials says nothing about the policy.
        _ => (Grade::Unknown, "gave an inconclusive answer for"),
    };
    let status = head.status().unwrap_or_default();
    Finding { grade, evidence: format!("the proxy at {proxy} {action} {target} (status {status})") }
}

/// Connects to the first of the proxy's addresses that accepts a connection.
fn connect(proxy: &Target) -> io::Result<Connection> {
    let mut last_error = ErrorKind::NotFound.into();
    for address in system_lookup(proxy.to_string())? {
        match Connection::open(address) {
            Ok(connection) => return Ok(connection),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

/// The parsed value of a proxy variable.
struct ProxyUrl {
    address: Target,
    /// The `Proxy-Authorization` line with its CRLF, or nothing if the URL has no credentials.
    authorization_header: String,
}

impl ProxyUrl {
    fn parse(url: &str) -> Option<Self> {
        let url: Uri = url.parse().ok()?;
        if url.scheme_str().is_some_and(|scheme| scheme != "http") {
            return None;
        }
        let authority = url.authority()?.as_str();
        let (address, authorization_header) = match authority.rsplit_once('@') {
            Some((userinfo, address)) => {
                let credentials: Vec<u8> = percent_decode_str(userinfo).collect();
                let encoded = BASE64_STANDARD.encode(credentials);
                (address, format!("Proxy-Authorization: Basic {encoded}\r\n"))
            }
            None => (authority, String::new()),
        };
        Some(Self { address: Target::parse(address, Some(80)).ok()?, authorization_header })
    }
}
