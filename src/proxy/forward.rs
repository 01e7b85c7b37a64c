//! One admitted request: out to the origin, and its response back.

use std::error::Error;
use std::io;
use std::pin::pin;

use futures_util::future::OptionFuture;
use http::header::{CONNECTION, HeaderValue};
use http::{Request, Response, StatusCode, request, response};
use hyper::body::{Body, Incoming};
use tokio::sync::oneshot;

use super::response_body::ResponseBody;
use super::{ProxyContext, inject};
use crate::authz::{Hop, Lease, Permit, Refusal};
use crate::model::{CloseReason, Failure, RequestError};
use crate::outbound::{ConnectionPool, Origin, OriginOptions, RequestBody, readdress};
use crate::wire::headers;
use crate::wire::mask::Mask;

/// The way to answer a request. It is still there if the request is refused.
pub type ResponseSender = Option<oneshot::Sender<Response<ResponseBody>>>;

/// Why an exchange leaves the client's connection unfit for another request.
pub enum ForwardError {
    /// Nothing has been sent to the client.
    Refused(Box<Refusal>),
    Cut(CloseReason),
    Upgraded(Box<Upgrade>),
}

/// Both ends have agreed on WebSocket.
pub struct Upgrade {
    pub origin: Origin,
    pub lease: Lease,
    pub mask: Option<Box<Mask>>,
}

/// One request under way.
struct InFlight<'a> {
    origin: Origin,
    lease: Lease,
    options: OriginOptions<'a>,
    /// Holds on to the request's body.
    tether: Option<oneshot::Receiver<()>>,
}

impl From<Box<Refusal>> for ForwardError {
    fn from(refusal: Box<Refusal>) -> Self {
        Self::Refused(refusal)
    }
}

/// Returns once the client has been handed the whole response.
pub async fn exchange(
    context: &ProxyContext,
    request: Request<Incoming>,
    reply: &mut ResponseSender,
    permit: Permit,
    pool: &ConnectionPool,
) -> Result<(), ForwardError> {
    let ((mut head, body), tls) =
        (request.into_parts(), permit.needs_tls().then_some(&context.tls));
    headers::forward_request(&mut head, permit.target(), if tls.is_some() { 443 } else { 80 });
    let options = OriginOptions { tls, is_upgrade: headers::is_websocket(&head.headers) };
    let (origin, lease) = pool.check_out(permit, options).await?;
    let mut errand = InFlight { origin, lease, options, tether: None };

    errand.lease.confirm()?;
    let mask = errand.prepare(&mut head, context).map_err(|failure| errand.lease.fail(failure))?;
    let (mut head, body) = match errand.ask(head, body, reply).await? {
        Ok(response) => response.into_parts(),
        Err(reason) => return Err(cut(errand.lease, reason)),
    };
    let status = head.status;
    errand
        .vet(&mut head, !body.is_end_stream(), mask.as_deref())
        .map_err(|failure| errand.lease.fail(failure))?;
    let send = |body| {
        if let Some(reply) = reply.take() {
            let _ = reply.send(Response::from_parts(head, body));
        }
    };
    let InFlight { mut origin, mut lease, tether, .. } = errand;
    if status == StatusCode::SWITCHING_PROTOCOLS {
        send(ResponseBody::default());
        return Err(ForwardError::Upgraded(Box::new(Upgrade { origin, lease, mask })));
    }
    let (body, has_broken) = ResponseBody::new(body, mask);
    send(body);

    let delivery = async {
        let has_broken = origin.during(pin!(has_broken)).await;
        // After a refusal the origin has no use for the rest of an upload.
        if status.is_success() && !has_broken {
            origin.finish(OptionFuture::from(tether)).await;
        }
        has_broken
    };
    let has_broken = lease.while_valid(pin!(delivery)).await;
    match has_broken {
        Ok(false) => pool.check_in(origin).await,
        Ok(true) => drop(lease.fail(Failure::ConnectionTerminated)),
        Err(reason) => return Err(cut(lease, reason)),
    }
    Ok(())
}

