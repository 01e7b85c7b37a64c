//! One admitted request: out to the origin, and its response back.

use std::error::Error;
use std::io;

use http::header::{CONNECTION, HeaderValue};
use http::{Request, Response, StatusCode};
use hyper::body::{Body, Incoming};

use super::Exchange;
use super::download::Download;
use crate::gate::{Hop, Lease, Permit, Refusal};
use crate::model::{CloseReason, Failure, Flaw};
use crate::upstream::{Origin, Pool, Tls, Upload, readdress};
use crate::wire::fields;

/// Why an exchange leaves the client's connection unfit for another request.
pub enum Break {
    /// Nothing has been sent to the client.
    Refused(Box<Refusal>),
    Cut(CloseReason),
    /// Both ends have agreed on WebSocket.
    Upgraded(Box<(Origin, Lease)>),
}

impl From<Box<Refusal>> for Break {
    fn from(refusal: Box<Refusal>) -> Self {
        Self::Refused(refusal)
    }
}

/// Returns once the client has been handed the whole response.
pub async fn exchange(
    Exchange { request, reply }: Exchange,
    permit: Permit,
    pool: &mut Pool,
    tls: Option<&Tls>,
) -> Result<(), Break> {
    let (mut head, body) = request.into_parts();
    fields::forward_request(&mut head, permit.target(), if tls.is_some() { 443 } else { 80 });
    let may_upgrade = fields::is_websocket(&head.headers);

    let (mut origin, mut lease) = pool.check_out(permit, tls).await?;
    let is_chained = lease.route().hop() == Hop::ProxyRequests;
    if is_chained {
        readdress(&mut head, &lease).map_err(|failure| lease.fail(failure))?;
    }
    let response = match ask(&mut origin, &mut lease, Request::from_parts(head, body), tls).await? {
        Ok(response) => response,
        Err(reason) => return Err(cut(lease, reason)),
    };
    let (mut head, body) = response.into_parts();
    let status = head.status;
    let is_upgrade = status == StatusCode::SWITCHING_PROTOCOLS;
    if fields::has_odd_coding(&head.headers)
        || (is_upgrade && !(may_upgrade && fields::is_websocket(&head.headers)))
    {
        return Err(lease.fail(Failure::HttpProtocol).into());
    }
    if is_chained && status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
        return Err(lease.fail(Failure::UpstreamProxy).into());
    }
    fields::forward_response(&mut head);
    if lease.is_draining() && !is_upgrade {
        head.headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    let (body, has_broken) = Download::new(body);
    let _ = reply.send(Response::from_parts(head, body));
    if is_upgrade {
        return Err(Break::Upgraded(Box::new((origin, lease))));
    }

    let delivery = async {
        let has_broken = origin.during(has_broken).await;
        // After a refusal the origin has no use for the rest of an upload.
        if status.is_success() && !has_broken {
            origin.finish().await;
        }
        has_broken
    };
    match lease.while_valid(delivery).await {
        Ok(false) => pool.check_in(origin).await,
        Ok(true) => drop(lease.fail(Failure::ConnectionTerminated)),
        Err(reason) => return Err(cut(lease, reason)),
    }
    Ok(())
}

/// The head of the origin's response, or why the connection ended first.
async fn ask(
    origin: &mut Origin,
    lease: &mut Lease,
    request: Request<Incoming>,
    tls: Option<&Tls>,
) -> Result<Result<Response<Incoming>, CloseReason>, Box<Refusal>> {
    // An origin may close a kept connection just as we use it (RFC 9112 §9.3.1).
    let is_repeatable = request.method().is_idempotent() && request.body().is_end_stream();
    let (head, body) = request.into_parts();
    let mut spare = (is_repeatable && origin.is_reused()).then(|| head.clone());
    let mut request = Upload::wrap(Request::from_parts(head, body));
    loop {
        lease.confirm()?;
        let error = match lease.while_valid(origin.send(request)).await {
            Ok(Ok(response)) => return Ok(Ok(response)),
            Ok(Err(error)) => error,
            Err(CloseReason::Idle) => return Err(lease.fail(Failure::ResponseTimeout)),
            Err(CloseReason::Denied) => return Err(lease.fail(Failure::ConnectionTerminated)),
            Err(reason) => return Ok(Err(reason)),
        };
        match spare.take() {
            _ if error.is_parse() => return Err(lease.fail(Failure::HttpProtocol)),
            _ if error.is_user() && is_bad_chunk(&error) => {
                return Err(lease.deny_flaw(Flaw::Chunk));
            }
            _ if error.is_user() => return Ok(Err(CloseReason::Reset)),
            None => return Err(lease.fail(Failure::ConnectionTerminated)),
            Some(head) => request = Request::from_parts(head, Upload::default()),
        }
        let reopened = Box::pin(Origin::reopen(lease, tls)).await;
        *origin = reopened.map_err(|failure| lease.fail(failure))?;
    }
}

fn cut(lease: Lease, reason: CloseReason) -> Break {
    lease.close(reason);
    Break::Cut(reason)
}

fn is_bad_chunk(error: &hyper::Error) -> bool {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    let kind = causes.find_map(|cause| cause.downcast_ref().map(io::Error::kind));
    matches!(kind, Some(io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput))
}
