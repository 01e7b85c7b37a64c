//! SOCKS5, on the same port as the HTTP proxy.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::connect::ConnectTarget;
use crate::authz::{Attempt, Caller, Cause, Gate, Refusal};
use crate::model::{Failure, RequestError, Via};
use crate::proxy::{ProxyContext, linger};
use crate::wire::socks5;
use crate::wire::socks5::{Method, Parsed, ReplyCode};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

struct Handshake<'g> {
    gate: &'g Gate,
    client: TcpStream,
    caller: Arc<Caller>,
    unread: Vec<u8>,
    deadline: Instant,
}

/// The last words to a client that gets no further.
type Farewell = Vec<u8>;

/// `early` is what has been read from the client already, as is the third of the result.
pub async fn negotiate(
    context: &ProxyContext,
    client: TcpStream,
    early: Bytes,
    caller: Arc<Caller>,
) -> Option<(ConnectTarget, TcpStream, Bytes)> {
    let (gate, deadline) = (&context.gate, Instant::now() + HANDSHAKE_TIMEOUT);
    let mut handshake = Handshake { gate, client, caller, unread: early.into(), deadline };
    match handshake.run(context).await {
        Ok(passage) => Some((passage, handshake.client, handshake.unread.into())),
        Err(farewell) => {
            linger(handshake.client, &farewell).await;
            None
        }
    }
}

impl Handshake<'_> {
    async fn run(&mut self, context: &ProxyContext) -> Result<ConnectTarget, Farewell> {
        let no_method = Method::NoneAcceptable.encode();
        let method = self.hear(socks5::greeting).await.map_err(|_| no_method)?;
        if method == Method::Password {
            let refused = socks5::login_reply(false);
            self.say(&method.encode()).await;
            let password = self.hear(socks5::login).await.map_err(|_| refused)?;
            self.caller = self.gate.authenticate(&self.caller, Some(&password));
            self.gate.require_auth(&self.caller, Via::Socks5).await.map_err(|_| refused)?;
            self.say(&socks5::login_reply(true)).await;
        } else {
            self.gate.require_auth(&self.caller, Via::Socks5).await.map_err(|_| no_method)?;
            self.say(&method.encode()).await;
        }

        let refuse = |refusal: Box<Refusal>| reply_for(refusal.cause).encode();
        let target = self.hear(socks5::request).await.map_err(refuse)?;
        let attempt = Attempt::new(self.caller.clone(), Via::Socks5, target);
        let passage = ConnectTarget::open(context, attempt).await.map_err(refuse)?;
        self.say(&ReplyCode::Succeeded.encode()).await;
        Ok(passage)
    }

    async fn hear<T>(&mut self, parse: fn(&mut &[u8]) -> Parsed<T>) -> Result<T, Box<Refusal>> {
        let flaw = loop {
            let mut rest = &self.unread[..];
            match parse(&mut rest) {
                Some(Ok(message)) => {
                    self.unread = rest.to_vec();
                    return Ok(message);
                }
                Some(Err(flaw)) => break flaw,
                None => {}
            }
            let more = timeout_at(self.deadline, self.client.read_buf(&mut self.unread)).await;
            if !matches!(more, Ok(Ok(1..))) {
                break RequestError::Socks5;
            }
        };
        Err(self.gate.malformed(&self.caller, Via::Socks5, flaw).await)
    }

    /// If the client is gone, the next read finds out.
    async fn say(&mut self, words: &[u8]) {
        let _ = self.client.write_all(words).await;
    }
}

fn reply_for(cause: Cause) -> ReplyCode {
    match cause {
        Cause::Denied(_) => ReplyCode::NotAllowed,
        Cause::Malformed(RequestError::SocksCommand) => ReplyCode::CommandNotSupported,
        Cause::Failed(Failure::Unroutable) => ReplyCode::NetworkUnreachable,
        Cause::Failed(Failure::ConnectionRefused) => ReplyCode::ConnectionRefused,
        Cause::Failed(Failure::DnsError | Failure::DnsTimeout | Failure::ConnectionTimeout) => {
            ReplyCode::HostUnreachable
        }
        Cause::Malformed(_) | Cause::Failed(_) => ReplyCode::Failed,
    }
}
