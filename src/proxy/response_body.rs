//! A response's body on its way to the client.
//!
//! It streams the origin's body, decoded and masked if the host has secrets, or holds a text of the
//! proxy's own.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::oneshot;
use tokio::task::coop;

use crate::model::Failure;
use crate::wire::body_decoder::{BodyDecoder, remove_checksums};
use crate::wire::decompress::Undecodable;
use crate::wire::mask::Mask;

/// tokio gives a task 128 units at a time, so it yields after decoding about 256 KiB.
const BYTES_PER_BUDGET_UNIT: usize = 2048;

type BoxError = Box<dyn std::error::Error + Send + Sync>;
type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

#[derive(Default)]
pub struct ResponseBody {
    /// A frame to send before anything more is read from the origin.
    next: Option<Frame<Bytes>>,
    body: Option<Incoming>,
    decoder: Option<Box<BodyDecoder>>,
    mask: Option<Box<Mask>>,
    failure: Option<oneshot::Sender<Failure>>,
}

impl ResponseBody {
    /// Returns the body, and a future that is ready when the client has finished with it. The future
    /// returns the failure that cut the body short, if any. Dropping the future aborts the body.
    pub fn new(
        body: Incoming,
        decoder: Option<Box<BodyDecoder>>,
        mask: Option<Box<Mask>>,
    ) -> (Self, impl Future<Output = Option<Failure>>) {
        let (sender, failure) = oneshot::channel();
        let body = Self { next: None, body: Some(body), decoder, mask, failure: Some(sender) };
        (body, async { failure.await.ok() })
    }

    pub fn text(text: String) -> Self {
        Self { next: (!text.is_empty()).then(|| Frame::data(text.into())), ..Self::default() }
    }

    /// Returns the origin's next frame, after decoding. A data frame may be empty.
    fn poll_decoded(&mut self, cx: &mut Context<'_>) -> Polled {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let Some(decoder) = &mut self.decoder else {
            return Pin::new(body).poll_frame(cx).map_err(Into::into);
        };
        // A few bytes can expand without end, so each step counts against the task's time slice.
        let budget = ready!(coop::poll_proceed(cx));
        if let Some(output) = decoder.step()? {
            budget.made_progress();
            for _ in 0..output.len() / BYTES_PER_BUDGET_UNIT {
                let _ = coop::poll_proceed(cx).map(|budget| budget.made_progress());
            }
            return Poll::Ready(Some(Ok(Frame::data(output))));
        }
        drop(budget);
        let frame = ready!(Pin::new(body).poll_frame(cx)).transpose()?;
        Poll::Ready(match frame.map(Frame::into_data) {
            Some(Ok(data)) => {
                decoder.push(data);
                Some(Ok(Frame::data(Bytes::new())))
            }
            _ if !decoder.is_complete() => Some(Err(Undecodable.into())),
            Some(Err(mut trailers)) => {
                trailers.trailers_mut().into_iter().for_each(remove_checksums);
                Some(Ok(trailers))
            }
            None => None,
        })
    }

    /// Whether no more frames will come. A decoder may have output left after the origin's last.
    fn is_drained(&self) -> bool {
        self.body.as_ref().is_none_or(|body| self.decoder.is_none() && body.is_end_stream())
    }

    fn masked(&mut self, frame: Option<Frame<Bytes>>) -> Option<Frame<Bytes>> {
        let is_drained = self.is_drained();
        let Some(mask) = &mut self.mask else { return frame };
        let (mut held, is_last) = match frame.map(Frame::into_data) {
            Some(Ok(data)) => (mask.mask_chunk(data), is_drained),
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
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        if self.failure.as_mut().is_some_and(|failure| failure.poll_closed(cx).is_ready()) {
            return Poll::Ready(Some(Err("the request was aborted".into())));
        }
        while self.next.is_none() && self.body.is_some() {
            let frame = ready!(self.poll_decoded(cx)).transpose().inspect_err(|error| {
                let failure = match error.is::<Undecodable>() {
                    true => Failure::ContentCoding,
                    false => Failure::ConnectionTerminated,
                };
                let _ = self.failure.take().map(|sender| sender.send(failure));
            });
            match self.masked(frame?) {
                Some(frame) if frame.data_ref().is_some_and(Bytes::is_empty) => {}
                frame => return Poll::Ready(frame.map(Ok)),
            }
        }
        Poll::Ready(self.next.take().map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.next.is_none() && self.is_drained()
    }

    fn size_hint(&self) -> SizeHint {
        match (&self.body, &self.next) {
            (Some(_), _) if self.decoder.is_some() => SizeHint::default(),
            (Some(body), _) => body.size_hint(),
            (None, next) => SizeHint::with_exact(
                next.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len) as u64,
            ),
        }
    }
}
