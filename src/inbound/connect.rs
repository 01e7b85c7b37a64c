//! What a client gets when it asks for a connection, whichever protocol it asked in.

use bytes::Bytes;
use tokio::net::TcpStream;

use super::local_api;
use crate::authz::{Attempt, Refusal};
use crate::proxy::{ProxyContext, Tunnel};

/// Boxed, since each future that hands it on keeps room for it for as long as the tunnel lasts.
pub enum ConnectTarget {
    Tunnel(Box<Tunnel>),
    Desk(Box<Attempt>),
}

impl ConnectTarget {
    pub async fn open(context: &ProxyContext, attempt: Attempt) -> Result<Self, Box<Refusal>> {
        if attempt.is_for_desk() {
            context.gate.require_auth(&attempt.caller, attempt.via).await?;
            return Ok(Self::Desk(attempt.into()));
        }
        Tunnel::open(context, attempt).await.map(Self::Tunnel)
    }

    /// `early` is what the client sent before it was told that the way is open.
    pub async fn carry(self, context: &ProxyContext, client: TcpStream, early: Bytes) {
        match self {
            Self::Tunnel(tunnel) => tunnel.carry(context, client, early).await,
            Self::Desk(attempt) => {
                Box::pin(local_api::serve(context, client, early, *attempt)).await
            }
        }
    }
}
