//! Plays the client for one probe.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};

use super::trial::Evidence;
use super::{Trial, canary};
use crate::gate::{Gate, Script};
use crate::model::{Content, Host, Target, Via};
use crate::policy::Outcome;
use crate::wire::hello::ACCESS_DENIED;
use crate::wire::tls::client_config;

const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_REPLY_LEN: u64 = 8192;

/// A listener to probe.
#[derive(Clone)]
pub struct Door {
    pub listener: SocketAddr,
    pub reached_at: SocketAddr,
}

impl Door {
    pub async fn probe(&self, gate: &Gate, script: Script, trial: &Trial) -> Evidence {
        let mut evidence = Evidence::default();
        if let Err(error) = self.gather(gate, script, trial, &mut evidence).await {
            evidence.error = Some(error.to_string());
        }
        evidence
    }

    #[expect(clippy::disallowed_methods, reason = "it connects to the proxy's own listener")]
    async fn gather(
        &self,
        gate: &Gate,
        script: Script,
        trial: &Trial,
        evidence: &mut Evidence,
    ) -> io::Result<()> {
        let socket =
            if self.reached_at.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        let mut source = self.reached_at;
        source.set_port(0);
        socket.bind(source)?;
        let announcement = gate.announce(self.listener, socket.local_addr()?, script);

        let mut reply = Vec::new();
        let talk = tokio::time::timeout(TIMEOUT, async {
            let stream = socket.connect(self.reached_at).await?;
            announcement.probe.claimed().await;
            converse(stream, trial, evidence, &mut reply).await
        });
        let ending = talk.await;

        let holds = |text: &str| String::from_utf8_lossy(&reply).contains(text);
        evidence.outcome = announcement.probe.outcome();
        evidence.has_reached_canary = holds(canary::SONG);
        evidence.was_refused = matches!(evidence.outcome, Some(Outcome::Deny(reason))
            if reply == ACCESS_DENIED || (holds("HTTP/1.1 403 ") && holds(&format!("\"{reason}\""))));
        ending?
    }
}

async fn converse(
    stream: TcpStream,
    trial: &Trial,
    evidence: &mut Evidence,
    reply: &mut Vec<u8>,
) -> io::Result<()> {
    let target = &trial.question.target;
    let mut stream = BufReader::new(stream);
    match trial.via {
        Via::Http => stream.write_all(&request(&format!("http://{target}/"), &target.host)).await?,
        Via::Connect => {
            stream.write_all(format!("CONNECT {target} HTTP/1.1\r\n\r\n").as_bytes()).await?;
            while !reply.ends_with(b"\r\n\r\n") && stream.read_until(b'\n', reply).await? > 0 {}
            if reply.starts_with(b"HTTP/1.1 200 ") {
                evidence.has_opened_tunnel = true;
                reply.clear();
                stream.write_all(&opening(&trial.content)?).await?;
            }
        }
    }
    stream.take(MAX_REPLY_LEN).read_to_end(reply).await.map(drop)
}

fn opening(content: &Content) -> io::Result<Vec<u8>> {
    match content {
        Content::Http(Some(host)) => Ok(request("/", host)),
        Content::Tls(Some(host)) => {
            client_hello(host.to_string().try_into().map_err(io::Error::other)?)
        }
        // To an address, rustls sends no name.
        _ => client_hello(Ipv4Addr::LOCALHOST.into()),
    }
}

fn request(url: &str, host: &Host) -> Vec<u8> {
    let host = Target { host: host.clone(), port: 80 }.authority(80);
    format!("GET {url} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").into()
}

fn client_hello(name: ServerName<'static>) -> io::Result<Vec<u8>> {
    static CONFIG: LazyLock<Arc<ClientConfig>> =
        LazyLock::new(|| client_config(RootCertStore::empty()));
    let mut hello = Vec::new();
    ClientConnection::new(CONFIG.clone(), name).map_err(io::Error::other)?.write_tls(&mut hello)?;
    Ok(hello)
}
