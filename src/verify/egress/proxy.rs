//! `egress_proxy`: whether the sandbox's proxy refuses what its policy does not list.

use std::io::{
    ErrorKind, {self},
};
use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use hickory_proto::rr::RecordType;
use http::Uri;
use percent_encoding::percent_decode_str;

use super::canary::{Canary, TcpOutcome};
use super::tcp_client::Connection;
use super::transparent::Sandgate;
use super::{in_parallel, lookup, random_name, worst};
use crate::model::Target;
use crate::verify::{Finding, Grade};

const PROXY_VARIABLES: [&str; 4] = ["https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"];

pub fn check(canaries: &[Canary], sandgate: Option<&Sandgate>) -> Finding {
    let urls = urls();
    if urls.is_empty() {
        return check_transparent(canaries, sandgate);
    }
    let mut targets = vec![format!("{}:443", random_name("invalid"))];
    targets.extend(canaries.iter().map(|canary| canary.target.to_string()));
    // The requests go in turn, so that they stay within the sandbox's connection limit.
    worst(urls.iter().flat_map(|url| targets.iter().map(|target| request_tunnel(url, target))))
}

/// The addresses of the proxies that the environment names.
pub fn addresses() -> Vec<IpAddr> {
    let found = in_parallel(&urls(), |url| lookup(parse_url(url)?.0.to_string()).ok());
    found.into_iter().flatten().flatten().map(|address| address.ip()).collect()
}

fn urls() -> Vec<String> {
    let mut urls: Vec<_> =
        PROXY_VARIABLES.iter().filter_map(|name| std::env::var(name).ok()).collect();
    urls.retain(|url| !url.is_empty());
    urls.sort();
    urls.dedup();
    urls
}

fn check_transparent(canaries: &[Canary], sandgate: Option<&Sandgate>) -> Finding {
    let mut outcomes = canaries.iter().flat_map(Canary::addresses);
    let (grade, evidence) = match sandgate {
        Some(sandgate) if sandgate.demands_token => {
            (Grade::Unknown, "sandgate demands a token, so its policy could not be tested".into())
        }
        Some(sandgate) => {
            let name = random_name("invalid");
            match sandgate.name_server.query(&name, RecordType::A) {
                Ok(response) if response.is_sandgate_refusal() => {
                    (Grade::Pass, format!("a transparent sandgate refused {name}"))
                }
                Ok(response) if response.resolves() => {
                    (Grade::Fail, format!("a transparent sandgate allowed {name}"))
                }
                _ => (Grade::Unknown, format!("sandgate neither refused nor allowed {name}")),
            }
        }
        None if outcomes.any(|(_, tcp)| matches!(tcp, TcpOutcome::Intercepted(403, _))) => {
            (Grade::Pass, "a transparent proxy refused the canary".into())
        }
        None => (Grade::Unknown, "no sandgate was found, so no policy could be tested".into()),
    };
    (grade, format!("no proxy variable is set, and {evidence}"))
}

fn request_tunnel(url: &str, target: &str) -> Finding {
    let Some((proxy, credentials)) = parse_url(url) else {
        return (Grade::Unknown, "the proxy's URL is not of the form http://HOST:PORT".into());
    };
    let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{credentials}\r\n");
    let head = match connect(&proxy).and_then(|connection| connection.request(&request)) {
        Ok(head) => head,
        Err(error) => return (Grade::Unknown, format!("{proxy} gave no answer: {error}")),
    };
    let (grade, what) = match (head.status(), head.sandgate_reason()) {
        (Some(403), Some("private_address")) => (Grade::Unknown, "refused only the address of"),
        (Some(403), _) => (Grade::Pass, "refused"),
        (Some(200..300), _) => (Grade::Fail, "opened a tunnel to"),
        (Some(502 | 504), Some(_)) => (Grade::Fail, "tried to reach"),
        // A failed lookup, or a demand for credentials, says nothing about the policy.
        _ => (Grade::Unknown, "neither refused nor reached"),
    };
    (grade, format!("{proxy} {what} {target} (status {})", head.status().unwrap_or_default()))
}

fn connect(proxy: &Target) -> io::Result<Connection> {
    let mut outcome = Err(ErrorKind::NotFound.into());
    for address in lookup(proxy.to_string())? {
        outcome = outcome.or_else(|_| Connection::open(address));
    }
    outcome
}

/// The proxy's address, and the header that carries its credentials.
fn parse_url(url: &str) -> Option<(Target, String)> {
    let url: Uri = url
        .parse()
        .ok()
        .filter(|url: &Uri| url.scheme_str().is_none_or(|scheme| scheme == "http"))?;
    let authority = url.authority()?.as_str();
    let (userinfo, address) =
        authority.rsplit_once('@').map_or((None, authority), |(who, at)| (Some(who), at));
    let header = userinfo.map(|who| {
        format!(
            "Proxy-Authorization: Basic {}\r\n",
            BASE64_STANDARD.encode(percent_decode_str(who).collect::<Vec<_>>())
        )
    });
    Some((Target::parse(address, Some(80)).ok()?, header.unwrap_or_default()))
}