impl InFlight<'_> {
    /// Returns what the response must pass through, if anything.
    fn prepare(
        &self,
        head: &mut request::Parts,
        context: &ProxyContext,
    ) -> Result<Option<Box<Mask>>, Failure> {
        if self.is_chained() {
            readdress(head, &self.lease)?;
        }
        if !self.lease.is_inspected() {
            return Ok(None);
        }
        headers::remove_overrides(&mut head.headers);
        inject::inject(
            &mut head.headers,
            &self.lease.injections(),
            &context.secrets,
            self.options.tls.is_some(),
        )
    }

    /// The head of the origin's response, or why the connection ended first.
    async fn ask(
        &mut self,
        mut head: request::Parts,
        body: Incoming,
        reply: &mut ResponseSender,
    ) -> Result<Result<Response<Incoming>, CloseReason>, Box<Refusal>> {
        // An origin may close a kept connection just as we use it (RFC 9112 §9.3.1).
        let is_repeatable = head.method.is_idempotent() && body.is_end_stream();
        let mut spare = (is_repeatable && self.origin.is_reused()).then(|| head.clone());
        let mut body = Some(body);
        loop {
            let request =
                self.dress(head, body.take()).ok_or_else(|| self.lease.fail(Failure::Internal))?;
            let Self { origin, lease, options, .. } = self;
            let answer = async {
                tokio::select! {
                    biased;
                    answer = origin.send(request) => Some(answer),
                    _ = OptionFuture::from(reply.as_mut().map(|reply| reply.closed())) => None,
                }
            };
            let answer = lease.while_valid(pin!(answer)).await;
            let error = match answer {
                Ok(Some(Ok(response))) => return Ok(Ok(response)),
                Ok(Some(Err(error))) => error,
                Ok(None) => return Ok(Err(CloseReason::Reset)),
                Err(CloseReason::Idle) => return Err(lease.fail(Failure::ResponseTimeout)),
                Err(CloseReason::Denied) => return Err(lease.fail(Failure::ConnectionTerminated)),
                Err(reason) => return Ok(Err(reason)),
            };
            head = match spare.take() {
                _ if error.is_parse() => return Err(lease.fail(Failure::HttpProtocol)),
                _ if error.is_user() && is_bad_chunk(&error) => {
                    return Err(lease.deny_flaw(RequestError::Chunk));
                }
                _ if error.is_user() => return Ok(Err(CloseReason::Reset)),
                None => return Err(lease.fail(Failure::ConnectionTerminated)),
                Some(head) => head,
            };
            let reopened = Box::pin(Origin::reopen(lease, *options, lease.berth()?)).await;
            *origin = reopened.map_err(|failure| lease.fail(failure))?;
            lease.confirm()?;
        }
    }

    /// The request in the version that the origin speaks.
    fn dress(
        &mut self,
        mut head: request::Parts,
        body: Option<Incoming>,
    ) -> Option<Request<RequestBody>> {
        if self.origin.is_multiplexed() {
            headers::into_http_2(&mut head)?;
        }
        let mut request = match body {
            Some(body) => RequestBody::wrap(Request::from_parts(head, body)),
            None => Request::from_parts(head, RequestBody::default()),
        };
        self.tether = self.origin.is_multiplexed().then(|| request.body_mut().tether());
        Some(request)
    }

    /// Readies a response's head for the client, if it may be passed on.
    fn vet(
        &self,
        head: &mut response::Parts,
        has_body: bool,
        mask: Option<&Mask>,
    ) -> Result<(), Failure> {
        let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
        let is_agreed = self.options.is_upgrade && headers::is_websocket(&head.headers);
        if headers::has_unsupported_transfer_coding(&head.headers) || (is_upgrade && !is_agreed) {
            return Err(Failure::HttpProtocol);
        } else if self.is_chained() && head.status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            return Err(Failure::UpstreamProxy);
        }
        mask.map(|mask| inject::mask_head(head, has_body, mask)).transpose()?;
        headers::forward_response(head);
        if self.lease.is_draining() && !is_upgrade {
            head.headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(())
    }

    fn is_chained(&self) -> bool {
        self.lease.route().hop() == Hop::ProxyRequests
    }
}

fn cut(lease: Lease, reason: CloseReason) -> ForwardError {
    lease.close(reason);
    ForwardError::Cut(reason)
}

fn is_bad_chunk(error: &hyper::Error) -> bool {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    let kind = causes.find_map(|cause| cause.downcast_ref().map(io::Error::kind));
    matches!(kind, Some(io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput))
}
