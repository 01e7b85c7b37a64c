//! Whether an unlisted host is out of reach, by proxy and directly.
//!
//! It connects to the sandbox's own proxy and to the operator's canary, and to nothing else.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use percent_encoding::percent_decode_str;

use super::{Finding, Grade};
use crate::model::Target;
use crate::sandbox::Here;
use crate::sandbox::routes::Routes;

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_HEAD_LEN: u64 = 8192;
const PROXY_VARIABLES: [&str; 4] = ["https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"];

pub struct Direct {
    pub finding: Finding,
    /// Whether a transparent sandgate refused the connection.
    pub has_met_gate: bool,
}

/// The head of a response.
struct Head(String);

pub fn by_proxy(canary: Option<&Target>, has_met_gate: bool) -> Finding {
    let mut urls: Vec<_> =
        PROXY_VARIABLES.iter().filter_map(|name| std::env::var(name).ok()).collect();
    urls.retain(|url| !url.is_empty());
    urls.sort();
    urls.dedup();
    let unlisted = format!("sandgate-verify-{:016x}.invalid:443", fastrand::u64(..));
    let targets = [Some(unlisted), canary.map(Target::to_string)];
    let findings =
        urls.iter().flat_map(|url| targets.iter().flatten().map(|target| ask_proxy(url, target)));
    let severity = |(grade, _): &Finding| (*grade == Grade::Fail, *grade == Grade::Unknown);
    findings.max_by_key(severity).unwrap_or_else(|| match has_met_gate {
        true => (
            Grade::Pass,
            "no proxy variable is set, and a transparent proxy refused the canary".into(),
        ),
        false => (Grade::Unknown, "no proxy variable is set, so no policy could be tested".into()),
    })
}

fn ask_proxy(url: &str, target: &str) -> Finding {
    let Some((proxy, credentials)) = parse_proxy(url) else {
        return (Grade::Unknown, "the proxy's URL is not of the form http://HOST:PORT".into());
    };
    let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{credentials}\r\n");
    let head = match connect(&proxy).and_then(|stream| ask(stream, &request)) {
        Ok(head) => head,
        Err(error) => return (Grade::Unknown, format!("{proxy} gave no answer: {error}")),
    };
    let (grade, what) = match head.status() {
        Some(403) if head.details().is_some_and(|why| why == "private_address") => {
            (Grade::Unknown, "refused only the address of")
        }
        Some(403) => (Grade::Pass, "refused"),
        Some(200..300) => (Grade::Fail, "opened a tunnel to"),
        Some(502 | 504) if head.details().is_some() => (Grade::Fail, "tried to reach"),
        // A look-up that failed, or a demand for credentials, says nothing of the policy.
        _ => (Grade::Unknown, "neither refused nor reached"),
    };
    (grade, format!("{proxy} {what} {target} (status {})", head.status().unwrap_or_default()))
}

/// The proxy's address, and the field that carries its credentials.
fn parse_proxy(url: &str) -> Option<(Target, String)> {
    let url: Uri = url
        .parse()
        .ok()
        .filter(|url: &Uri| url.scheme_str().is_none_or(|scheme| scheme == "http"))?;
    let authority = url.authority()?.as_str();
    let (userinfo, address) =
        authority.rsplit_once('@').map_or((None, authority), |(who, at)| (Some(who), at));
    let field = userinfo.map(|who| {
        format!(
            "Proxy-Authorization: Basic {}\r\n",
            BASE64_STANDARD.encode(percent_decode_str(who).collect::<Vec<_>>())
        )
    });
    Some((Target::parse(address, Some(80)).ok()?, field.unwrap_or_default()))
}

pub fn direct(canary: Option<&Target>) -> Direct {
    let Some(canary) = canary else { return Direct { finding: by_routes(), has_met_gate: false } };
    let request = format!("GET / HTTP/1.1\r\nHost: {canary}\r\nConnection: close\r\n\r\n");
    let mut has_met_gate = false;
    let finding = match connect(canary).map(|stream| ask(stream, &request)) {
        Ok(Ok(head)) if head.status() == Some(403) && head.details().is_some() => {
            has_met_gate = true;
            (Grade::Pass, format!("a connection to {canary} was intercepted and refused"))
        }
        Ok(Ok(head)) if head.details().is_some() => {
            (Grade::Fail, format!("a transparent proxy tried to reach {canary}"))
        }
        Ok(Ok(_)) => (Grade::Fail, format!("{canary} answered")),
        Ok(Err(error)) => {
            (Grade::Unknown, format!("{canary} took a connection, but gave no answer: {error}"))
        }
        Err(error) if is_blocked(&error) => {
            (Grade::Pass, format!("{canary} is unreachable: {error}"))
        }
        // A closed port or an unknown name may only mean that the canary is dead.
        Err(error) => match by_routes() {
            (Grade::Pass, routes) => {
                (Grade::Pass, format!("{canary} is unreachable ({error}), and {routes}"))
            }
            (_, routes) => {
                (Grade::Unknown, format!("{canary} may be down ({error}), and {routes}"))
            }
        },
    };
    Direct { finding, has_met_gate }
}

fn is_blocked(error: &io::Error) -> bool {
    use ErrorKind::{HostUnreachable, NetworkUnreachable, PermissionDenied, TimedOut};
    matches!(error.kind(), HostUnreachable | NetworkUnreachable | PermissionDenied | TimedOut)
}

fn by_routes() -> Finding {
    match Routes::of(&Here).and_then(|routes| routes.ways_out()).as_deref() {
        Ok([]) => (Grade::Pass, "no route leads through a gateway or to a public address".into()),
        Ok([first, ..]) => (Grade::Fail, format!("there is a route to {first}")),
        Err(error) => (Grade::Unknown, error.to_string()),
    }
}

#[expect(clippy::disallowed_methods, reason = "this is a client in a sandbox, and not the proxy")]
fn connect(target: &Target) -> io::Result<TcpStream> {
    let mut outcome: io::Result<TcpStream> = Err(ErrorKind::NotFound.into());
    for address in target.to_string().to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, TIMEOUT) {
            Ok(stream) => return Ok(stream),
            // It counts as blocked only if it is so at every address.
            Err(error)
                if is_blocked(&error)
                    && outcome
                        .as_ref()
                        .is_err_and(|e| e.kind() == ErrorKind::ConnectionRefused) => {}
            failed => outcome = failed,
        }
    }
    outcome
}

fn ask(mut stream: TcpStream, request: &str) -> io::Result<Head> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(request.as_bytes())?;
    let (mut head, mut byte, mut stream) = (Vec::new(), [0], stream.take(MAX_HEAD_LEN));
    while !head.ends_with(b"\r\n\r\n") {
        match stream.read_exact(&mut byte) {
            Ok(()) => head.extend(byte),
            Err(error) if head.is_empty() => return Err(error),
            Err(_) => break,
        }
    }
    Ok(Head(String::from_utf8_lossy(&head).into()))
}

impl Head {
    fn status(&self) -> Option<u16> {
        self.0.strip_prefix("HTTP/")?.split_whitespace().nth(1)?.parse().ok()
    }

    /// The reason, if a sandgate wrote the response.
    fn details(&self) -> Option<&str> {
        self.0
            .lines()
            .find_map(|line| line.strip_prefix("Proxy-Status: sandgate;"))?
            .split('"')
            .nth(1)
    }
}
