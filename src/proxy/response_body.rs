//! A response's body on its way to the client.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::oneshot;

use crate::wire::mask::Mask;

type Polled = Poll<Option<Result<Frame<Bytes>, Box<dyn std::error::Error + Send + Sync>>>>;

#[derive(Default)]
pub struct ResponseBody {
    /// Sent before anything more is read.
    next: Option<Frame<Bytes>>,
    body: Option<Incoming>,
    mask: Option<Box<Mask>>,
    broke: Option<oneshot::Sender<()>>,
}

impl ResponseBody {
    /// The future ends when the client is done with the body, and says if the origin broke off.
    /// Dropping it breaks the body off.
    pub fn new(body: Incoming, mask: Option<Box<Mask>>) -> (Self, impl Future<Output = bool>) {
        let (broke, has_broken) = oneshot::channel();
        (Self { next: None, body: Some(body), mask, broke: Some(broke) }, async {
            has_broken.await.is_ok()
        })
    }

    /// The proxy's own words.
    pub fn of(text: String) -> Self {
        Self { next: (!text.is_empty()).then(|| Frame::data(text.into())), ..Self::default() }
    }

    fn masked(&mut self, frame: Option<Frame<Bytes>>) -> Option<Frame<Bytes>> {
        let Some(mask) = &mut self.mask else { return frame };
        let (mut held, is_over) = match frame.map(Frame::into_data) {
            Some(Ok(data)) => (mask.feed(data), self.body.as_ref().is_none_or(Body::is_end_stream)),
            Some(Err(mut trailers)) => {
                trailers
                    .trailers_mut()
                    .into_iter()
                    .for_each(|fields| mask.apply_to_headers(fields));
                self.next = Some(trailers);
                (Bytes::new(), true)
            }
            None => (Bytes::new(), true),
        };
        if is_over {
            held = [held, mask.finish()].concat().into();
            self.body = None;
        }
        if held.is_empty() && is_over { self.next.take() } else { Some(Frame::data(held)) }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        if self.broke.as_mut().is_some_and(|broke| broke.poll_closed(cx).is_ready()) {
            return Poll::Ready(Some(Err("the exchange has ended".into())));
        }
        let this = &mut *self;
        while let (None, Some(body)) = (&this.next, &mut this.body) {
            let frame = ready!(Pin::new(body).poll_frame(cx)).transpose().inspect_err(|_| {
                let _ = this.broke.take().map(|broke| broke.send(()));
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
