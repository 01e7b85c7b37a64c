//! An open tunnel: check its first bytes, then relay.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::relay::{Pipes, Relay, abort, linger, poll_chunk};
use super::{ProxyContext, inspect, refuse, tunnelled_requests};
use crate::authz::{Attempt, Lease, Refusal};
use crate::model::{CloseReason, Content};
use crate::outbound::{ConnectionPool, MeteredStream, dial};
use crate::wire::client_hello::{ACCESS_DENIED, Sniffer};

const OPENING_TIMEOUT: Duration = Duration::from_secs(10);
/// Where the server may speak first, a client that is silent for this long is waiting for it.
pub(super) const SERVER_FIRST_AFTER: Duration = Duration::from_millis(250);

/// A connection to an origin that no byte of the client's has reached yet.
pub struct Tunnel {
    origin: MeteredStream,
    lease: Lease,
    relay: Relay,
}

/// Why a tunnel is not relayed.
enum Detected {
    Requests(Bytes),
    Inspection(Bytes),
    Denied { refusal: Box<Refusal>, is_tls: bool },
    Closed(CloseReason),
}

impl Tunnel {
    pub async fn open(context: &ProxyContext, attempt: Attempt) -> Result<Box<Self>, Box<Refusal>> {
        let (origin, lease) = dial(context.gate.admit(attempt).await?).await?;
        Ok(Box::new(Self { origin, lease, relay: Relay::default() }))
    }

    pub async fn carry(
        mut self: Box<Self>,
        context: &ProxyContext,
        mut client: TcpStream,
        early: Bytes,
    ) {
        // All but the relay is boxed, since an idle tunnel costs what this future weighs.
        if let Err(diversion) = Box::pin(self.screen(&mut client, early)).await {
            return Box::pin(self.divert(context, client, diversion)).await;
        }
        let (Ok(reason) | Err(reason)) = {
            let relay = pin!(self.relay.run(&mut client, &mut self.origin, &context.pipes));
            self.lease.while_valid(relay).await
        };
        if let Some(client) = self.close(client, reason) {
            Box::pin(linger(client, &[])).await;
        }
    }

    async fn screen(&mut self, client: &mut TcpStream, early: Bytes) -> Result<(), Detected> {
        let mut opening = Sniffer::default();
        opening.extend(&early);
        let content = self.read_opening(client, &mut opening).await?;
        let is_tls = opening.is_tls();
        let requests = Content::Http(Some(self.lease.target().host.clone()));
        if content == Content::Opaque
            && !self.lease.would_pass(&content)
            && self.lease.would_pass(&requests)
        {
            return Err(Detected::Requests(opening.into_bytes().into()));
        }
        if is_tls && self.lease.is_inspected() && self.lease.would_pass(&content) {
            return Err(Detected::Inspection(opening.into_bytes().into()));
        }
        self.lease.screen(content).map_err(|refusal| Detected::Denied { refusal, is_tls })?;
        self.relay.up.pending = opening.into_bytes().into();
        Ok(())
    }

    async fn read_opening(
        &mut self,
        client: &mut TcpStream,
        opening: &mut Sniffer,
    ) -> Result<Content, Detected> {
        let server_may_speak = self.lease.would_pass(&Content::Opaque);
        let mut since = Instant::now();
        loop {
            if let Some(content) = opening.content() {
                return Ok(content);
            }
            let is_client_free = server_may_speak && opening.is_empty();
            let patience = if is_client_free { SERVER_FIRST_AFTER } else { OPENING_TIMEOUT };
            let has_deadline = !(is_client_free && self.lease.is_confirmed());
            let has_more = poll_fn(|cx| {
                if server_may_speak {
                    self.relay.down.advance(cx, &mut self.origin, client, &Pipes::new(0));
                }
                if self.relay.down.has_broken() {
                    return Poll::Ready(Err(std::io::ErrorKind::ConnectionReset.into()));
                }
                poll_chunk(cx, client, |_, chunk| {
                    opening.extend(chunk);
                    !chunk.is_empty()
                })
            });
            let has_more = async {
                if has_deadline {
                    timeout_at(since + patience, has_more).await
                } else {
                    Ok(has_more.await)
                }
            };
            let has_more = self.lease.while_valid(pin!(has_more)).await;
            match has_more.map_err(Detected::Closed)? {
                Ok(Ok(true)) if is_client_free => since = Instant::now(),
                Ok(Ok(true)) => {}
                // Part of a ClientHello never counts as one without a name.
                _ if !opening.is_empty() => return Ok(Content::Malformed),
                Ok(Ok(false)) if is_client_free => return Ok(Content::Opaque),
                Err(_) if is_client_free => {
                    let screened = self.lease.screen(Content::Opaque);
                    screened.map_err(|refusal| Detected::Denied { refusal, is_tls: false })?;
                }
                Ok(Ok(false)) => return Err(Detected::Closed(CloseReason::Done)),
                Ok(Err(_)) => return Err(Detected::Closed(CloseReason::Reset)),
                Err(_) => return Err(Detected::Closed(CloseReason::Idle)),
            }
        }
    }

    async fn divert(
        mut self: Box<Self>,
        context: &ProxyContext,
        client: TcpStream,
        diversion: Detected,
    ) {
        match diversion {
            Detected::Requests(early) => {
                let pool = ConnectionPool::starting_with(self.origin, &self.lease);
                tunnelled_requests::serve(context, client, early, pool, self.lease, false).await;
            }
            Detected::Inspection(hello) => {
                let pool = ConnectionPool::starting_with(self.origin, &self.lease);
                Box::pin(inspect::serve(context, client, hello, pool, self.lease)).await;
            }
            Detected::Denied { refusal, is_tls } => {
                let Self { origin, lease, .. } = *self;
                drop(origin);
                lease.close_if_confirmed(CloseReason::Denied);
                if is_tls {
                    linger(client, &ACCESS_DENIED).await
                } else {
                    refuse(client, &refusal, false).await
                }
            }
            Detected::Closed(reason) => {
                // A client that sent nothing was not denied, and it did reach the origin.
                if reason != CloseReason::Revoked {
                    let _ = self.lease.confirm();
                }
                self.close(client, reason);
            }
        }
    }

    /// Returns the client if the origin's last bytes may still be on their way to it.
    fn close(self, client: TcpStream, reason: CloseReason) -> Option<TcpStream> {
        self.lease.close(reason);
        match reason {
            CloseReason::Reset => return Some(client),
            CloseReason::Revoked | CloseReason::Shutdown | CloseReason::Denied => abort(client),
            _ => {}
        }
        None
    }
}
