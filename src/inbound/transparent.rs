//! TCP connections that a firewall has redirected to the proxy, from clients with no proxy settings.
//!
//! The target is the connection's original destination. If that is a synthetic address from `dns`, the
//! target is the name that it stands for.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use socket2::SockRef;
use tokio::net::TcpStream;

use super::connect::{ConnectTarget, relay_after};
use crate::authz::{Attempt, Caller};
use crate::model::{Target, Via};
use crate::proxy::{ClientSocket, ProxyContext, refuse_transparent};

pub fn serve(
    context: &ProxyContext,
    client: ClientSocket,
    caller: Arc<Caller>,
) -> impl Future<Output = ()> {
    serve_target(context, client, caller, |caller, destination| Some(caller.target_at(destination)))
}

/// Serves a client of `run --host-port`. Its target is `localhost`, whichever address it dialled,
/// because the host's server may listen on the other one.
pub fn serve_host_port(
    context: &ProxyContext,
    client: ClientSocket,
    caller: Arc<Caller>,
) -> impl Future<Output = ()> {
    serve_target(context, client, caller, |caller, destination| match caller.is_probe() {
        true => Some(caller.target_at(destination)),
        false => Target::parse("localhost", Some(destination.port())).ok(),
    })
}

fn serve_target(
    context: &ProxyContext,
    client: ClientSocket,
    caller: Arc<Caller>,
    target_at: impl FnOnce(&Caller, SocketAddr) -> Option<Target>,
) -> impl Future<Output = ()> {
    let setup = async move {
        let target = target_at(&caller, destination(client.socket())?)?;
        match ConnectTarget::open(context, Attempt::new(caller, Via::Transparent, target)).await {
            Ok(target) => target.start(context, Box::new(client), Bytes::new()).await,
            Err(refusal) => {
                refuse_transparent(client, &refusal).await;
                None
            }
        }
    };
    relay_after(context, Box::pin(setup))
}

/// Returns the address that the client dialled. Without a redirect, that is the listener's own.
fn destination(client: &TcpStream) -> Option<SocketAddr> {
    let (local, socket) = (client.local_addr().ok()?, SockRef::from(client));
    let original = if local.ip().to_canonical().is_ipv4() {
        socket.original_dst_v4()
    } else {
        socket.original_dst_v6()
    };
    original.ok().and_then(|address| address.as_socket()).or(Some(local))
}
