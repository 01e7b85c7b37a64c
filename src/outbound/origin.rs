//! One HTTP connection to an origin, in whichever version it chose.

mod h1;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;

use bytes::Bytes;
use h1::Serial;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http2;
use hyper::rt::Executor;
use hyper_util::rt::TokioIo;
use tokio_util::sync::DropGuard;

use super::dial::redial;
use super::metered::Metered;
use super::scoped::Scoped;
use super::stream::Stream;
use super::tls::Tls;
use super::upload::Upload;
use crate::authz::{Berth, Flow, Lease, Permit, Route};
use crate::model::{Failure, Target};
use crate::wire::tls::HTTP_2;

const MAX_HEAD_LEN: usize = 128 * 1024;

/// How a request needs its origin to be spoken to.
#[derive(Clone, Copy)]
pub struct Manner<'a> {
    pub tls: Option<&'a Tls>,
    /// HTTP/2 has no upgrade to WebSocket.
    pub is_upgrade: bool,
}

pub struct Origin {
    link: Link,
    target: Target,
    is_tls: bool,
    route: Route,
    flow: Arc<Flow>,
    is_reused: bool,
}

enum Link {
    Serial(Serial),
    /// Its tasks end with its last holder.
    Multiplexed(http2::SendRequest<Upload>, Arc<DropGuard>),
}

impl Origin {
    pub async fn over(stream: Metered, lease: &Lease, manner: Manner<'_>) -> Result<Self, Failure> {
        let (target, stream) = (lease.target().clone(), stream.hiding_write_errors());
        let link = match manner.tls {
            None => Serial::over(Box::new(stream)).await.map(Link::Serial),
            Some(tls) => {
                let stream =
                    Box::new(Box::pin(tls.connect(&target.host, stream, manner.is_upgrade)).await?);
                match stream.get_ref().1.alpn_protocol() {
                    Some(HTTP_2) => Box::pin(multiplex(stream)).await,
                    _ => Serial::over(stream).await.map(Link::Serial),
                }
            }
        };
        let (link, is_tls) = (link.map_err(|_| Failure::HttpProtocol)?, manner.tls.is_some());
        Ok(Self {
            link,
            target,
            is_tls,
            route: lease.route(),
            flow: lease.flow().clone(),
            is_reused: false,
        })
    }

    /// Replaces a kept connection that the origin turned out to have closed.
    pub async fn reopen(lease: &Lease, manner: Manner<'_>, berth: Berth) -> Result<Self, Failure> {
        Self::over(redial(lease, berth).await?, lease, manner).await
    }

    pub fn is_reused(&self) -> bool {
        self.is_reused
    }

    pub fn is_multiplexed(&self) -> bool {
        matches!(self.link, Link::Multiplexed(..))
    }

    pub async fn send(&mut self, request: Request<Upload>) -> hyper::Result<Response<Incoming>> {
        match &mut self.link {
            Link::Multiplexed(sender, _) => sender.send_request(request).await,
            Link::Serial(serial) => {
                let response = pin!(serial.sender.send_request(request));
                self.during(response).await
            }
        }
    }

    /// Keeps both bodies moving until `work` is done.
    pub async fn during<T>(&mut self, mut work: Pin<&mut impl Future<Output = T>>) -> T {
        poll_fn(|cx| {
            if let Link::Serial(serial) = &mut self.link {
                serial.drive(cx);
            }
            work.as_mut().poll(cx)
        })
        .await
    }

    /// Waits for the rest of the request to go out, which the response may have overtaken.
    pub async fn finish(&mut self, uploaded: impl Future) {
        match &mut self.link {
            Link::Serial(serial) => serial.finish().await,
            Link::Multiplexed(..) => drop(uploaded.await),
        }
    }

    /// The bare stream after a `101`, and the bytes that came with it.
    pub async fn into_upgraded(self) -> Option<(Box<dyn Stream>, Bytes)> {
        let Link::Serial(serial) = self.link else { return None };
        serial.into_upgraded().await
    }

    /// Whether it can take a request. Bytes that no request asked for close it.
    pub(super) async fn is_ready(&mut self) -> bool {
        self.during(pin!(async {})).await;
        match &self.link {
            Link::Serial(serial) => serial.sender.is_ready(),
            Link::Multiplexed(sender, _) => !sender.is_closed(),
        }
    }

    /// Another handle on it, if it takes several requests at once.
    pub(super) fn share(&self) -> Option<Self> {
        let Link::Multiplexed(sender, tasks) = &self.link else { return None };
        let link = Link::Multiplexed(sender.clone(), tasks.clone());
        Some(Self { link, target: self.target.clone(), flow: self.flow.clone(), ..*self })
    }

    pub(super) fn can_serve(&self, permit: &Permit, manner: Manner<'_>) -> bool {
        self.target == *permit.target()
            && self.is_tls == manner.tls.is_some()
            && !(manner.is_upgrade && self.is_multiplexed())
            && permit.covers(self.route, &self.flow)
    }

    pub(super) fn resume(mut self, permit: Permit) -> (Self, Lease) {
        self.is_reused = true;
        let lease = permit.resume(self.route, self.flow.clone());
        (self, lease)
    }
}

async fn multiplex(stream: Box<dyn Stream>) -> hyper::Result<Link> {
    let (executor, tasks) = Scoped::new();
    let mut builder = http2::Builder::new(executor.clone());
    builder.max_header_list_size(MAX_HEAD_LEN as u32);
    let (sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
    executor.execute(connection);
    Ok(Link::Multiplexed(sender, Arc::new(tasks)))
}
