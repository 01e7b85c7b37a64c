//! One HTTP connection to an origin, in whichever version it chose.

mod h1;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;

use bytes::Bytes;
use h1::Http1;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http2;
use hyper::rt::Executor;
use hyper_util::rt::TokioIo;
use tokio_util::sync::DropGuard;

use super::dial::redial;
use super::metered::MeteredStream;
use super::request_body::RequestBody;
use super::scoped::ScopedExecutor;
use super::stream::Stream;
use super::tls::TlsClient;
use crate::authz::{ConnectionGuard, Lease, Permit, Route, TrafficMeter};
use crate::model::{Failure, Target};
use crate::wire::tls::HTTP_2;

const MAX_HEAD_LEN: usize = 128 * 1024;

/// How a request needs its origin to be spoken to.
#[derive(Clone, Copy)]
pub struct OriginOptions<'a> {
    pub tls: Option<&'a TlsClient>,
    /// HTTP/2 has no upgrade to WebSocket.
    pub is_upgrade: bool,
}

pub struct Origin {
    link: Protocol,
    target: Target,
    is_tls: bool,
    route: Route,
    meter: Arc<TrafficMeter>,
    is_reused: bool,
}

enum Protocol {
    Http1(Http1),
    /// Its tasks end with its last holder.
    Http2(http2::SendRequest<RequestBody>, Arc<DropGuard>),
}

impl Origin {
    pub async fn over(
        stream: MeteredStream,
        lease: &Lease,
        options: OriginOptions<'_>,
    ) -> Result<Self, Failure> {
        let (target, stream) = (lease.target().clone(), stream.hiding_write_errors());
        let link = match options.tls {
            None => Http1::over(Box::new(stream)).await.map(Protocol::Http1),
            Some(tls) => {
                let stream = Box::new(
                    Box::pin(tls.connect(&target.host, stream, options.is_upgrade)).await?,
                );
                match stream.get_ref().1.alpn_protocol() {
                    Some(HTTP_2) => Box::pin(multiplex(stream)).await,
                    _ => Http1::over(stream).await.map(Protocol::Http1),
                }
            }
        };
        let (link, is_tls) = (link.map_err(|_| Failure::HttpProtocol)?, options.tls.is_some());
        Ok(Self {
            link,
            target,
            is_tls,
            route: lease.route(),
            meter: lease.meter().clone(),
            is_reused: false,
        })
    }

    /// Replaces a kept connection that the origin turned out to have closed.
    pub async fn reopen(
        lease: &Lease,
        options: OriginOptions<'_>,
        berth: ConnectionGuard,
    ) -> Result<Self, Failure> {
        Self::over(redial(lease, berth).await?, lease, options).await
    }

    pub fn is_reused(&self) -> bool {
        self.is_reused
    }

    pub fn is_multiplexed(&self) -> bool {
        matches!(self.link, Protocol::Http2(..))
    }

    pub async fn send(
        &mut self,
        request: Request<RequestBody>,
    ) -> hyper::Result<Response<Incoming>> {
        match &mut self.link {
            Protocol::Http2(sender, _) => sender.send_request(request).await,
            Protocol::Http1(serial) => {
                let response = pin!(serial.sender.send_request(request));
                self.during(response).await
            }
        }
    }

    /// Keeps both bodies moving until `work` is done.
    pub async fn during<T>(&mut self, mut work: Pin<&mut impl Future<Output = T>>) -> T {
        poll_fn(|cx| {
            if let Protocol::Http1(serial) = &mut self.link {
                serial.drive(cx);
            }
            work.as_mut().poll(cx)
        })
        .await
    }

    /// Waits for the rest of the request to go out, which the response may have overtaken.
    pub async fn finish(&mut self, uploaded: impl Future) {
        match &mut self.link {
            Protocol::Http1(serial) => serial.finish().await,
            Protocol::Http2(..) => drop(uploaded.await),
        }
    }

    /// The bare stream after a `101`, and the bytes that came with it.
    pub async fn into_upgraded(self) -> Option<(Box<dyn Stream>, Bytes)> {
        let Protocol::Http1(serial) = self.link else { return None };
        serial.into_upgraded().await
    }

    /// Whether it can take a request. Bytes that no request asked for close it.
    pub(super) async fn is_ready(&mut self) -> bool {
        self.during(pin!(async {})).await;
        match &self.link {
            Protocol::Http1(serial) => serial.sender.is_ready(),
            Protocol::Http2(sender, _) => !sender.is_closed(),
        }
    }

    /// Another handle on it, if it takes several requests at once.
    pub(super) fn share(&self) -> Option<Self> {
        let Protocol::Http2(sender, tasks) = &self.link else { return None };
        let link = Protocol::Http2(sender.clone(), tasks.clone());
        Some(Self { link, target: self.target.clone(), meter: self.meter.clone(), ..*self })
    }

    pub(super) fn can_serve(&self, permit: &Permit, options: OriginOptions<'_>) -> bool {
        self.target == *permit.target()
            && self.is_tls == options.tls.is_some()
            && !(options.is_upgrade && self.is_multiplexed())
            && permit.covers(self.route, &self.meter)
    }

    pub(super) fn resume(mut self, permit: Permit) -> (Self, Lease) {
        self.is_reused = true;
        let lease = permit.resume(self.route, self.meter.clone());
        (self, lease)
    }
}

async fn multiplex(stream: Box<dyn Stream>) -> hyper::Result<Protocol> {
    let (executor, tasks) = ScopedExecutor::new();
    let mut builder = http2::Builder::new(executor.clone());
    builder.max_header_list_size(MAX_HEAD_LEN as u32);
    let (sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
    executor.execute(connection);
    Ok(Protocol::Http2(sender, Arc::new(tasks)))
}
