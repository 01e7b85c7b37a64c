//! A tunnel, from the dial to the close. CONNECT, SOCKS5 and transparent connections all come here.
//!
//! The client's first bytes decide what happens. The tunnel is relayed, handed to `inspect`, or denied.

use std::pin::pin;

use bytes::Bytes;

use super::close::{linger, reset};
use super::context::ProxyContext;
use super::inspect;
use super::relay::Relay;
use super::responses::refuse;
use super::sniff::{self, EarlyEnd};
use crate::authz::{Attempt, Lease, Refusal};
use crate::model::{CloseReason, Content};
use crate::outbound::{MeteredStream, Stream, Unscreened, dial};
use crate::wire::client_hello::{ACCESS_DENIED, Sniffer};

/// A tunnel whose origin is connected, and whose client has not been heard yet.
pub struct Tunnel(Box<Unscreened>);

/// A tunnel whose first bytes have passed.
pub struct Screened {
    client: Box<dyn Stream>,
    origin: MeteredStream,
    lease: Lease,
    relay: Relay,
}

impl Tunnel {
    pub async fn open(context: &ProxyContext, attempt: Attempt) -> Result<Self, Box<Refusal>> {
        let permit = context.gate.authorize(attempt).await?;
        Ok(Self(Box::new(dial(permit).await?)))
    }

    /// Returns the tunnel if it is to be relayed. Any other tunnel is served to its end here.
    /// `early` holds the bytes already read from the client.
    pub async fn screen(
        self,
        context: &ProxyContext,
        mut client: Box<dyn Stream>,
        early: Bytes,
    ) -> Option<Box<Screened>> {
        let mut origin = self.0;
        let mut relay = Relay::default();
        let mut sniffer = Sniffer::default();
        sniffer.extend(&early);
        let detected = sniff::detect(&mut client, &mut origin, &mut relay.to_client, &mut sniffer);
        let content = match detected.await {
            Ok(content) => content,
            Err(EarlyEnd::Closed(reason)) => {
                origin.close_unused(reason);
                close_client(client, reason);
                return None;
            }
            Err(EarlyEnd::Denied(refusal)) => {
                origin.close_denied();
                Box::pin(refuse(client, &refusal, false)).await;
                return None;
            }
        };
        let is_tls = sniffer.is_tls();
        let first_bytes = Bytes::from(sniffer.into_bytes());

        if is_http_only(origin.lease(), &content) {
            Box::pin(inspect::serve_plain(context, client, first_bytes, *origin)).await;
            return None;
        }
        if is_tls && may_decrypt(origin.lease(), &content) {
            Box::pin(inspect::serve_tls(context, client, first_bytes, *origin)).await;
            return None;
        }
        let refusal = match origin.screen(content) {
            Ok((origin, lease)) => {
                relay.to_origin.pending = first_bytes;
                return Some(Box::new(Screened { client, origin, lease, relay }));
            }
            Err(refusal) => refusal,
        };
        if is_tls {
            Box::pin(linger(client, &ACCESS_DENIED)).await;
        } else {
            Box::pin(refuse(client, &refusal, false)).await;
        }
        None
    }
}

impl Screened {
    /// Relays until the tunnel closes. An idle tunnel costs as much memory as this future and `self`.
    pub async fn relay(mut self: Box<Self>, context: &ProxyContext) {
        let Self { client, origin, lease, relay } = &mut *self;
        let (Ok(reason) | Err(reason)) =
            lease.while_valid(pin!(relay.run(client, origin, &context.pipes))).await;
        let closing =
            close_client(self.close(reason), reason).map(|client| Box::pin(linger(client, &[])));
        if let Some(closing) = closing {
            closing.await;
        }
    }

    /// Closes the origin's connection, logs the end of the tunnel, and returns the client.
    fn close(self, reason: CloseReason) -> Box<dyn Stream> {
        if is_forced(reason) && self.relay.to_origin.is_unfinished() {
            self.origin.reset_on_drop();
        }
        self.lease.close(reason);
        self.client
    }
}

/// Returns whether a ClientHello is for an inspected host and passes. It needs no server name,
/// because the proxy sends the tunnel's host to the origin as the name.
fn may_decrypt(lease: &Lease, content: &Content) -> bool {
    lease.is_inspected()
        && match content {
            Content::Tls(None) => {
                lease.would_pass(&Content::Tls(Some(lease.target().host.clone())))
            }
            _ => lease.would_pass(content),
        }
}

/// Returns whether bytes that are not TLS may pass only if they are HTTP requests for the tunnel's host.
fn is_http_only(lease: &Lease, content: &Content) -> bool {
    *content == Content::Opaque
        && !lease.would_pass(content)
        && lease.would_pass(&Content::Http(Some(lease.target().host.clone())))
}

/// Returns whether the proxy is closing a tunnel that its peers may still be using.
fn is_forced(reason: CloseReason) -> bool {
    matches!(reason, CloseReason::Revoked | CloseReason::Shutdown | CloseReason::Denied)
}

/// Returns the client instead of closing it if the origin's last bytes may still be on their way.
fn close_client(client: Box<dyn Stream>, reason: CloseReason) -> Option<Box<dyn Stream>> {
    if reason == CloseReason::Reset {
        return Some(client);
    } else if is_forced(reason) {
        reset(client);
    }
    None
}
