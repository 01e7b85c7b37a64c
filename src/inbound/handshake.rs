//! What can come before HTTP or SOCKS5 on a proxy listener: a PROXY header, and then TLS.
//!
//! Either may identify the client again, by the address in the header or by its certificate.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use proxy_header::{ParseConfig, ProxyHeader};
use rustls::{CertificateError, ServerConfig};
use tokio::io::AsyncReadExt;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::http;
use crate::authz::{Caller, Gate, ListenerId, Refusal};
use crate::model::{RequestError, Via};
use crate::proxy::{ClientSocket, ProxyContext, linger, refuse, refuse_immediately};
use crate::wire::client_hello::HANDSHAKE_RECORD;
use crate::wire::proxy_header::has_signature;
use crate::wire::tls::{rustls_error, webpki_error};

/// The time for each of the two. rustls and the PROXY format each limit a message to 64 KiB.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The library enforces this only while a header is incomplete.
const MAX_V1_LEN: usize = 107;

/// The handshakes of one listener.
#[derive(Clone, Default)]
pub struct Handshakes {
    /// Connections from these ranges must begin with a PROXY header.
    pub balancers: Arc<[IpNet]>,
    /// The latest TLS settings, if the listener has TLS.
    pub tls: Option<watch::Receiver<Arc<ServerConfig>>>,
}

impl Handshakes {
    pub fn is_empty(&self) -> bool {
        self.balancers.is_empty() && self.tls.is_none()
    }

    /// Serves one connection to its end.
    pub async fn serve(
        &self,
        context: &ProxyContext,
        listener: &ListenerId,
        client: ClientSocket,
        caller: Arc<Caller>,
    ) {
        // These futures are boxed, so that a tunnel keeps only the one that it is in.
        let gate = &context.gate;
        let Some((client, caller)) =
            Box::pin(self.accept_proxied(gate, listener, client, caller)).await
        else {
            return;
        };
        let Some(caller) = Box::pin(wait_for_pod(gate, &client, caller)).await else { return };
        let Some(config) = &self.tls else {
            return Box::pin(http::serve(context, Box::new(client), caller)).await;
        };
        let acceptor = TlsAcceptor::from(config.borrow().clone());
        let serving = match Box::pin(accept_tls(gate, acceptor, client, caller)).await {
            Some((client, caller)) => Box::pin(http::serve(context, Box::new(client), caller)),
            None => return,
        };
        serving.await;
    }

    async fn accept_proxied(
        &self,
        gate: &Gate,
        listener: &ListenerId,
        mut client: ClientSocket,
        caller: Arc<Caller>,
    ) -> Option<(ClientSocket, Arc<Caller>)> {
        // A probe comes from this machine, and acts as a load balancer so that this code is tested.
        let is_balancer =
            |range: &IpNet| range.contains(&caller.address().ip()) || caller.is_probe();
        if !self.balancers.iter().any(is_balancer) {
            return Some((client, caller));
        }
        let deadline = Instant::now() + TIMEOUT;
        first_bytes(&client, deadline).await?;
        let header = timeout_at(deadline, read_proxy_header(&mut client)).await;
        match header.unwrap_or(Err(RequestError::ProxyHeaderMalformed)) {
            Ok(Sender::Balancer) => return Some((client, caller)),
            Ok(Sender::Client(source)) => match gate.identify_proxied(listener, &caller, source) {
                Ok(caller) => return Some((client, caller)),
                Err(refusal) => refuse_immediately(client.socket(), &refusal),
            },
            Err(error) => deny_malformed(gate, client, &caller, error).await,
        }
        None
    }
}

/// Whose connection it is, according to its PROXY header.
enum Sender {
    Client(SocketAddr),
    /// The load balancer speaks for itself, as in a health check.
    Balancer,
}

/// Returns at least one byte, and leaves them unread. Returns `None` if the client closes or stays
/// silent, as a load balancer's health check does.
async fn first_bytes(client: &ClientSocket, deadline: Instant) -> Option<Vec<u8>> {
    let mut bytes = [0; 16];
    let count = timeout_at(deadline, client.socket().peek(&mut bytes)).await.ok()?.ok()?;
    (count > 0).then(|| bytes[..count].into())
}

