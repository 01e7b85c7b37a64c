//! The step that CONNECT, SOCKS5 and transparent connections share, once they know their target.

use bytes::Bytes;

use super::local_api;
use crate::authz::{Attempt, Refusal};
use crate::outbound::Stream;
use crate::proxy::{ProxyContext, Tunnel};

/// Both variants are boxed, because every future that passes this on keeps space for it for as long
/// as the tunnel lasts.
pub enum ConnectTarget {
    Tunnel(Tunnel),
    LocalApi(Box<Attempt>),
}

impl ConnectTarget {
    pub async fn open(context: &ProxyContext, attempt: Attempt) -> Result<Self, Box<Refusal>> {
        if attempt.is_for_local_api() {
            context.gate.require_auth(&attempt.caller, attempt.via).await?;
            return Ok(Self::LocalApi(Box::new(attempt)));
        }
        Tunnel::open(context, attempt).await.map(Self::Tunnel)
    }

    /// `early` holds what the client sent before it was told that the connection is open.
    pub async fn run(self, context: &ProxyContext, client: impl Stream + 'static, early: Bytes) {
        match self {
            Self::Tunnel(tunnel) => tunnel.run(context, client, early).await,
            Self::LocalApi(attempt) => {
                Box::pin(local_api::serve(context, client, early, *attempt)).await;
            }
        }
    }
}
