//! What a client gets when it asks for a connection, whichever protocol it asked in.

use bytes::Bytes;
use tokio::net::TcpStream;

use super::tunnel::Tunnel;
use super::{Context, desk};
use crate::gate::{Attempt, Refusal};

#[expect(clippy::large_enum_variant, reason = "nearly every one is a tunnel")]
pub enum Passage {
    Tunnel(Tunnel),
    Desk(Attempt),
}

impl Passage {
    pub async fn open(context: &Context, attempt: Attempt) -> Result<Self, Box<Refusal>> {
        if attempt.is_for_desk() {
            context.gate.recognise(&attempt.caller, attempt.via).await?;
            return Ok(Self::Desk(attempt));
        }
        Tunnel::open(context, attempt).await.map(Self::Tunnel)
    }

    /// `early` is what the client sent before it was told that the way is open.
    pub async fn carry(self, context: &Context, client: TcpStream, early: Bytes) {
        match self {
            Self::Tunnel(tunnel) => tunnel.carry(context, client, early).await,
            Self::Desk(attempt) => Box::pin(desk::serve(context, client, early, attempt)).await,
        }
    }
}
