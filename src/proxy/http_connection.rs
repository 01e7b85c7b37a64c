//! A client's HTTP/1.1 connection, on which each request is authorized and forwarded separately.
//!
//! It serves both plain requests to the proxy (`inbound::http`) and requests inside a tunnel
//! (`inspect`). Those two decide what a request's target is, and this file does the rest.

use std::pin::{Pin, pin};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout};

use super::close::{linger, reset};
use super::context::ProxyContext;
use super::forward::{ForwardError, InFlight, Upgrade};
use super::git;
use super::h1::{ClientEvent, Exchange, ServerConn};
use super::inject::MaskedReader;
use super::relay::Relay;
use super::responses::refuse;
use super::splice::PipePool;
use crate::authz::{Attempt, Caller, DrainState, Refusal, SnapshotChanges, SnapshotWatcher};
use crate::model::CloseReason;
use crate::outbound::{BodyStream, ConnectionPool, Origin, Stream};
use crate::wire::mask::Mask;

/// How long a drain waits for a request that the client may already have sent.
const DRAIN_GRACE: Duration = Duration::from_secs(1);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct HttpConnection<'c> {
    context: &'c ProxyContext,
    server: ServerConn,
    pool: ConnectionPool,
    watcher: SnapshotWatcher,
    changes: SnapshotChanges,
    /// The request that waits for its response. It is kept here, and not in the future of `forward`,
    /// so that it can still be answered after its tunnel has timed out.
    waiting: Option<InFlight<'c>>,
    is_head: bool,
}

/// What to do with a connection that will carry no more requests.
pub enum CloseAction {
    /// Close it once the client has received everything that was sent.
    Graceful,
    /// Close it at once.
    Abort(CloseReason),
    /// Send this complete response, and close.
    Respond(String),
    /// Send the response for a refusal, and close.
    Refuse { refusal: Box<Refusal>, is_head: bool },
    /// Relay WebSocket frames until either side closes.
    Upgrade(Box<Upgrade>),
}

impl From<Box<Refusal>> for CloseAction {
    fn from(refusal: Box<Refusal>) -> Self {
        Self::Refuse { refusal, is_head: false }
    }
}

impl<'c> HttpConnection<'c> {
    /// `early` holds the bytes that have already been read from the client.
    pub fn new(
        context: &'c ProxyContext,
        client: Box<dyn Stream>,
        early: Bytes,
        caller: &Caller,
        pool: ConnectionPool,
    ) -> Self {
        Self {
            context,
            server: ServerConn::new(client, early),
            pool,
            watcher: caller.watch(),
            changes: SnapshotChanges::new(caller.watch()),
            waiting: None,
            is_head: false,
        }
    }

    pub fn set_head_deadline(&mut self, deadline: Instant) {
        self.server.set_head_deadline(deadline);
    }

    pub async fn next_event(&mut self) -> ClientEvent {
        while self.watcher.drain_state() < DrainState::Draining {
            tokio::select! {
                biased;
                // A pooled connection may lead to a host that the new policy forbids.
                () = self.changes.next() => self.pool.clear(),
                event = self.server.next_event() => return event,
            }
        }
        if self.watcher.drain_state() == DrainState::Draining
            && let Ok(event) = timeout(DRAIN_GRACE, self.server.next_event()).await
        {
            return event;
        }
        ClientEvent::Idle
    }

    pub fn has_http2_preface(&self) -> bool {
        self.server.has_http2_preface()
    }

    /// Authorizes and forwards one request. After an error the connection can carry no other.
    pub async fn forward(
        &mut self,
        Exchange { request }: Exchange,
        attempt: Attempt,
    ) -> Result<(), CloseAction> {
        let is_head = request.method() == Method::HEAD;
        self.is_head = is_head;
        let (head, body) = request.into_parts();
        let mut request = Request::from_parts(head, ());
        self.server.read_from(body);
        let Self { context, server, pool, waiting, .. } = self;
        let exchange = async {
            let permit = context.gate.authorize(attempt).await?;
            let has_body = !server.is_read_finished();
            let Some((permit, mut client)) = git::check(&mut request, permit, server).await? else {
                return Ok(());
            };
            let request = InFlight::start(context, request, has_body, permit, pool).await?;
            let response = waiting.insert(request).send(&mut client, pool).await;
            let request = waiting.take().ok_or(ForwardError::Aborted(CloseReason::Reset))?;
            request.respond(response?, &mut client, pool).await
        };
        let result: Result<(), ForwardError> = exchange.await;
        result.map_err(|error| match error {
            ForwardError::Refused(refusal) => CloseAction::Refuse { refusal, is_head },
            ForwardError::Aborted(reason) => CloseAction::Abort(reason),
            ForwardError::Upgraded(upgrade) => CloseAction::Upgrade(upgrade),
        })
    }

