//! A client's connection that carries HTTP requests, each judged and routed by itself.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use http::Method;
use tokio::time::timeout;

use super::forward::{Break, Upgrade, exchange};
use super::h1::{Conversation, Exchange, Heard};
use super::inject::Masked;
use super::relay::{Pipes, Relay, linger};
use super::{Context, refuse};
use crate::authz::{Attempt, Bulletin, Caller, Life, Refusal};
use crate::inbound::local_api;
use crate::model::CloseReason;
use crate::outbound::{Origin, Pool, Stream};
use crate::wire::mask::Mask;

/// How long a drain waits for a request that may already be on its way.
const DRAIN_GRACE: Duration = Duration::from_secs(1);

pub struct Forwarder<'c, S: Stream> {
    context: &'c Context,
    conversation: Conversation<S>,
    bulletin: Bulletin,
    pool: Pool,
}

/// How such a connection ends.
pub enum Parting {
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

impl From<Box<Refusal>> for Parting {
    fn from(refusal: Box<Refusal>) -> Self {
        Self::Refused { refusal, is_head: false }
    }
}

impl<'c, S: Stream> Forwarder<'c, S> {
    pub fn new(context: &'c Context, client: S, early: Bytes, caller: &Caller) -> Self {
        let bulletin = context.gate.bulletin_for(Some(caller.sandbox()));
        Self {
            context,
            conversation: Conversation::new(client, early),
            bulletin,
            pool: Pool::default(),
        }
    }

    /// Starts the requests of a tunnel off on its connection.
    pub(super) fn with_pool(self, pool: Pool) -> Self {
        Self { pool, ..self }
    }

    pub async fn next(&mut self) -> Heard {
        let patience = self.context.gate.options.idle_timeout;
        while self.bulletin.life() == Life::Running {
            tokio::select! {
                biased;
                // A kept connection may be to a host that the new policy forbids.
                () = self.bulletin.changed() => self.pool.clear(),
                heard = self.conversation.next(patience) => return heard,
            }
        }
        while self.bulletin.life() == Life::Draining {
            match timeout(DRAIN_GRACE, self.conversation.next(patience)).await {
                Ok(heard) => return heard,
                Err(_) if self.conversation.is_backed_up() => {}
                Err(_) => break,
            }
        }
        Heard::Silence
    }

    pub async fn forward(&mut self, request: Exchange, attempt: Attempt) -> Result<(), Parting> {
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
            Break::Refused(refusal) => Parting::Refused { refusal, is_head },
            Break::Cut(reason) => Parting::Cut(reason),
            Break::Upgraded(upgrade) => Parting::Upgraded(upgrade),
        })
    }

    /// The client's stream, and the bytes that came after the last request's head.
    pub fn take_over(self) -> Option<(S, Bytes)> {
        self.conversation.take_over().map(|remains| (remains.stream, remains.unread))
    }

    pub async fn part(self, parting: Parting) -> CloseReason {
        let Self { conversation, pool, .. } = self;
        drop(pool);
        let refusal = match parting {
            Parting::Cut(reason) => return reason,
            Parting::Upgraded(upgrade) => {
                let Upgrade { origin, mut lease, mask } = *upgrade;
                let relayed =
                    lease.while_valid(pin!(relay_upgraded(conversation, origin, mask))).await;
                let reason =
                    relayed.map_or_else(|cut| cut, |end| end.unwrap_or(CloseReason::Reset));
                lease.close(reason);
                return reason;
            }
            Parting::Answered(response) => {
                if let Some(remains) = conversation.take_over() {
                    linger(remains.stream, response.as_bytes()).await;
                }
                return CloseReason::Done;
            }
            Parting::Refused { refusal, is_head } => Some((refusal, is_head)),
            Parting::Graceful => None,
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
    mut client: Conversation<S>,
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
