//! A client's connection that carries HTTP requests, each judged and routed by itself.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use http::Method;
use tokio::time::timeout;

use super::forward::{ForwardError, Upgrade, exchange};
use super::h1::{ClientEvent, Exchange, ServerConn};
use super::inject::Masked;
use super::relay::{Pipes, Relay, linger};
use super::{ProxyContext, refuse};
use crate::authz::{Attempt, Caller, DrainState, Refusal, SnapshotWatcher};
use crate::inbound::local_api;
use crate::model::CloseReason;
use crate::outbound::{ConnectionPool, Origin, Stream};
use crate::wire::mask::Mask;

/// How long a drain waits for a request that may already be on its way.
const DRAIN_GRACE: Duration = Duration::from_secs(1);

pub struct HttpConnection<'c, S: Stream> {
    context: &'c ProxyContext,
    conversation: ServerConn<S>,
    watcher: SnapshotWatcher,
    pool: ConnectionPool,
}

/// How such a connection ends.
pub enum CloseAction {
    /// Whatever was sent to the client still arrives.
    Graceful,
    Cut(CloseReason),
    /// With a whole response of the proxy's own.
    Answered(String),
    Refused {
        refusal: Box<Refusal>,
        is_head: bool,
    },
    Upgraded(Box<Upgrade>),
}

impl From<Box<Refusal>> for CloseAction {
    fn from(refusal: Box<Refusal>) -> Self {
        Self::Refused { refusal, is_head: false }
    }
}

impl<'c, S: Stream> HttpConnection<'c, S> {
    pub fn new(context: &'c ProxyContext, client: S, early: Bytes, caller: &Caller) -> Self {
        let watcher = context.gate.watch_sandbox(Some(caller.sandbox()));
        Self {
            context,
            conversation: ServerConn::new(client, early),
            watcher,
            pool: ConnectionPool::default(),
        }
    }

    /// Starts the requests of a tunnel off on its connection.
    pub(super) fn with_pool(self, pool: ConnectionPool) -> Self {
        Self { pool, ..self }
    }

    pub async fn next(&mut self) -> ClientEvent {
        let patience = self.context.gate.options.idle_timeout;
        while self.watcher.drain_state() == DrainState::Running {
            tokio::select! {
                biased;
                // A kept connection may be to a host that the new policy forbids.
                () = self.watcher.changed() => self.pool.clear(),
                heard = self.conversation.next(patience) => return heard,
            }
        }
        while self.watcher.drain_state() == DrainState::Draining {
            match timeout(DRAIN_GRACE, self.conversation.next(patience)).await {
                Ok(heard) => return heard,
                Err(_) if self.conversation.is_backed_up() => {}
                Err(_) => break,
            }
        }
        ClientEvent::Silence
    }

    pub async fn forward(
        &mut self,
        request: Exchange,
        attempt: Attempt,
    ) -> Result<(), CloseAction> {
        if attempt.is_for_desk() {
            return Err(Box::pin(local_api::answer(self.context, &request.request, &attempt)).await);
        }
        let is_head = request.request.method() == Method::HEAD;
        let Exchange { request, mut reply } = request;
        let outcome = match self.context.gate.admit(attempt).await {
            Ok(permit) => {
                let exchange =
                    pin!(exchange(self.context, request, &mut reply, permit, &self.pool));
                self.conversation.during(exchange).await
            }
            Err(refusal) => Err(refusal.into()),
        };
        outcome.map_err(|reason| match reason {
            ForwardError::Refused(refusal) => CloseAction::Refused { refusal, is_head },
            ForwardError::Cut(reason) => CloseAction::Cut(reason),
            ForwardError::Upgraded(upgrade) => CloseAction::Upgraded(upgrade),
        })
    }

    /// The client's stream, and the bytes that came after the last request's head.
    pub fn take_over(self) -> Option<(S, Bytes)> {
        self.conversation.take_over().map(|remains| (remains.stream, remains.unread))
    }

    pub async fn part(self, parting: CloseAction) -> CloseReason {
        let Self { conversation, pool, .. } = self;
        drop(pool);
        let refusal = match parting {
            CloseAction::Cut(reason) => return reason,
            CloseAction::Upgraded(upgrade) => {
                let Upgrade { origin, mut lease, mask } = *upgrade;
                let relayed =
                    lease.while_valid(pin!(relay_upgraded(conversation, origin, mask))).await;
                let reason =
                    relayed.map_or_else(|cut| cut, |end| end.unwrap_or(CloseReason::Reset));
                lease.close(reason);
                return reason;
            }
            CloseAction::Answered(response) => {
                if let Some(remains) = conversation.take_over() {
                    linger(remains.stream, response.as_bytes()).await;
                }
                return CloseReason::Done;
            }
            CloseAction::Refused { refusal, is_head } => Some((refusal, is_head)),
            CloseAction::Graceful => None,
        };
        match (conversation.take_over(), &refusal) {
            (Some(remains), Some((refusal, is_head))) if !remains.is_answered() => {
                refuse(remains.stream, refusal, *is_head).await;
            }
            (Some(remains), _) => linger(remains.stream, &[]).await,
            (None, _) => {}
        }
        refusal.map_or(CloseReason::Done, |(refusal, _)| refusal.close_reason())
    }
}

async fn relay_upgraded<S: Stream>(
    mut client: ServerConn<S>,
    origin: Origin,
    mask: Option<Box<Mask>>,
) -> Option<CloseReason> {
    client.finish().await;
    let mut client = client.take_over()?;
    let (mut origin, mut first_frames) = origin.into_upgraded().await?;
    if let Some(mask) = mask {
        let (reader, writer) = tokio::io::split(origin);
        origin = Box::new(tokio::io::join(
            Masked::new(reader, std::mem::take(&mut first_frames), mask),
            writer,
        ));
    }
    let mut relay = Relay::default();
    (relay.up.pending, relay.down.pending) = (client.unread, first_frames);
    Some(relay.run(&mut client.stream, &mut origin, &Pipes::new(0)).await)
}
