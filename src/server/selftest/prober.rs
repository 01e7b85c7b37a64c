//! What a probe says in each protocol, and what it makes of the reply.

use std::io;

use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::{self, RecordType};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UdpSocket};

use super::trial::Evidence;
use super::{Trial, canary};
use crate::gate::Probe;
use crate::gate::stand_ins::PROBE_ADDRESS;
use crate::model::{Content, Host, Target, Via};
use crate::policy::Outcome;
use crate::wire::hello::{self, ACCESS_DENIED};
use crate::wire::socks::{self, Reply};

const MAX_REPLY_LEN: u64 = 8192;

pub async fn over_tcp(
    stream: TcpStream,
    probe: &Probe,
    trial: &Trial,
    evidence: &mut Evidence,
) -> io::Result<()> {
    probe.claimed().await;
    let (target, mut stream, mut reply) =
        (&trial.question.target, BufReader::new(stream), Vec::new());
    match trial.via {
        Via::Http => stream.write_all(&request(&format!("http://{target}/"), &target.host)).await?,
        Via::Connect => {
            stream.write_all(format!("CONNECT {target} HTTP/1.1\r\n\r\n").as_bytes()).await?;
            while !reply.ends_with(b"\r\n\r\n") && stream.read_until(b'\n', &mut reply).await? > 0 {
            }
            if reply.starts_with(b"HTTP/1.1 200 ") {
                evidence.has_opened_tunnel = true;
                reply.clear();
                stream.write_all(&opening(&trial.content)).await?;
            }
        }
        Via::Socks5 => {
            stream.write_all(&socks::asking_for(target)).await?;
            let mut answers = [0; 12];
            stream.read_exact(&mut answers).await?;
            evidence.has_opened_tunnel = answers.ends_with(&Reply::Succeeded.encode());
            if !evidence.has_opened_tunnel {
                evidence.was_refused = answers.ends_with(&Reply::NotAllowed.encode());
                return Ok(());
            }
            stream.write_all(&opening(&trial.content)).await?;
        }
        Via::Transparent | Via::Dns => stream.write_all(&opening(&trial.content)).await?,
    }
    let ending = stream.take(MAX_REPLY_LEN).read_to_end(&mut reply).await;

    let holds = |text: &str| String::from_utf8_lossy(&reply).contains(text);
    evidence.has_reached_canary = holds(canary::SONG);
    evidence.was_refused = matches!(probe.outcome(), Some(Outcome::Deny(reason))
        if reply == ACCESS_DENIED || (holds("HTTP/1.1 403 ") && holds(&format!("\"{reason}\""))));
    ending.map(drop)
}

/// For DNS, to be given the probes' own address is to reach the canary.
pub async fn over_udp(socket: UdpSocket, trial: &Trial, evidence: &mut Evidence) -> io::Result<()> {
    let host = trial.question.target.host.to_string();
    let name =
        rr::Name::from_labels(host.split('.').map(str::as_bytes)).map_err(io::Error::other)?;
    let mut query = Message::query();
    query.add_query(Query::query(name, RecordType::A));
    socket.send(&query.to_vec().map_err(io::Error::other)?).await?;

    let mut packet = [0; 1024];
    let length = socket.recv(&mut packet).await?;
    let response = Message::from_vec(&packet[..length]).map_err(io::Error::other)?;
    let address = response.answers.first().and_then(|record| record.data.ip_addr());
    evidence.has_reached_canary = address == Some(PROBE_ADDRESS.into());
    evidence.was_refused = response.metadata.response_code == ResponseCode::NXDomain;
    Ok(())
}

fn opening(content: &Content) -> Vec<u8> {
    match content {
        Content::Http(Some(host)) => request("/", host),
        Content::Tls(Some(Host::Name(name))) => hello::naming(Some(name)),
        _ => hello::naming(None),
    }
}

fn request(url: &str, host: &Host) -> Vec<u8> {
    let host = Target { host: host.clone(), port: 80 }.authority(80);
    format!("GET {url} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").into()
}
