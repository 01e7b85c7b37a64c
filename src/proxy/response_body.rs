//! A response's body on its way to the client.
//!
//! It streams the origin's body with secrets masked, or holds a text of the proxy's own.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::oneshot;

use crate::wire::mask::Mask;

type Polled = Poll<Option<Result<Frame<Bytes>, Box<dyn std::error::Error + Send + Sync>>>>;

#[derive(Default)]
pub struct ResponseBody {
    /// A frame to send before anything more is read from the origin.
    next: Option<Frame<Bytes>>,
    body: Option<Incoming>,
    mask: Option<Box<Mask>>,
    truncated: Option<oneshot::Sender<()>>,
}

impl ResponseBody {
    /// Returns the body, and a future that is ready when the client has finished with it. The future
    /// returns true if the origin's body was truncated. Dropping the future aborts the body.
    pub fn new(body: Incoming, mask: Option<Box<Mask>>) -> (Self, impl Future<Output = bool>) {
        let (truncated, is_truncated) = oneshot::channel();
        (Self { next: None, body: Some(body), mask, truncated: Some(truncated) }, async {
            is_truncated.await.is_ok()
        })
    }

    pub fn text(text: String) -> Self {
        Self { next: (!text.is_empty()).then(|| Frame::data(text.into())), ..Self::default() }
    }

    fn masked(&mut self, frame: Option<Frame<Bytes>>) -> Option<Frame<Bytes>> {
        let Some(mask) = &mut self.mask else { return frame };
        let (mut held, is_last) = match frame.map(Frame::into_data) {
            Some(Ok(data)) => {
                (mask.mask_chunk(data), self.body.as_ref().is_none_or(Body::is_end_stream))
            }
            Some(Err(mut trailers)) => {
                trailers
                    .trailers_mut()
                    .into_iter()
                    .for_each(|headers| mask.apply_to_headers(headers));
                self.next = Some(trailers);
                (Bytes::new(), true)
            }
            None => (Bytes::new(), true),
        };
        if is_last {
            held = [held, mask.finish()].concat().into();
            self.body = None;
        }
        if held.is_empty() && is_last { self.next.take() } else { Some(Frame::data(held)) }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        if self.truncated.as_mut().is_some_and(|truncated| truncated.poll_closed(cx).is_ready()) {
            return Poll::Ready(Some(Err("the request was aborted".into())));
        }
        let this = &mut *self;
        while let (None, Some(body)) = (&this.next, &mut this.body) {
            let frame = ready!(Pin::new(body).poll_frame(cx)).transpose().inspect_err(|_| {
                let _ = this.truncated.take().map(|truncated| truncated.send(()));
            });
            match this.masked(frame?) {
                Some(frame) if frame.data_ref().is_some_and(Bytes::is_empty) => {}
                frame => return Poll::Ready(frame.map(Ok)),
            }
        }
        Poll::Ready(this.next.take().map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.next.is_none() && self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        match (&self.body, &self.next) {
            (Some(body), _) => body.size_hint(),
            (None, next) => SizeHint::with_exact(
                next.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len) as u64,
            ),
        }
    }
}
