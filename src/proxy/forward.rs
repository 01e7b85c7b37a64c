//! Sends one authorized request to its origin, and the response back to the client.
//!
//! Plain and inspected requests both come here, whichever HTTP version the client and the origin
//! speak. Secrets are added to the request and masked in the response on the way.

use std::error::Error;
use std::io;
use std::pin::pin;

use futures_util::future::OptionFuture;
use http::header::{CONNECTION, HeaderValue};
use http::{Request, Response, StatusCode, request, response};
use hyper::body::{Body, Incoming};
use tokio::sync::oneshot;

use super::context::ProxyContext;
use super::inject;
use super::response_body::ResponseBody;
use crate::authz::{HopKind, Lease, Permit, Refusal};
use crate::model::{CloseReason, Failure, RequestError};
use crate::outbound::{ConnectionPool, Origin, OriginOptions, RequestBody, address_to_proxy};
use crate::wire::body_decoder::BodyDecoder;
use crate::wire::headers;
use crate::wire::mask::Mask;

/// A client's request, and the channel for its response.
pub struct Exchange {
    pub request: Request<Incoming>,
    pub(super) responder: Responder,
}

/// Hands a response to hyper. Only the first response is sent.
pub(super) struct Responder(Option<oneshot::Sender<Response<ResponseBody>>>);

/// The reasons that an HTTP/1.1 connection can carry no request after this one.
pub enum ForwardError {
    /// No response has been sent to the client.
    Refused(Box<Refusal>),
    Aborted(CloseReason),
    Upgraded(Box<Upgrade>),
}

/// A connection on which the client and the origin have agreed to speak WebSocket.
pub struct Upgrade {
    pub origin: Origin,
    pub lease: Lease,
    pub mask: Option<Box<Mask>>,
}

struct InFlight<'a> {
    origin: Origin,
    lease: Lease,
    options: OriginOptions<'a>,
    /// Set for an HTTP/2 origin. Dropping it aborts the request body.
    upload: Option<oneshot::Receiver<()>>,
}

impl Exchange {
    pub(super) fn new(
        request: Request<Incoming>,
    ) -> (Self, oneshot::Receiver<Response<ResponseBody>>) {
        let (sender, receiver) = oneshot::channel();
        (Self { request, responder: Responder(Some(sender)) }, receiver)
    }
}

impl Responder {
    pub fn send(&mut self, response: Response<ResponseBody>) {
        if let Some(sender) = self.0.take() {
            let _ = sender.send(response);
        }
    }

    async fn client_gone(&mut self) {
        if let Some(sender) = &mut self.0 {
            sender.closed().await;
        }
    }
}

impl From<Box<Refusal>> for ForwardError {
    fn from(refusal: Box<Refusal>) -> Self {
        Self::Refused(refusal)
    }
}

/// Returns once the whole response has been handed to the client's connection.
pub(super) async fn forward(
    context: &ProxyContext,
    request: Request<Incoming>,
    responder: &mut Responder,
    permit: Permit,
    pool: &ConnectionPool,
) -> Result<(), ForwardError> {
    let (mut head, body) = request.into_parts();
    let tls = permit.needs_tls().then_some(&context.tls);
    headers::forward_request(&mut head, permit.target(), if tls.is_some() { 443 } else { 80 });
    let options = OriginOptions { tls, is_upgrade: headers::is_websocket(&head.headers) };
    let (origin, lease) = pool.check_out(permit, options).await?;
    let mut request = InFlight { origin, lease, options, upload: None };

    let mask = request.prepare_request(&mut head, context).await;
    let mut mask = mask.map_err(|failure| request.lease.fail(failure))?;
    let (mut head, body) = match request.send(head, body, responder).await? {
        Ok(response) => response.into_parts(),
        Err(reason) => return Err(abort(request.lease, reason)),
    };
    let prepared = request.prepare_response(&mut head, !body.is_end_stream(), mask.as_deref_mut());
    let decoder = prepared.map_err(|failure| request.lease.fail(failure))?;

    let InFlight { mut origin, mut lease, upload, .. } = request;
    let status = head.status;
    if status == StatusCode::SWITCHING_PROTOCOLS {
        responder.send(Response::from_parts(head, ResponseBody::default()));
        return Err(ForwardError::Upgraded(Box::new(Upgrade { origin, lease, mask })));
    }
    let (body, failure) = ResponseBody::new(body, decoder, mask);
    responder.send(Response::from_parts(head, body));
    let transfer = async {
        let failure = origin.drive_until(pin!(failure)).await;
        // After an error status, the origin does not need the rest of the request body.
        if status.is_success() && failure.is_none() {
            origin.finish_upload(OptionFuture::from(upload)).await;
        }
        failure
    };
    let outcome = lease.while_valid(pin!(transfer)).await;
    match outcome {
        Ok(None) => pool.check_in(origin).await,
        Ok(Some(failure)) => drop(lease.fail(failure)),
        Err(reason) => return Err(abort(lease, reason)),
    }
    Ok(())
}

