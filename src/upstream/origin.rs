//! One HTTP/1.1 connection to an origin.
//!
//! It has no task of its own. It moves only while its holder drives it, so dropping it stops
//! every byte at once.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, Connection, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::dial::redial;
use super::{Metered, Tls, Upload};
use crate::gate::{Flow, Lease, Permit, Route};
use crate::model::{Failure, Target};

const MAX_HEAD_LEN: usize = 128 * 1024;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

type Io = TokioIo<Box<dyn Stream>>;

pub struct Origin {
    sender: SendRequest<Upload>,
    connection: Option<Box<Connection<Io, Upload>>>,
    /// The stream, and what was read past the last message, once HTTP is over on it.
    remains: Option<(Box<dyn Stream>, Bytes)>,
    target: Target,
    is_tls: bool,
    route: Route,
    flow: Arc<Flow>,
    is_reused: bool,
}

impl Origin {
    pub async fn over(stream: Metered, lease: &Lease, tls: Option<&Tls>) -> Result<Self, Failure> {
        let (target, stream) = (lease.target().clone(), stream.hiding_write_errors());
        let stream: Box<dyn Stream> = match tls {
            Some(tls) => Box::new(Box::pin(tls.connect(&target.host, stream)).await?),
            None => Box::new(stream),
        };
        let mut builder = Builder::new();
        builder.preserve_header_case(true).title_case_headers(true).max_buf_size(MAX_HEAD_LEN);
        let handshake = builder.handshake(TokioIo::new(stream)).await;
        let (sender, connection) = handshake.map_err(|_| Failure::Internal)?;
        Ok(Self {
            sender,
            connection: Some(Box::new(connection)),
            remains: None,
            target,
            is_tls: tls.is_some(),
            route: lease.route(),
            flow: lease.flow().clone(),
            is_reused: false,
        })
    }

    /// Replaces a kept connection that the origin turned out to have closed.
    pub async fn reopen(lease: &Lease, tls: Option<&Tls>) -> Result<Self, Failure> {
        Self::over(redial(lease).await?, lease, tls).await
    }

    pub fn is_reused(&self) -> bool {
        self.is_reused
    }

    pub async fn send(&mut self, request: Request<Upload>) -> hyper::Result<Response<Incoming>> {
        let response = self.sender.send_request(request);
        self.during(response).await
    }

    /// Keeps both bodies moving until `work` is done.
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|cx| {
            self.drive(cx);
            work.as_mut().poll(cx)
        })
        .await
    }

    /// Waits for the rest of the request to go out, which the response may have overtaken.
    pub async fn finish(&mut self) {
        poll_fn(|cx| {
            self.drive(cx);
            self.sender.poll_ready(cx).map(drop)
        })
        .await;
    }

    /// The bare stream after a `101`, and the bytes that came with it.
    pub async fn into_upgraded(mut self) -> Option<(Box<dyn Stream>, Bytes)> {
        poll_fn(|cx| {
            self.drive(cx);
            if self.connection.is_some() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
        self.remains
    }

    /// Whether it can take a request. Bytes that no request asked for close it.
    pub(super) async fn is_ready(&mut self) -> bool {
        self.during(async {}).await;
        self.sender.is_ready()
    }

    pub(super) fn can_serve(&self, permit: &Permit, is_tls: bool) -> bool {
        self.target == *permit.target()
            && self.is_tls == is_tls
            && permit.covers(self.route, &self.flow)
    }

    pub(super) fn resume(mut self, permit: Permit) -> (Self, Lease) {
        self.is_reused = true;
        let lease = permit.resume(self.route, self.flow.clone());
        (self, lease)
    }

    /// An error here reaches the holder through the response or its body.
    fn drive(&mut self, cx: &mut Context<'_>) {
        if let Some(ended) = self.connection.take_if(|c| c.poll_without_shutdown(cx).is_ready()) {
            let parts = ended.into_parts();
            self.remains = Some((parts.io.into_inner(), parts.read_buf));
        }
    }
}
