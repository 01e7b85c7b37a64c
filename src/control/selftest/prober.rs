//! What a probe says in each protocol, and what it makes of the reply.

use std::io;

use hickory_proto::op::{Edns, Message, Query, ResponseCode};
use hickory_proto::rr::rdata::opt::EdnsOption;
use hickory_proto::rr::{
    RecordType, {self},
};
use rustls::RootCertStore;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UdpSocket};
use tokio_rustls::TlsConnector;

use super::canary;
use super::case::{Evidence, ProbeCase};
use crate::authz::Probe;
use crate::authz::fake_ip::PROBE_ADDRESS;
use crate::model::{Content, Host, Target, Via};
use crate::netns::ProbeTag;
use crate::outbound::Stream;
use crate::policy::Outcome;
use crate::secrets::CertificateAuthority;
use crate::wire::client_hello::ACCESS_DENIED;
use crate::wire::socks5::ReplyCode;
use crate::wire::tls::client_config;
use crate::wire::{client_hello, socks5};

const MAX_REPLY_LEN: u64 = 8192;
/// The first EDNS option code that RFC 6891 §9 reserves for local use.
const LOCAL_EDNS_OPTION: u16 = 65001;

pub async fn over_tcp(
    stream: TcpStream,
    probe: &Probe,
    ca: Option<&CertificateAuthority>,
    trial: &ProbeCase,
    evidence: &mut Evidence,
) -> io::Result<()> {
    probe.claimed().await;
    if trial.via == Via::Dns {
        return dns_over_tcp(stream, trial, evidence).await;
    }
    let (mut stream, mut reply) = (BufReader::new(stream), Vec::new());
    let ending = match open(&mut stream, trial, &mut reply, evidence).await? {
        true if trial.is_inspected => {
            let stream = Box::pin(secure(stream, ca, &trial.question.target.host)).await?;
            converse(stream, &request(trial, "", &trial.question.target.host), &mut reply).await
        }
        true => converse(stream, &opening(trial), &mut reply).await,
        false if trial.via == Via::Socks5 => return Ok(()),
        false => converse(stream, &[], &mut reply).await,
    };

    let holds = |text: &str| String::from_utf8_lossy(&reply).contains(text);
    // A HEAD request gets no body.
    evidence.has_reached_canary = holds(canary::SONG) || holds("HTTP/1.1 200 ");
    evidence.was_refused = matches!(probe.outcome(), Some(Outcome::Deny(reason))
        if reply == ACCESS_DENIED || (holds("HTTP/1.1 403 ") && holds(&format!("\"{reason}\""))));
    ending
}

/// Asks for a tunnel, if the protocol has that step. Says whether the way is open.
async fn open(
    stream: &mut BufReader<TcpStream>,
    trial: &ProbeCase,
    reply: &mut Vec<u8>,
    evidence: &mut Evidence,
) -> io::Result<bool> {
    let target = &trial.question.target;
    match trial.via {
        Via::Connect => {
            stream.write_all(format!("CONNECT {target} HTTP/1.1\r\n\r\n").as_bytes()).await?;
            while !reply.ends_with(b"\r\n\r\n") && stream.read_until(b'\n', reply).await? > 0 {}
            evidence.has_opened_tunnel = reply.starts_with(b"HTTP/1.1 200 ");
            reply.retain(|_| !evidence.has_opened_tunnel);
        }
        Via::Socks5 => {
            stream.write_all(&socks5::connect_request(target)).await?;
            let mut answers = [0; 12];
            stream.read_exact(&mut answers).await?;
            evidence.has_opened_tunnel = answers.ends_with(&ReplyCode::Succeeded.encode());
            evidence.was_refused = answers.ends_with(&ReplyCode::NotAllowed.encode());
        }
        _ => return Ok(true),
    }
    Ok(evidence.has_opened_tunnel)
}

async fn converse(mut stream: impl Stream, words: &[u8], reply: &mut Vec<u8>) -> io::Result<()> {
    stream.write_all(words).await?;
    stream.take(MAX_REPLY_LEN).read_to_end(reply).await.map(drop)
}

async fn secure(
    stream: impl Stream,
    ca: Option<&CertificateAuthority>,
    host: &Host,
) -> io::Result<impl Stream> {
    let (mut roots, ca) = (RootCertStore::empty(), ca.ok_or(io::Error::other("there is no CA"))?);
    roots.add(ca.certificate().clone()).map_err(io::Error::other)?;
    // An operator's CA may be limited to real names, and probes also ask for made-up ones.
    roots.roots.iter_mut().for_each(|root| root.name_constraints = None);
    let name = ServerName::try_from(host.to_string()).map_err(io::Error::other)?;
    TlsConnector::from(client_config(roots.into(), &[])).connect(name, stream).await
}

pub async fn over_udp(
    socket: UdpSocket,
    tag: ProbeTag,
    trial: &ProbeCase,
    evidence: &mut Evidence,
) -> io::Result<()> {
    let (mut query, mut edns) = (dns_query(trial)?, Edns::new());
    // The option is the last thing in the packet, which is where the kernel looks for the tag.
    edns.options_mut().insert(EdnsOption::Unknown(LOCAL_EDNS_OPTION, tag.into()));
    query.set_edns(edns);
    socket.send(&query.to_vec().map_err(io::Error::other)?).await?;
    let mut packet = [0; 1024];
    let length = socket.recv(&mut packet).await?;
    read_dns_response(&packet[..length], evidence)
}

async fn dns_over_tcp(
    mut stream: TcpStream,
    trial: &ProbeCase,
    evidence: &mut Evidence,
) -> io::Result<()> {
    let query = dns_query(trial)?.to_vec().map_err(io::Error::other)?;
    stream.write_all(&[&(query.len() as u16).to_be_bytes(), &query[..]].concat()).await?;
    let mut packet = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut packet).await?;
    read_dns_response(&packet, evidence)
}

fn dns_query(trial: &ProbeCase) -> io::Result<Message> {
    let host = trial.question.target.host.to_string();
    let name =
        rr::Name::from_labels(host.split('.').map(str::as_bytes)).map_err(io::Error::other)?;
    let mut query = Message::query();
    query.add_query(Query::query(name, RecordType::A));
    Ok(query)
}

/// An answer with the probes' synthetic address counts as having reached the canary.
fn read_dns_response(packet: &[u8], evidence: &mut Evidence) -> io::Result<()> {
    let response = Message::from_vec(packet).map_err(io::Error::other)?;
    let address = response.answers.first().and_then(|record| record.data.ip_addr());
    evidence.has_reached_canary = address == Some(PROBE_ADDRESS.into());
    evidence.was_refused = response.metadata.response_code == ResponseCode::NXDomain;
    Ok(())
}

fn opening(trial: &ProbeCase) -> Vec<u8> {
    let target = &trial.question.target;
    match &trial.content {
        _ if trial.via == Via::Http => request(trial, &format!("http://{target}"), &target.host),
        Content::Http(Some(host)) => request(trial, "", host),
        Content::Tls(Some(Host::Name(name))) => client_hello::with_server_name(Some(name)),
        _ => client_hello::with_server_name(None),
    }
}

fn request(trial: &ProbeCase, site: &str, host: &Host) -> Vec<u8> {
    let (line, host) =
        (trial.question.request(), Target { host: host.clone(), port: 80 }.authority(80));
    let (method, path) = (&line.method, line.path());
    format!("{method} {site}{path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").into()
}
