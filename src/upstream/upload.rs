//! A request's body on its way to the origin.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, StatusCode};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::Notify;

use crate::wire::fields;

/// How long a body waits for an origin that may know nothing of `100 Continue`.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Upload {
    body: Option<Incoming>,
    go_ahead: Option<BoxFuture<'static, ()>>,
}

impl Upload {
    /// hyper tells the client to continue when the body is first read, so that waits for the
    /// origin to say the same (RFC 9110 §10.1.1).
    pub fn wrap(request: Request<Incoming>) -> Request<Self> {
        let mut request = request.map(|body| Self { body: Some(body), go_ahead: None });
        if fields::expects_continue(request.headers()) {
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
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        if let Some(go_ahead) = &mut self.go_ahead {
            ready!(go_ahead.as_mut().poll(cx));
            self.go_ahead = None;
        }
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let mut frame = ready!(Pin::new(body).poll_frame(cx));
        if let Some(trailers) = frame.as_mut().and_then(|frame| frame.as_mut().ok()?.trailers_mut())
        {
            fields::remove_hop_by_hop(trailers);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}
