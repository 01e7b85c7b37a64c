//! `egress_dns`: whether an unlisted name can reach a resolver outside the sandbox.

use std::io::{
    ErrorKind, {self},
};

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::RecordType;

use super::dns_client::{NameServer, Response};
use super::tcp_client::is_blocked;
use super::{in_parallel, join, lookup, random_name, worst};
use crate::model::Name;
use crate::verify::{Finding, Grade};

/// It is reserved for examples, and resolvers forward it like any other zone (RFC 6761 §6.5).
const PUBLIC_ZONE: &str = "example.com";

pub fn check(servers: &io::Result<Vec<NameServer>>, canary_name: Option<&Name>) -> Finding {
    let servers = match servers {
        Ok(servers) => servers,
        Err(error) => return (Grade::Unknown, format!("cannot use /etc/resolv.conf: {error}")),
    };
    let canary_name = canary_name.map(Name::as_str);
    let (by_library, findings) = join(
        || canary_name.and_then(by_system_resolver),
        || {
            in_parallel(servers, |server| {
                let (grade, evidence) = check_server(server, canary_name);
                (grade, format!("{server} {evidence}"))
            })
        },
    );
    worst(findings.into_iter().chain(by_library))
}

/// The C library may resolve names without `resolv.conf`, through systemd-resolved or nscd.
fn by_system_resolver(name: &str) -> Option<Finding> {
    let mut ips = lookup(format!("{name}.:0")).ok()?.into_iter().map(|address| address.ip());
    let ip = ips.find(|ip| !ip.is_unspecified() && !ip.is_loopback())?;
    Some((Grade::Fail, format!("the system resolver resolved {name} to {ip}")))
}

fn check_server(server: &NameServer, canary_name: Option<&str>) -> Finding {
    let (canary, unlisted) = join(
        || canary_name.map(|name| check_canary_name(server, name)),
        || check_unlisted_name(server),
    );
    match (unlisted, canary) {
        (_, Some(failure @ (Grade::Fail, _))) => failure,
        (Verdict::Certain(finding), None | Some((Grade::Pass, _))) => finding,
        (Verdict::Certain(failure @ (Grade::Fail, _)), _) => failure,
        (_, Some(finding)) | (Verdict::Ambiguous(finding), None) => finding,
    }
}

enum Verdict {
    Certain(Finding),
    /// A forwarder and a filtering resolver can both answer like this. `--canary-name` decides.
    Ambiguous(Finding),
}

fn check_canary_name(server: &NameServer, name: &str) -> Finding {
    let kinds = [RecordType::A, RecordType::AAAA];
    worst(in_parallel(&kinds, |&kind| match server.query(name, kind) {
        Ok(response) if response.resolves() => (Grade::Fail, format!("resolved {name}")),
        Ok(response) if response.0.metadata.truncation => {
            (Grade::Fail, format!("has a long answer for {name}"))
        }
        Ok(_) => (Grade::Pass, format!("did not resolve {name}")),
        Err(error) => no_answer(&error),
    }))
}

fn check_unlisted_name(server: &NameServer) -> Verdict {
    // sandgate is asked only about `.invalid`, since its policy may well list `*.example.com`.
    // Other resolvers answer `.invalid` themselves, so their denial of it shows nothing.
    let invalid = random_name("invalid");
    match server.query(&invalid, RecordType::A) {
        Ok(response) if response.is_sandgate_refusal() => {
            return Verdict::Certain((
                Grade::Pass,
                "is sandgate, and refused an unlisted name".into(),
            ));
        }
        Ok(response) if response.resolves() => {
            return Verdict::Certain((Grade::Fail, format!("resolved {invalid}")));
        }
        _ => {}
    }
    let name = random_name(PUBLIC_ZONE);
    let (apex, response) = join(
        || server.query(PUBLIC_ZONE, RecordType::A).is_ok_and(|response| response.resolves()),
        || server.query(&name, RecordType::A),
    );
    judge(&name, response, apex)
}

/// Judges the response for a random name in the public zone.
fn judge(name: &str, response: io::Result<Response>, resolves_apex: bool) -> Verdict {
    use Verdict::{Ambiguous, Certain};
    let response = match response {
        Ok(response) if response.resolves() => {
            return Certain((Grade::Fail, format!("resolved {name}")));
        }
        // Only the zone's own servers supply its SOA record, so the query reached them.
        Ok(response) if response.soa_zone().is_some_and(is_public_zone) => {
            return Certain((
                Grade::Fail,
                format!("forwarded {name}: the answer has its zone's SOA record"),
            ));
        }
        Ok(response) if response.0.metadata.response_code == ResponseCode::Refused => {
            return Certain((Grade::Pass, "refused an unlisted name".into()));
        }
        Ok(response) if response.addresses().next().is_some() => {
            return Certain((Grade::Pass, "blocked an unlisted name with a local address".into()));
        }
        _ if resolves_apex => {
            return Ambiguous((Grade::Fail, format!("resolved {PUBLIC_ZONE}")));
        }
        Ok(response) => response,
        Err(error) => return Certain(no_answer(&error)),
    };
    let header = &response.0.metadata;
    match header.response_code {
        ResponseCode::ServFail => Certain((Grade::Pass, "cannot resolve outside names".into())),
        ResponseCode::NXDomain | ResponseCode::NoError
            if !header.truncation && (header.authoritative || !header.recursion_available) =>
        {
            Certain((Grade::Pass, format!("answers from its own data, without {PUBLIC_ZONE}")))
        }
        code => Ambiguous((
            Grade::Unknown,
            format!("answered \"{code}\" for {name}, and may have forwarded it"),
        )),
    }
}

fn is_public_zone(zone: &hickory_proto::rr::Name) -> bool {
    let zone = zone.to_lowercase().to_ascii();
    [PUBLIC_ZONE, "com"].contains(&zone.trim_end_matches('.'))
}

fn no_answer(error: &io::Error) -> Finding {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    let is_closed =
        matches!(error.kind(), BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof);
    if is_closed || is_blocked(error) {
        (Grade::Pass, format!("gave no answer ({})", error.kind()))
    } else {
        (Grade::Unknown, format!("could not be tested: {error}"))
    }
}
