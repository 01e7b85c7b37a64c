//! A request's body on its way to the origin.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, StatusCode, Version};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::{Notify, oneshot};

use crate::wire::headers;

/// How long a body waits for an origin that may know nothing of `100 Continue`.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct RequestBody {
    body: Option<Incoming>,
    go_ahead: Option<BoxFuture<'static, ()>>,
    /// HTTP/2 sends a body from a task of its own, which must stop when the exchange does.
    tether: Option<oneshot::Sender<()>>,
}

impl RequestBody {
    /// hyper tells the client to continue when the body is first read, so that waits for the
    /// origin to say the same (RFC 9110 §10.1.1).
    pub fn wrap(request: Request<Incoming>) -> Request<Self> {
        let mut request = request.map(|body| Self { body: Some(body), ..Self::default() });
        if request.version() != Version::HTTP_2 && headers::expects_continue(request.headers()) {
            let signal = Arc::new(Notify::new());
            let heard = signal.clone();
            hyper::ext::on_informational(&mut request, move |response| {
                if response.status() == StatusCode::CONTINUE {
                    signal.notify_one();
                }
            });
            request.body_mut().go_ahead = Some(Box::pin(async move {
                let _ = tokio::time::timeout(CONTINUE_TIMEOUT, heard.notified()).await;
            }));
        }
        request
    }

    /// Dropping the result breaks the body off. It is ready once the body has been sent.
    pub fn tether(&mut self) -> oneshot::Receiver<()> {
        let (tether, holder) = oneshot::channel();
        self.tether = Some(tether);
        holder
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        if self.tether.as_mut().is_some_and(|tether| tether.poll_closed(cx).is_ready()) {
            return Poll::Ready(Some(Err("the exchange has ended".into())));
        }
        if let Some(go_ahead) = &mut self.go_ahead {
            ready!(go_ahead.as_mut().poll(cx));
            self.go_ahead = None;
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
