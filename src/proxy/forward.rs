//! Sends one authorized request to its origin, and the response back to the client.
//!
//! Plain and inspected requests both come here, whichever HTTP version the client and the origin
//! speak. Secrets are added to the request and masked in the response on the way.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::{Request, StatusCode, request, response};
use tokio::time::Instant;

use super::client::Client;
use super::client_watch::ClientWatch;
use super::context::ProxyContext;
use super::inject::{self, InjectError};
use super::request_body::RequestBody;
use super::response_body::ResponseBody;
use super::signed_body::{BodyError, BodySigning, UnhashedBody};
use crate::authz::{HopKind, Lease, Permit, Refusal};
use crate::model::{CloseReason, DetailedFailure, Failure, RequestError};
use crate::outbound::{
    BodyStream, ConnectionPool, Origin, OriginOptions, Pump, PumpError, StreamError,
    address_to_proxy, check_proxy_response,
};
use crate::policy::{Injection, SecretSource};
use crate::secrets::ProviderSet;
use crate::wire::body_decoder::BodyDecoder;
use crate::wire::headers;
use crate::wire::mask::Mask;

/// How often one request is sent at most. Each try after the first has a new connection.
const MAX_TRIES: usize = 3;

/// The reasons that an HTTP/1.1 connection can carry no request after this one.
pub enum ForwardError {
    /// No final response has been sent to the client.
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

/// A request that has been logged as allowed, and has a connection to its origin.
pub(super) struct InFlight<'a> {
    head: request::Parts,
    has_body: bool,
    body: RequestBody,
    /// This is set until the head has been signed with the body's hash.
    unhashed: Option<Box<UnhashedBody>>,
    origin: Origin,
    lease: Lease,
    options: OriginOptions<'a>,
    mask: Option<Box<Mask>>,
    watch: ClientWatch,
    provided: Option<Box<Provided<'a>>>,
}

/// The injections of a request that carries a provider's credential, which a 401 drops.
struct Provided<'a> {
    providers: &'a ProviderSet,
    injections: Vec<Arc<Injection>>,
    injected_at: Instant,
}

/// Why a transfer stopped early.
enum Interruption {
    /// The request's body is malformed or incomplete, or the client has gone.
    Client(BodyError),
    /// No response came.
    Origin(StreamError),
    /// The response must not be passed on, or its body is incomplete.
    Response(DetailedFailure),
}

impl Interruption {
    fn client(error: impl Into<BodyError>) -> Self {
        Self::Client(error.into())
    }
}

impl From<Box<Refusal>> for ForwardError {
    fn from(refusal: Box<Refusal>) -> Self {
        Self::Refused(refusal)
    }
}

impl<'a> InFlight<'a> {
    /// Gets a connection, and prepares the request for it. Nothing is sent yet.
    pub async fn start(
        context: &'a ProxyContext,
        request: Request<()>,
        has_body: bool,
        permit: Permit,
        pool: &ConnectionPool,
    ) -> Result<Self, Box<Refusal>> {
        let (mut head, ()) = request.into_parts();
        let tls = permit.needs_tls().then_some(&context.tls);
        let implied_port = if tls.is_some() { 443 } else { 80 };
        headers::forward_request(&mut head, has_body, permit.target(), implied_port);
        let options = OriginOptions { tls, is_upgrade: headers::is_websocket(&head.headers) };
        let (origin, lease) = pool.check_out(permit, options).await?;
        let body = RequestBody::new(origin.is_http2() || origin.is_reused());
        let watch = ClientWatch::default();
        let mut request = Self {
            head,
            has_body,
            body,
            unhashed: None,
            origin,
            lease,
            options,
            mask: None,
            watch,
            provided: None,
        };
        match request.prepare_request(context).await {
            // The policy may have changed while the request waited for a provider.
            Ok(()) if request.provided.is_some() => request.lease.confirm().map(|()| request),
            Ok(()) => Ok(request),
            Err(InjectError::Failed(failure)) => Err(request.lease.fail(failure)),
            Err(InjectError::Refused(error)) => Err(request.lease.deny_malformed(error)),
        }
    }

    /// Adds the secrets, and sets the mask for the response if the host has any.
    async fn prepare_request(&mut self, context: &'a ProxyContext) -> Result<(), InjectError> {
        if self.is_to_upstream_proxy() {
            address_to_proxy(&mut self.head, &self.lease)?;
        }
        if self.lease.is_inspected() {
            headers::remove_overrides(&mut self.head.headers);
            let (injections, is_tls) = (self.lease.injections(), self.options.tls.is_some());
            if self.has_body {
                let names = injections.masked.iter().flat_map(|inject| inject.placement.headers());
                self.body.remove_trailers(names.collect());
            }
            let Self { head, has_body, lease, .. } = self;
            let injected = Box::pin(inject::inject(
                head,
                *has_body,
                &injections,
                lease,
                &context.secrets,
                is_tls,
            ))
            .await?;
            self.mask = injected.mask;
            match injected.body {
                BodySigning::None => {}
                BodySigning::Unhashed(body) => self.unhashed = Some(body),
                BodySigning::Signed(body) => self.body.read_through(body),
            }
            let is_provided =
                |it: &Arc<Injection>| matches!(it.source, Some(SecretSource::Provider(_)));
            if is_tls && injections.added.iter().any(is_provided) {
                let (providers, injections) = (context.secrets.providers(), injections.added);
                let injected_at = Instant::now();
                self.provided = Some(Box::new(Provided { providers, injections, injected_at }));
            }
        }
        Ok(())
    }

