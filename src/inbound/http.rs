//! The HTTP proxy protocol: CONNECT, and plain requests with an absolute URL.
//!
//! Every connection to the proxy's port starts here. One that begins like SOCKS5 is handed to `socks5`.
//! An ordinary CONNECT that arrives in the first read is parsed by `ConnectHead`, and all else by hyper.

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use http::Method;
use tokio::io::{AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::connect::{ConnectTarget, relay_after};
use super::own_servers::{self, OwnServers};
use super::{local_api, socks5};
use crate::authz::{Attempt, Caller, DrainState};
use crate::model::{CloseReason, RequestError, RequestLine, Via};
use crate::outbound::{ConnectionPool, Stream};
use crate::proxy::{
    ClientEvent, CloseAction, HEAD_TIMEOUT, HttpConnection, ProxyContext, refuse,
    refuse_immediately,
};
use crate::wire::connect_head::ConnectHead;
use crate::wire::request::{connect_target, credential, url_target};
use crate::wire::socks5::VERSION as SOCKS5_VERSION;

const ESTABLISHED: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";
const FIRST_READ_LEN: usize = 8192;

/// The protocol that a connection changes to when it stops carrying plain requests.
enum Switch {
    Connect(Attempt),
    Socks5,
    /// The rest of the connection goes to a server in the sandbox, after `reply` to the client.
    OwnServer {
        server: TcpStream,
        reply: &'static [u8],
    },
}

pub fn serve(
    context: &ProxyContext,
    client: Box<dyn Stream>,
    caller: Arc<Caller>,
) -> impl Future<Output = ()> {
    serve_with(context, client, caller, None)
}

/// Like `serve`, but a request for one of `own_servers` goes to that server.
pub fn serve_with(
    context: &ProxyContext,
    client: Box<dyn Stream>,
    caller: Arc<Caller>,
    own_servers: Option<Arc<dyn OwnServers>>,
) -> impl Future<Output = ()> {
    let setup = async move {
        let (target, client, early) =
            Box::pin(negotiate(context, client, caller, own_servers.as_deref())).await?;
        target.start(context, client, early).await
    };
    relay_after(context, Box::pin(setup))
}

/// Serves plain requests until the client closes or opens a tunnel. For a tunnel, it returns the
/// client's stream and the bytes already read from it.
async fn negotiate(
    context: &ProxyContext,
    mut client: Box<dyn Stream>,
    caller: Arc<Caller>,
    own_servers: Option<&dyn OwnServers>,
) -> Option<(ConnectTarget, Box<dyn Stream>, Bytes)> {
    let deadline = Instant::now() + HEAD_TIMEOUT;
    let first_bytes = read_first_bytes(&mut client, &caller, deadline).await;
    let (switch, mut client, early) = if let Some(head) = ConnectHead::parse(&first_bytes) {
        let early = Bytes::copy_from_slice(&first_bytes[head.len..]);
        (switch_for(context, &caller, head, own_servers).await, client, early)
    } else if first_bytes.first() == Some(&SOCKS5_VERSION) {
        (Switch::Socks5, client, first_bytes)
    } else {
        let pool = ConnectionPool::default();
        let mut connection = HttpConnection::new(context, client, first_bytes, &caller, pool);
        connection.set_head_deadline(deadline);
        Box::pin(serve_requests(context, connection, &caller, own_servers)).await?
    };
    let attempt = match switch {
        Switch::Connect(attempt) => attempt,
        Switch::Socks5 => {
            return Box::pin(socks5::negotiate(context, client, early, caller, own_servers)).await;
        }
        Switch::OwnServer { server, reply } => {
            client.write_all(reply).await.ok()?;
            return Some((ConnectTarget::OwnServer(server), client, early));
        }
    };
    match ConnectTarget::open(context, attempt).await {
        Ok(target) => {
            // If the client is gone, the tunnel notices and records that.
            let _ = client.write_all(ESTABLISHED).await;
            Some((target, client, early))
        }
        Err(refusal) => {
            match client.raw_socket() {
                // A client that has sent nothing after CONNECT is waiting, and needs no lingering.
                Some(raw) if early.is_empty() => refuse_immediately(raw.socket, &refusal),
                _ => Box::pin(refuse(client, &refusal, false)).await,
            }
            None
        }
    }
}

/// Returns the result of one read. It is empty if the client closes or stays silent, or if the proxy
/// is stopping, all of which `HttpConnection` then finds and handles.
async fn read_first_bytes(client: &mut impl Stream, caller: &Caller, deadline: Instant) -> Bytes {
    let mut watcher = caller.watch();
    if watcher.drain_state() >= DrainState::Draining {
        return Bytes::new();
    }
    let read = poll_fn(|cx| {
        let mut space = [MaybeUninit::uninit(); FIRST_READ_LEN];
        let mut buffer = ReadBuf::uninit(&mut space);
        Pin::new(&mut *client)
            .poll_read(cx, &mut buffer)
            .map(|_| Bytes::copy_from_slice(buffer.filled()))
    });
    tokio::select! {
        biased;
        read = timeout_at(deadline, read) => read.unwrap_or_default(),
        () = watcher.until_shutdown() => Bytes::new(),
    }
}

async fn switch_for(
    context: &ProxyContext,
    peer: &Arc<Caller>,
    ConnectHead { target, credential, .. }: ConnectHead,
    own_servers: Option<&dyn OwnServers>,
) -> Switch {
    let caller = context.gate.authenticate(peer, credential.as_deref());
    if let Some(servers) = own_servers
        && let Some(server) = servers.connect(&caller, &target).await
    {
        return Switch::OwnServer { server, reply: ESTABLISHED };
    }
    Switch::Connect(Attempt::new(caller, Via::Connect, target))
}

async fn serve_requests(
    context: &ProxyContext,
    mut connection: HttpConnection<'_>,
    caller: &Arc<Caller>,
    own_servers: Option<&dyn OwnServers>,
) -> Option<(Switch, Box<dyn Stream>, Bytes)> {
    match forward_until_switch(context, &mut connection, caller, own_servers).await {
        Ok(switch) => connection.into_stream().map(|(client, early)| (switch, client, early)),
        Err(action) => {
            connection.close(action).await;
            None
        }
    }
}

async fn forward_until_switch(
    context: &ProxyContext,
    connection: &mut HttpConnection<'_>,
    peer: &Arc<Caller>,
    own_servers: Option<&dyn OwnServers>,
) -> Result<Switch, CloseAction> {
    let (caller, via, error) = loop {
        let exchange = match connection.next_event().await {
            ClientEvent::Request(exchange) => exchange,
            ClientEvent::Socks5 => return Ok(Switch::Socks5),
            ClientEvent::Malformed(_) if connection.has_http2_preface() => {
                break (peer.clone(), Via::Http, RequestError::Http2Preface);
            }
            ClientEvent::Malformed(error) => break (peer.clone(), Via::Http, error),
            ClientEvent::End => return Err(CloseAction::Graceful),
            ClientEvent::Idle => return Err(CloseAction::Abort(CloseReason::Idle)),
        };
        let request = &exchange.request;
        // Each request is authenticated, because a load balancer may send the requests of several
        // clients on one connection.
        let caller = context.gate.authenticate(peer, credential(request).as_deref());
        if let Some(servers) = own_servers
            && let Some(target) = own_servers::target_of(request)
            && let Some(mut server) = servers.connect(&caller, &target).await
        {
            if exchange.request.method() == Method::CONNECT {
                return Ok(Switch::OwnServer { server, reply: ESTABLISHED });
            }
            // A server may answer and close before it has read the body, so an error ends nothing.
            let sending = own_servers::send(&mut server, exchange.request);
            let _ = connection.drive_until(Box::pin(sending).as_mut()).await;
            return Ok(Switch::OwnServer { server, reply: b"" });
        }
        if request.method() == Method::CONNECT {
            match connect_target(request) {
                Ok(target) => {
                    return Ok(Switch::Connect(Attempt::new(caller, Via::Connect, target)));
                }
                Err(error) => break (caller, Via::Connect, error),
            }
        }
        let attempt = match url_target(request) {
            Ok((target, content)) => Attempt::new(caller, Via::Http, target)
                .with_request(content, RequestLine::of(request)),
            Err(error) => break (caller, Via::Http, error),
        };
        if attempt.is_for_local_api() {
            let respond = local_api::respond(context, connection, exchange.request, &attempt);
            return Err(Box::pin(respond).await);
        }
        connection.forward(exchange, attempt).await?;
    };
    Err(context.gate.deny_malformed(&caller, via, error).await.into())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::io::{AsyncReadExt, duplex};
    use tokio::net::TcpListener;

    use super::*;
    use crate::authz::{Capacity, DnsClient, Gate, ListenerId, Options};
    use crate::outbound::TlsClient;
    use crate::policy::{Policy, Source};
    use crate::proxy::PipePool;
    use crate::telemetry::{AuditLog, Metrics};

    fn context_with(policy: &str) -> ProxyContext {
        let metrics = Metrics::new().unwrap();
        let audit = AuditLog::open(None, None, &metrics.audit_dropped).unwrap();
        let name_server = "127.0.0.1:9".parse().unwrap();
        let dns = DnsClient::new(&[name_server], metrics.dns_duration.clone()).unwrap();
        let options = Options {
            idle_timeout: Duration::from_secs(60),
            upstream_proxy: None,
            capacity: Capacity { total: 8, per_client: 8 },
            is_audit_required: false,
        };
        let gate = Arc::new(Gate::new(audit, metrics, dns, options));
        gate.install(Policy::compile(vec![Source::new("test", policy)], "test").unwrap().into());
        let tls = TlsClient::new(None).unwrap();
        ProxyContext { gate, tls, ca: None, secrets: Arc::default(), pipes: PipePool::new(0) }
    }

    #[tokio::test]
    async fn a_client_need_not_be_a_tcp_stream() {
        let origin = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = origin.local_addr().unwrap();
        let context = context_with(&format!("allow: [{{host: '{address}', protocol: tcp}}]"));
        let exchange = async |request: String| {
            let (mut client, stream) = duplex(4096);
            client.write_all(request.as_bytes()).await.unwrap();
            client.shutdown().await.unwrap();
            serve(
                &context,
                Box::new(stream),
                context.gate.identify(&ListenerId::new(None), address),
            )
            .await;
            let mut response = String::new();
            client.read_to_string(&mut response).await.unwrap();
            response
        };
        tokio::spawn(async move {
            let (mut reader, mut writer) = origin.accept().await.unwrap().0.into_split();
            tokio::io::copy(&mut reader, &mut writer).await
        });

        let echoed = exchange(format!("CONNECT {address} HTTP/1.1\r\n\r\nping")).await;
        assert_eq!(echoed, "HTTP/1.1 200 Connection established\r\n\r\nping");
        let refused = exchange("CONNECT unlisted.test:443 HTTP/1.1\r\n\r\n".into()).await;
        assert!(refused.starts_with("HTTP/1.1 403 "), "{refused}");
    }

    #[test]
    fn an_idle_tunnel_keeps_a_small_future() {
        fn size<'c, F>(_: fn(&'c ProxyContext, Box<dyn Stream>, Arc<Caller>) -> F) -> usize {
            size_of::<F>()
        }
        assert!(size(serve) <= 1536, "{} bytes", size(serve));
    }
}