/// Reads the header and not a byte more.
async fn read_proxy_header(client: &mut ClientSocket) -> Result<Sender, RequestError> {
    const MALFORMED: RequestError = RequestError::ProxyHeaderMalformed;
    let config = ParseConfig { include_tlvs: false, allow_v1: true, allow_v2: true };
    let mut bytes = Vec::new();
    loop {
        let start = bytes.len();
        bytes.resize(start + 512, 0);
        let peeked = client.socket().peek(&mut bytes[start..]).await;
        bytes.truncate(start + peeked.ok().filter(|&count| count > 0).ok_or(MALFORMED)?);
        let (sender, end) = match ProxyHeader::parse(&bytes, config) {
            Ok((_, len)) if bytes.starts_with(b"PROXY") && len > MAX_V1_LEN => {
                return Err(MALFORMED);
            }
            Ok((header, len)) => {
                let source = header.proxied_address().map(|it| it.source);
                (Some(source.map_or(Sender::Balancer, Sender::Client)), len)
            }
            Err(proxy_header::Error::BufferTooShort) => (None, bytes.len()),
            Err(_) if has_signature(&bytes) => return Err(MALFORMED),
            Err(_) => return Err(RequestError::ProxyHeaderMissing),
        };
        let consumed = bytes.get_mut(start..end).ok_or(MALFORMED)?;
        client.read_exact(consumed).await.map_err(|_| MALFORMED)?;
        if let Some(sender) = sender {
            return Ok(sender);
        }
    }
}

async fn accept_tls(
    gate: &Gate,
    acceptor: TlsAcceptor,
    client: ClientSocket,
    caller: Arc<Caller>,
) -> Option<(TlsStream<ClientSocket>, Arc<Caller>)> {
    let deadline = Instant::now() + TIMEOUT;
    let start = first_bytes(&client, deadline).await?;
    if start.first() != HANDSHAKE_RECORD.first() {
        let error = match has_signature(&start) {
            true => RequestError::ProxyHeaderUnexpected,
            false => RequestError::NotTls,
        };
        deny_malformed(gate, client, &caller, error).await;
        return None;
    }
    let client = match timeout_at(deadline, acceptor.accept(client).into_fallible()).await {
        Ok(Ok(client)) => client,
        Ok(Err((error, client))) => {
            deny_handshake(gate, &caller, &error).await;
            // A TLS 1.3 client has sent its request already, and a reset would hide our alert from it.
            linger(client, &[]).await;
            return None;
        }
        Err(_) => {
            gate.deny_malformed(&caller, Via::Connect, RequestError::TlsHandshake).await;
            return None;
        }
    };
    let Some(chain) = client.get_ref().1.peer_certificates() else { return Some((client, caller)) };
    match gate.authenticate_certificate(caller, chain.to_vec()) {
        Ok(caller) => Some((client, caller)),
        Err(refusal) => {
            refuse(client, &refusal, false).await;
            None
        }
    }
}

async fn deny_handshake(gate: &Gate, caller: &Caller, error: &io::Error) -> Box<Refusal> {
    let problem = match rustls_error(error) {
        Some(rustls::Error::InvalidCertificate(problem)) => problem,
        Some(rustls::Error::AlertReceived(_)) | None => {
            return gate.deny_malformed(caller, Via::Connect, RequestError::TlsAbandoned).await;
        }
        Some(_) => {
            return gate.deny_malformed(caller, Via::Connect, RequestError::TlsHandshake).await;
        }
    };
    let error = match problem {
        CertificateError::Expired
        | CertificateError::ExpiredContext { .. }
        | CertificateError::NotValidYet
        | CertificateError::NotValidYetContext { .. } => RequestError::CertificateExpired,
        CertificateError::Revoked => RequestError::CertificateRevoked,
        CertificateError::UnknownRevocationStatus => RequestError::CertificateWithoutCrl,
        CertificateError::InvalidPurpose | CertificateError::InvalidPurposeContext { .. } => {
            RequestError::CertificatePurpose
        }
        CertificateError::UnknownIssuer | CertificateError::BadSignature => {
            RequestError::CertificateUntrusted
        }
        _ => match webpki_error(problem) {
            Some(webpki::Error::UnsupportedCertVersion) => RequestError::CertificateVersion,
            Some(webpki::Error::CaUsedAsEndEntity) => RequestError::CertificateIsCa,
            Some(
                webpki::Error::EndEntityUsedAsCa
                | webpki::Error::NameConstraintViolation
                | webpki::Error::PathLenConstraintViolated,
            ) => RequestError::CertificateUntrusted,
            _ => RequestError::CertificateUnsupported,
        },
    };
    gate.deny_certificate(caller, error)
}

async fn deny_malformed(gate: &Gate, client: ClientSocket, caller: &Caller, error: RequestError) {
    let refusal = gate.deny_malformed(caller, Via::Connect, error).await;
    refuse(client, &refusal, false).await;
}

/// Waits if the client may be a pod that is not reported yet. Returns `None` if it was then refused.
pub async fn wait_for_pod(
    gate: &Gate,
    client: &ClientSocket,
    caller: Arc<Caller>,
) -> Option<Arc<Caller>> {
    if !gate.should_wait_for_pod(&caller) {
        return Some(caller);
    }
    let identified = gate.wait_for_pod(&caller).await;
    identified.map_err(|refusal| refuse_immediately(client.socket(), &refusal)).ok()
}