    /// Sends the request and relays interim responses. Returns the final response's head, or the
    /// reason that the connection closed before it came.
    pub async fn send(
        &mut self,
        client: &mut impl Client,
        pool: &ConnectionPool,
    ) -> Result<Result<response::Parts, CloseReason>, Box<Refusal>> {
        if let Some(unhashed) = self.unhashed.take() {
            let mut read = Box::pin(unhashed.read(&mut self.head, client));
            let result = self.lease.while_valid(read.as_mut()).await;
            drop(read);
            match result {
                Ok(Ok(body)) => self.body.read_through(Box::new(body)),
                Ok(Err(error)) => return end_upload(&self.lease, client, error),
                Err(reason) => return Ok(Err(reason)),
            }
        }
        let mut tries = 0;
        loop {
            tries += 1;
            let Self {
                head, has_body, body, origin, lease, options, mask, watch, provided, ..
            } = self;
            origin.send_head(head, *has_body, body.may_rewind());
            let response = poll_fn(|cx| poll_response(cx, client, body, origin, mask, watch));
            let response = lease.while_valid(pin!(response)).await;
            let error = match response {
                Ok(Ok(response)) => {
                    if let (StatusCode::UNAUTHORIZED, Some(sent)) = (response.status, provided) {
                        sent.providers.report_rejection(&sent.injections, sent.injected_at);
                    }
                    return Ok(Ok(response));
                }
                Ok(Err(Interruption::Origin(StreamError::Closed | StreamError::Io(_))))
                    if watch.has_passed_on_eof() =>
                {
                    return Ok(Err(CloseReason::Reset));
                }
                Ok(Err(Interruption::Origin(error))) => error,
                Ok(Err(Interruption::Response(failure))) => return Err(lease.fail(failure)),
                Ok(Err(Interruption::Client(error))) => return end_upload(lease, client, error),
                Err(CloseReason::Idle) => return Err(self.time_out()),
                // The `upload` limit stopped the body, and `fail` records that as a denial.
                Err(CloseReason::Denied) => return Err(lease.fail(Failure::ConnectionTerminated)),
                Err(reason) => return Ok(Err(reason)),
            };
            if !(may_repeat(head, origin, error) && tries < MAX_TRIES && body.rewind()) {
                return Err(lease.fail(error.failure().because(error)));
            }
            *origin = Box::pin(pool.reconnect(lease, *options)).await?;
        }
    }

    /// Records that the origin was silent for the whole idle timeout.
    pub fn time_out(&mut self) -> Box<Refusal> {
        let timeout = humantime::format_duration(self.lease.caller().idle_timeout());
        let detail = format!("the origin sent nothing for {timeout} (--idle-timeout)");
        self.lease.fail(Failure::ResponseTimeout.because(detail))
    }

    /// Relays the result of `send`. It returns once the client has been sent the whole response, or
    /// all that there is of it.
    pub async fn respond(
        mut self,
        response: Result<response::Parts, CloseReason>,
        client: &mut impl Client,
        pool: &ConnectionPool,
    ) -> Result<(), ForwardError> {
        let mut head = match response {
            Ok(head) => head,
            Err(reason) => return Err(abort(self.lease, reason)),
        };
        let has_body = !self.origin.is_read_finished();
        let decoder = self.prepare_response(&mut head, has_body);
        let decoder = decoder.map_err(|failure| self.lease.fail(failure))?;

        let Self { mut body, mut origin, mut lease, mask, mut watch, .. } = self;
        let status = head.status;
        // After an error status a client may stop its upload, and must not send a request in its place.
        let is_last = lease.is_draining() || !(status.is_success() || client.is_read_finished());
        client.send_head(head, has_body, is_last);
        if status == StatusCode::SWITCHING_PROTOCOLS {
            return Err(ForwardError::Upgraded(Box::new(Upgrade { origin, lease, mask })));
        }
        let (mut response, mut pump) = (ResponseBody::new(decoder, mask), Some(Pump::default()));
        let transfer = poll_fn(|cx| {
            let upload = body.poll(cx, client, &mut origin).map_err(Interruption::client)?;
            if let Some(running) = &mut pump {
                let read = |cx: &mut Context<'_>| response.poll_frame(cx, &mut origin);
                let download = running.poll(cx, read, client);
                if download.is_pending() && upload.is_ready() {
                    watch.check(cx, client, &mut origin).map_err(Interruption::client)?;
                }
                ready!(download).map_err(|error| match error {
                    PumpError::Read(failure) => Interruption::Response(failure),
                    PumpError::Write => Interruption::client(StreamError::Closed),
                })?;
                pump = None;
            }
            upload.map(Ok)
        });
        let outcome = lease.while_valid(pin!(transfer)).await;
        match outcome {
            Ok(Ok(())) => pool.check_in(origin, &lease).await,
            Ok(Err(Interruption::Response(failure))) => {
                drop(origin);
                if !(watch.has_passed_on_eof() && failure.failure == Failure::ConnectionTerminated)
                {
                    lease.fail(failure);
                }
                let cut = poll_fn(|cx| client.poll_cut(cx, response.reset_code()));
                let _ = lease.while_valid(pin!(cut)).await;
            }
            Ok(Err(Interruption::Client(error))) => {
                if let Some(error) = request_error(client, error) {
                    lease.deny_malformed(error);
                }
            }
            Ok(Err(Interruption::Origin(_))) => {}
            Err(reason) => return Err(abort(lease, reason)),
        }
        Ok(())
    }

