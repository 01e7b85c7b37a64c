//! A request's body on its way from the client to the origin.
//!
//! It streams the client's body, passes `Expect: 100-continue` through, and can be aborted.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Version};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::{Notify, oneshot};

use crate::wire::headers;

/// How long a body waits for `100 Continue`, which some origins never send.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct RequestBody {
    body: Option<Incoming>,
    continue_signal: Option<Arc<Notify>>,
    continue_wait: Option<BoxFuture<'static, ()>>,
    /// hyper sends an HTTP/2 body from a separate task, which must stop when the request is aborted.
    abort: Option<oneshot::Sender<()>>,
}

impl RequestBody {
    /// hyper sends `100 Continue` to the client when the body is first read. The first read therefore
    /// waits until the origin has sent it (RFC 9110 §10.1.1).
    pub fn wrap(request: Request<Incoming>) -> Request<Self> {
        let mut request = request.map(|body| Self { body: Some(body), ..Self::default() });
        if request.version() != Version::HTTP_2 && headers::expects_continue(request.headers()) {
            let received = Arc::new(Notify::new());
            request.body_mut().continue_signal = Some(received.clone());
            request.body_mut().continue_wait = Some(Box::pin(async move {
                let _ = tokio::time::timeout(CONTINUE_TIMEOUT, received.notified()).await;
            }));
        }
        request
    }

    /// Returns what to notify when the origin sends `100 Continue`, if the body waits for that.
    pub(super) fn continue_signal(&self) -> Option<Arc<Notify>> {
        self.continue_signal.clone()
    }

    /// Returns a future that is ready once the body has been sent. Dropping it aborts the body.
    pub fn abort_handle(&mut self) -> oneshot::Receiver<()> {
        let (abort, handle) = oneshot::channel();
        self.abort = Some(abort);
        handle
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        if self.abort.as_mut().is_some_and(|abort| abort.poll_closed(cx).is_ready()) {
            return Poll::Ready(Some(Err("the request was aborted".into())));
        }
        if let Some(continue_wait) = &mut self.continue_wait {
            ready!(continue_wait.as_mut().poll(cx));
            self.continue_wait = None;
        }
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let mut frame = ready!(Pin::new(body).poll_frame(cx));
        if let Some(trailers) = frame.as_mut().and_then(|frame| frame.as_mut().ok()?.trailers_mut())
        {
            headers::remove_hop_by_hop(trailers);
        }
        Poll::Ready(frame.map(|frame| Ok(frame?)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}
