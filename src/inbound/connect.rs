//! The step that CONNECT, SOCKS5 and transparent connections share, once they know their target.

use std::pin::Pin;

use bytes::Bytes;
use tokio::net::TcpStream;

use super::{local_api, own_servers};
use crate::authz::{Attempt, Refusal};
use crate::outbound::Stream;
use crate::proxy::{ProxyContext, Screened, Tunnel};

pub enum ConnectTarget {
    Tunnel(Tunnel),
    LocalApi(Box<Attempt>),
    OwnServer(TcpStream),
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
    /// Returns the tunnel if it is to be relayed. Anything else is served to its end here.
    pub async fn start(
        self,
        context: &ProxyContext,
        client: Box<dyn Stream>,
        early: Bytes,
    ) -> Option<Box<Screened>> {
        match self {
            Self::Tunnel(tunnel) => tunnel.screen(context, client, early).await,
            Self::LocalApi(attempt) => {
                Box::pin(local_api::serve(context, client, early, *attempt)).await;
                None
            }
            Self::OwnServer(server) => {
                Box::pin(own_servers::relay(client, server, early)).await;
                None
            }
        }
    }
}

/// Runs `setup`, and then relays the tunnel that it returns. `setup` is boxed, so that its state is
/// freed before the tunnel, which may stay open for hours, begins to relay.
pub async fn relay_after(
    context: &ProxyContext,
    setup: Pin<Box<impl Future<Output = Option<Box<Screened>>>>>,
) {
    let Some(tunnel) = setup.await else { return };
    tunnel.relay(context).await;
}