    /// Rewrites the response's head for the client, and returns the body's decoder if it needs one.
    /// It fails if the response must not be passed on.
    fn prepare_response(
        &mut self,
        head: &mut response::Parts,
        has_body: bool,
    ) -> Result<Option<Box<BodyDecoder>>, DetailedFailure> {
        if headers::has_unsupported_transfer_coding(&head.headers) {
            return Err(Failure::HttpProtocol.because("its Transfer-Encoding is not chunked"));
        }
        let is_agreed = self.options.is_upgrade && headers::is_websocket(&head.headers);
        if head.status == StatusCode::SWITCHING_PROTOCOLS && !is_agreed {
            let detail = "the origin switched protocols, and only a WebSocket upgrade is forwarded";
            return Err(Failure::HttpProtocol.because(detail));
        }
        if self.is_to_upstream_proxy() {
            check_proxy_response(head)?;
        }
        rewrite_head(head, has_body, &mut self.mask)
    }

    fn is_to_upstream_proxy(&self) -> bool {
        self.lease.next_hop().kind == HopKind::ProxyRequests
    }
}

/// Returns what is wrong with the request, or `None` if the client has only gone.
fn request_error(client: &mut impl Client, error: BodyError) -> Option<RequestError> {
    match error {
        BodyError::Stream(error) => client.body_error(error),
        BodyError::Signing(error) => Some(error.into()),
    }
}

/// Returns the result of `send` for a request whose body could not be read.
fn end_upload(
    lease: &Lease,
    client: &mut impl Client,
    error: BodyError,
) -> Result<Result<response::Parts, CloseReason>, Box<Refusal>> {
    match request_error(client, error) {
        Some(error) => Err(lease.deny_malformed(error)),
        None => Ok(Err(CloseReason::Reset)),
    }
}

/// Returns whether a request that failed with `error` may be sent again.
fn may_repeat(head: &request::Parts, origin: &Origin, error: StreamError) -> bool {
    match error {
        StreamError::Unsent | StreamError::Unprocessed => true,
        // An origin may close a pooled connection just as we use it (RFC 9112 §9.3.1).
        StreamError::Closed | StreamError::Io(_) => {
            head.method.is_idempotent() && origin.is_reused() && !origin.has_response_bytes()
        }
        _ => false,
    }
}

/// Sends the request's body, and relays interim responses until the final one comes.
fn poll_response(
    cx: &mut Context<'_>,
    client: &mut impl Client,
    body: &mut RequestBody,
    origin: &mut Origin,
    mask: &mut Option<Box<Mask>>,
    watch: &mut ClientWatch,
) -> Poll<Result<response::Parts, Interruption>> {
    // A client may cancel a request before it is sent.
    let _ = client.poll_flush(cx).map_err(Interruption::client)?;
    let upload = body.poll(cx, client, origin).map_err(Interruption::client)?;
    loop {
        let head = origin.poll_head(cx);
        if head.is_pending() && upload.is_ready() {
            watch.check(cx, client, origin).map_err(Interruption::client)?;
        }
        let mut head = ready!(head).map_err(Interruption::Origin)?;
        body.stop_keeping();
        if !headers::is_interim(head.status) {
            return Poll::Ready(Ok(head));
        }
        rewrite_head(&mut head, false, mask).map_err(Interruption::Response)?;
        client.send_interim(head);
        let _ = client.poll_flush(cx).map_err(Interruption::client)?;
    }
}

fn rewrite_head(
    head: &mut response::Parts,
    has_body: bool,
    mask: &mut Option<Box<Mask>>,
) -> Result<Option<Box<BodyDecoder>>, DetailedFailure> {
    let decoder = match mask {
        Some(mask) => inject::mask_head(head, has_body, mask)?,
        None => None,
    };
    headers::forward_response(head);
    Ok(decoder)
}

fn abort(lease: Lease, reason: CloseReason) -> ForwardError {
    lease.close(reason);
    ForwardError::Aborted(reason)
}