    /// Keeps the request's body arriving until `work` is done.
    pub async fn drive_until<T>(&mut self, work: Pin<&mut impl Future<Output = T>>) -> T {
        self.server.drive_until(work).await
    }

    /// Returns the client's stream, and the bytes that were read past the last request's head.
    pub fn into_stream(self) -> Option<(Box<dyn Stream>, Bytes)> {
        self.server.into_parts().map(|parts| (parts.stream, parts.unread))
    }

    pub async fn close(self, action: CloseAction) -> CloseReason {
        let Self { server, pool, waiting, is_head, .. } = self;
        drop(pool);
        let is_idle = matches!(action, CloseAction::Abort(CloseReason::Idle));
        if let Some(refusal) = waiting.filter(|_| is_idle).map(|mut request| request.time_out()) {
            close_with_refusal(server, &refusal, is_head).await;
            return CloseReason::Idle;
        }
        match action {
            CloseAction::Abort(reason) => {
                // A reset also frees what the kernel holds of the unfinished response.
                if server.is_responding() {
                    close_with_reset(server);
                }
                reason
            }
            CloseAction::Graceful if server.needs_reset() => {
                close_with_reset(server);
                CloseReason::Reset
            }
            CloseAction::Graceful => close_with(server, "").await,
            CloseAction::Respond(response) => close_with(server, &response).await,
            CloseAction::Refuse { refusal, is_head } => {
                close_with_refusal(server, &refusal, is_head).await;
                refusal.close_reason()
            }
            CloseAction::Upgrade(upgrade) => {
                let Upgrade { origin, mut lease, mask } = *upgrade;
                let relayed = lease.while_valid(pin!(relay_upgraded(server, origin, mask))).await;
                let reason = match relayed {
                    Ok(Some(reason)) | Err(reason) => reason,
                    Ok(None) => CloseReason::Reset,
                };
                lease.close(reason);
                reason
            }
        }
    }
}

async fn close_with(server: ServerConn, response: &str) -> CloseReason {
    if let Some(parts) = server.into_parts() {
        linger(parts.stream, response.as_bytes()).await;
    }
    CloseReason::Done
}

fn close_with_reset(server: ServerConn) {
    if let Some(parts) = server.into_parts() {
        reset(parts.stream);
    }
}

async fn close_with_refusal(server: ServerConn, refusal: &Refusal, is_head: bool) {
    let interim = server.before_refusal();
    let Some(mut parts) = server.into_parts() else { return };
    let Some(interim) = interim else { return linger(parts.stream, &[]).await };
    if let Ok(Ok(())) = timeout(FLUSH_TIMEOUT, parts.stream.write_all(&interim)).await {
        refuse(parts.stream, refusal, is_head).await;
    }
}

async fn relay_upgraded(
    mut server: ServerConn,
    origin: Origin,
    mask: Option<Box<Mask>>,
) -> Option<CloseReason> {
    server.finish_upgrade().await;
    let mut client = server.into_parts()?;
    let (mut origin, first_frames) = origin.into_upgraded().await?;
    let mut relay = Relay::default();
    relay.to_origin.pending = client.unread;
    if let Some(mask) = mask {
        let (reader, writer) = tokio::io::split(origin);
        origin = Box::new(tokio::io::join(MaskedReader::new(reader, first_frames, *mask), writer));
    } else {
        relay.to_client.pending = first_frames;
    }
    Some(relay.run(&mut client.stream, &mut origin, &PipePool::new(0)).await)
}