impl InFlight<'_> {
    /// Adds the secrets, and returns the mask for the response if the host has any.
    async fn prepare_request(
        &mut self,
        head: &mut request::Parts,
        context: &ProxyContext,
    ) -> Result<Option<Box<Mask>>, Failure> {
        if self.is_to_upstream_proxy() {
            address_to_proxy(head, &self.lease)?;
        }
        if !self.lease.is_inspected() {
            return Ok(None);
        }
        headers::remove_overrides(&mut head.headers);
        let is_tls = self.options.tls.is_some();
        let injections = self.lease.injections();
        Box::pin(inject::inject(&mut head.headers, &injections, &context.secrets, is_tls)).await
    }

    /// Returns the origin's response, or the reason that the connection closed before it came.
    async fn send(
        &mut self,
        mut head: request::Parts,
        body: Incoming,
        responder: &mut Responder,
    ) -> Result<Result<Response<Incoming>, CloseReason>, Box<Refusal>> {
        // An origin may close a pooled connection just as we use it, so a request that is safe to
        // repeat is retried once (RFC 9112 §9.3.1).
        let is_repeatable = head.method.is_idempotent() && body.is_end_stream();
        let mut retry = (is_repeatable && self.origin.is_reused()).then(|| head.clone());
        let mut body = Some(body);
        loop {
            let request = self.build_request(head, body.take());
            let request = request.ok_or_else(|| self.lease.fail(Failure::Internal))?;
            let Self { origin, lease, options, .. } = self;
            let response = async {
                tokio::select! {
                    biased;
                    response = origin.send(request) => Some(response),
                    () = responder.client_gone() => None,
                }
            };
            let response = lease.while_valid(pin!(response)).await;
            let error = match response {
                Ok(Some(_)) if origin.sent_too_many_interim_responses() => {
                    return Err(lease.fail(Failure::HttpProtocol));
                }
                Ok(Some(Ok(response))) => return Ok(Ok(response)),
                Ok(Some(Err(error))) => error,
                Ok(None) => return Ok(Err(CloseReason::Reset)),
                Err(CloseReason::Idle) => return Err(lease.fail(Failure::ResponseTimeout)),
                // The `upload` limit stopped the body, and `fail` records that as a denial.
                Err(CloseReason::Denied) => return Err(lease.fail(Failure::ConnectionTerminated)),
                Err(reason) => return Ok(Err(reason)),
            };
            if error.is_parse() {
                return Err(lease.fail(Failure::HttpProtocol));
            } else if error.is_user() && is_bad_chunk(&error) {
                return Err(lease.deny_malformed(RequestError::Chunk));
            } else if error.is_user() {
                // hyper calls an error in the request body, which is the client's, a user error.
                return Ok(Err(CloseReason::Reset));
            }
            head = retry.take().ok_or_else(|| lease.fail(Failure::ConnectionTerminated))?;
            *origin = Box::pin(Origin::reconnect(lease, *options)).await?;
        }
    }

    /// Builds the request in the HTTP version that the origin speaks.
    fn build_request(
        &mut self,
        mut head: request::Parts,
        body: Option<Incoming>,
    ) -> Option<Request<RequestBody>> {
        if self.origin.is_http2() {
            headers::into_http2(&mut head)?;
        }
        let mut request = match body {
            Some(body) => RequestBody::wrap(Request::from_parts(head, body)),
            None => Request::from_parts(head, RequestBody::default()),
        };
        self.upload = self.origin.is_http2().then(|| request.body_mut().abort_handle());
        Some(request)
    }

    /// Rewrites the response's head for the client, and returns the body's decoder if it needs one.
    /// It fails if the response must not be passed on.
    fn prepare_response(
        &self,
        head: &mut response::Parts,
        has_body: bool,
        mask: Option<&mut Mask>,
    ) -> Result<Option<Box<BodyDecoder>>, Failure> {
        let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
        let is_agreed = self.options.is_upgrade && headers::is_websocket(&head.headers);
        if headers::has_unsupported_transfer_coding(&head.headers) || (is_upgrade && !is_agreed) {
            return Err(Failure::HttpProtocol);
        }
        if self.is_to_upstream_proxy() && head.status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            return Err(Failure::UpstreamProxy);
        }
        let decoder = match mask {
            Some(mask) => inject::mask_head(head, has_body, mask)?,
            None => None,
        };
        headers::forward_response(head);
        if self.lease.is_draining() && !is_upgrade {
            head.headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(decoder)
    }

    fn is_to_upstream_proxy(&self) -> bool {
        self.lease.next_hop().kind == HopKind::ProxyRequests
    }
}

fn abort(lease: Lease, reason: CloseReason) -> ForwardError {
    lease.close(reason);
    ForwardError::Aborted(reason)
}

fn is_bad_chunk(error: &hyper::Error) -> bool {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    let kind = causes.find_map(|cause| cause.downcast_ref().map(io::Error::kind));
    matches!(kind, Some(io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput))
}
