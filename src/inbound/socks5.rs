//! The SOCKS5 handshake (RFC 1928), with a token as the password (RFC 1929).
//!
//! It shares the HTTP proxy's port. `http` hands a connection over when its first byte is 5.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout_at};

use super::connect::ConnectTarget;
use super::own_servers::OwnServers;
use crate::authz::{Attempt, Caller, Cause, Gate, Refusal};
use crate::model::{Failure, RequestError, Via};
use crate::outbound::Stream;
use crate::proxy::{ProxyContext, linger};
use crate::wire::socks5;
use crate::wire::socks5::{Method, Parsed, ReplyCode};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

struct Handshake<'g> {
    gate: &'g Gate,
    client: Box<dyn Stream>,
    caller: Arc<Caller>,
    unread: Vec<u8>,
    deadline: Instant,
}

/// The reply to send before closing a handshake that has failed.
type ErrorReply = Vec<u8>;

/// `early` holds the bytes already read from the client. The result holds those read past the handshake.
pub async fn negotiate(
    context: &ProxyContext,
    client: Box<dyn Stream>,
    early: Bytes,
    caller: Arc<Caller>,
    own_servers: Option<&dyn OwnServers>,
) -> Option<(ConnectTarget, Box<dyn Stream>, Bytes)> {
    let gate = &context.gate;
    let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
    let mut handshake = Handshake { gate, client, caller, unread: early.into(), deadline };
    match handshake.run(context, own_servers).await {
        Ok(target) => Some((target, handshake.client, handshake.unread.into())),
        Err(reply) => {
            linger(handshake.client, &reply).await;
            None
        }
    }
}

impl Handshake<'_> {
    async fn run(
        &mut self,
        context: &ProxyContext,
        own_servers: Option<&dyn OwnServers>,
    ) -> Result<ConnectTarget, ErrorReply> {
        let no_method = Method::NoneAcceptable.encode();
        let method = self.read(socks5::parse_greeting).await.map_err(|_| no_method)?;
        if method == Method::Password {
            let refused = socks5::password_reply(false);
            self.write(&method.encode()).await;
            let password = self.read(socks5::parse_password).await.map_err(|_| refused)?;
            self.caller = self.gate.authenticate(&self.caller, Some(&password));
            self.gate.require_auth(&self.caller, Via::Socks5).await.map_err(|_| refused)?;
            self.write(&socks5::password_reply(true)).await;
        } else {
            self.gate.require_auth(&self.caller, Via::Socks5).await.map_err(|_| no_method)?;
            self.write(&method.encode()).await;
        }

        let refuse = |refusal: Box<Refusal>| reply_for(refusal.cause).encode();
        let target = self.read(socks5::parse_request).await.map_err(refuse)?;
        let opened = if let Some(servers) = own_servers
            && let Some(server) = servers.connect(&self.caller, &target).await
        {
            ConnectTarget::OwnServer(server)
        } else {
            let attempt = Attempt::new(self.caller.clone(), Via::Socks5, target);
            ConnectTarget::open(context, attempt).await.map_err(refuse)?
        };
        self.write(&ReplyCode::Succeeded.encode()).await;
        Ok(opened)
    }

    async fn read<T>(&mut self, parse: fn(&mut &[u8]) -> Parsed<T>) -> Result<T, Box<Refusal>> {
        let error = loop {
            let mut rest = &self.unread[..];
            match parse(&mut rest) {
                Some(Ok(message)) => {
                    self.unread = rest.to_vec();
                    return Ok(message);
                }
                Some(Err(error)) => break error,
                None => {}
            }
            let more = timeout_at(self.deadline, self.client.read_buf(&mut self.unread)).await;
            if !matches!(more, Ok(Ok(1..))) {
                break RequestError::Socks5;
            }
        };
        Err(self.gate.deny_malformed(&self.caller, Via::Socks5, error).await)
    }

    /// Errors are ignored, because the next read will notice that the client is gone.
    async fn write(&mut self, message: &[u8]) {
        let _ = self.client.write_all(message).await;
    }
}

fn reply_for(cause: Cause) -> ReplyCode {
    match cause {
        Cause::Denied(_) => ReplyCode::NotAllowed,
        Cause::Malformed(RequestError::SocksCommand) => ReplyCode::CommandNotSupported,
        Cause::Failed(Failure::Unroutable) => ReplyCode::NetworkUnreachable,
        Cause::Failed(Failure::ConnectionRefused) => ReplyCode::ConnectionRefused,
        Cause::Failed(
            Failure::DnsError
            | Failure::DnsTimeout
            | Failure::ConnectionTimeout
            | Failure::UpstreamRefusal,
        ) => ReplyCode::HostUnreachable,
        Cause::Malformed(_) | Cause::Failed(_) => ReplyCode::Failed,
    }
}
