//! One HTTP connection to an origin. It is HTTP/2 if the origin chose that in the TLS handshake, and
//! otherwise HTTP/1.1.

use std::future::poll_fn;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, request, response};

use super::body_stream::{BodyStream, Frame, StreamError};
use super::dial::redial;
use super::h1::Http1;
use super::h2::Http2;
use super::metered::MeteredStream;
use super::stream::Stream;
use super::tls::TlsClient;
use crate::authz::{ConnectionKey, Lease, Permit, Refusal};
use crate::model::DetailedFailure;
use crate::wire::tls::HTTP_2;

/// What a request needs from its connection.
#[derive(Clone, Copy)]
pub struct OriginOptions<'a> {
    pub tls: Option<&'a TlsClient>,
    /// A WebSocket upgrade needs HTTP/1.1.
    pub is_upgrade: bool,
}

pub struct Origin {
    protocol: Protocol,
    key: ConnectionKey,
    is_tls: bool,
    is_reused: bool,
}

enum Protocol {
    Http1(Box<Http1>),
    Http2(Box<Http2>),
}

impl Origin {
    pub(super) async fn handshake(
        stream: MeteredStream,
        lease: &Lease,
        options: OriginOptions<'_>,
    ) -> Result<Self, DetailedFailure> {
        let stream = stream.ignoring_write_errors();
        let protocol = match options.tls {
            None => Http1::handshake(Box::new(stream)).await.map(Protocol::Http1),
            Some(tls) => {
                let sessions = Some(lease.caller().sandbox().tls_sessions());
                let handshake =
                    tls.connect(&lease.target().host, stream, options.is_upgrade, sessions);
                let stream = Box::pin(handshake).await?;
                match stream.get_ref().1.alpn_protocol() {
                    Some(HTTP_2) => Box::pin(Http2::handshake(stream)).await.map(Protocol::Http2),
                    _ => Http1::handshake(Box::new(stream)).await.map(Protocol::Http1),
                }
            }
        };
        Ok(Self {
            protocol: protocol.map_err(|error| error.failure().because(error))?,
            key: lease.connection_key(),
            is_tls: options.tls.is_some(),
            is_reused: false,
        })
    }

    /// Replaces a pooled connection that the origin has closed, and judges the request again.
    pub(super) async fn reconnect(
        lease: &mut Lease,
        options: OriginOptions<'_>,
    ) -> Result<Self, Box<Refusal>> {
        let guard = lease.acquire_connection()?;
        let origin = async { Self::handshake(redial(lease, guard).await?, lease, options).await };
        let origin = origin.await.map_err(|failure| lease.fail(failure))?;
        lease.confirm()?;
        Ok(origin)
    }

    pub fn is_reused(&self) -> bool {
        self.is_reused
    }

    pub fn is_http2(&self) -> bool {
        matches!(self.protocol, Protocol::Http2(..))
    }

    /// Starts a request. Its body follows through `BodyStream`, which must be given at least the end.
    /// Unless `may_retry` is set, `head` may be left empty.
    pub fn send_head(&mut self, head: &mut request::Parts, has_body: bool, may_retry: bool) {
        match &mut self.protocol {
            Protocol::Http1(http1) if may_retry => http1.send_head(head.clone(), has_body),
            Protocol::Http1(http1) => {
                let empty = Request::new(()).into_parts().0;
                http1.send_head(std::mem::replace(head, empty), has_body);
            }
            Protocol::Http2(http2) => http2.send_head(head, has_body),
        }
    }

    /// Returns whether an HTTP/1.1 origin has sent any part of a response to the current request.
    pub fn has_response_bytes(&self) -> bool {
        matches!(&self.protocol, Protocol::Http1(http1) if http1.has_response_bytes())
    }

    /// Closes our side of the connection. Returns false for HTTP/2, where requests share it.
    pub fn half_close(&mut self, cx: &mut Context<'_>) -> bool {
        let Protocol::Http1(http1) = &mut self.protocol else { return false };
        http1.half_close(cx);
        true
    }

    /// Returns the next interim or final response.
    pub fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<response::Parts, StreamError>> {
        match &mut self.protocol {
            Protocol::Http1(http1) => http1.poll_head(cx),
            Protocol::Http2(http2) => http2.poll_head(cx),
        }
    }

    /// Returns the stream after a `101` response, and the bytes that were read past its head.
    pub async fn into_upgraded(self) -> Option<(Box<dyn Stream>, Bytes)> {
        let Protocol::Http1(mut http1) = self.protocol else { return None };
        poll_fn(|cx| http1.poll_upgraded(cx)).await
    }

    /// Returns whether the connection can take a request.
    pub(super) async fn is_ready(&mut self) -> bool {
        // Without a budget, a socket would look silent even if it had bytes to read.
        let is_ready = poll_fn(|cx| {
            Poll::Ready(match &mut self.protocol {
                Protocol::Http1(http1) => http1.is_ready(cx),
                Protocol::Http2(http2) => http2.is_ready(cx),
            })
        });
        tokio::task::coop::unconstrained(is_ready).await
    }

    /// Returns another handle to the connection, if it is HTTP/2.
    pub(super) fn share(&self) -> Option<Self> {
        let Protocol::Http2(http2) = &self.protocol else { return None };
        Some(Self { protocol: Protocol::Http2(http2.share()), key: self.key.clone(), ..*self })
    }

    pub(super) fn can_serve(&self, permit: &Permit, options: OriginOptions<'_>) -> bool {
        self.is_tls == options.tls.is_some()
            && !(options.is_upgrade && self.is_http2())
            && permit.covers(&self.key)
    }

    pub(super) fn reuse(self, permit: Permit) -> Result<(Self, Lease), Box<Refusal>> {
        let lease = permit.reuse(&self.key)?;
        Ok((Self { is_reused: true, ..self }, lease))
    }
}

impl BodyStream for Origin {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, StreamError>> {
        match &mut self.protocol {
            Protocol::Http1(http1) => http1.poll_frame(cx),
            Protocol::Http2(http2) => http2.poll_frame(cx),
        }
    }

    fn is_read_finished(&self) -> bool {
        match &self.protocol {
            Protocol::Http1(http1) => http1.is_read_finished(),
            Protocol::Http2(http2) => http2.stream.is_read_finished(),
        }
    }

    fn write_frame(&mut self, frame: Frame) {
        match &mut self.protocol {
            Protocol::Http1(http1) => http1.write_frame(frame),
            Protocol::Http2(http2) => http2.stream.write_frame(frame),
        }
    }

    fn is_full(&self) -> bool {
        match &self.protocol {
            Protocol::Http1(http1) => http1.is_full(),
            Protocol::Http2(http2) => http2.stream.is_full(),
        }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StreamError>> {
        match &mut self.protocol {
            Protocol::Http1(http1) => http1.poll_flush(cx),
            Protocol::Http2(http2) => http2.stream.poll_flush(cx),
        }
    }
}
