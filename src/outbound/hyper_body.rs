//! The bodies of an HTTP/1.1 message as hyper takes and gives them, for a client or an origin.
//!
//! hyper's connections have no task of their own here. Their owner polls them after each change, so
//! a change made here need not wake it, and dropping the owner stops all traffic at once.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use hyper::body::{Body, Incoming};
use parking_lot::Mutex;

use super::body_stream::{Frame, StreamError, WriteQueue};
use crate::wake_filter::without_waking_task;

/// Queues the body that a connection is sending. It serves one message after another.
#[derive(Clone, Default)]
pub struct BodyWriter(Arc<Mutex<Queued>>);

#[derive(Default)]
struct Queued {
    data: WriteQueue,
    end: Option<Frame>,
    /// Whether hyper still holds the body. It drops it once it has buffered all that it will send.
    is_open: bool,
}

/// The body that hyper reads from a `BodyWriter`.
pub struct OutgoingBody {
    writer: BodyWriter,
    is_empty: bool,
}

/// The body that a connection is receiving, until its end has been read.
#[derive(Default)]
pub struct BodyReader(Option<Incoming>);

impl BodyWriter {
    pub fn open(&self, has_body: bool) -> OutgoingBody {
        self.0.lock().is_open = true;
        OutgoingBody { writer: self.clone(), is_empty: !has_body }
    }

    pub fn is_open(&self) -> bool {
        self.0.lock().is_open
    }

    pub fn push(&self, frame: Frame) {
        let mut queued = self.0.lock();
        match frame {
            _ if !queued.is_open => {}
            Frame::Data(data) => queued.data.push(data),
            end => queued.end = Some(end),
        }
    }

    pub fn is_full(&self) -> bool {
        self.0.lock().data.is_full()
    }

    /// Returns whether hyper has taken everything that was pushed.
    pub fn is_drained(&self) -> bool {
        let queued = self.0.lock();
        queued.data.len() == 0 && queued.end.is_none()
    }
}

impl Body for OutgoingBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<hyper::body::Frame<Bytes>, Infallible>>> {
        let mut queued = self.writer.0.lock();
        match queued.data.pop(usize::MAX).map(Frame::Data).or_else(|| queued.end.take()) {
            Some(Frame::Data(data)) => Poll::Ready(Some(Ok(hyper::body::Frame::data(data)))),
            Some(Frame::End(trailers)) => {
                Poll::Ready(trailers.map(|trailers| Ok(hyper::body::Frame::trailers(*trailers))))
            }
            None => Poll::Pending,
        }
    }

    fn is_end_stream(&self) -> bool {
        self.is_empty
    }
}

impl Drop for OutgoingBody {
    fn drop(&mut self) {
        let mut queued = self.writer.0.lock();
        while queued.data.pop(usize::MAX).is_some() {}
        (queued.end, queued.is_open) = (None, false);
    }
}

impl BodyReader {
    pub fn new(body: Incoming) -> Self {
        Self(Some(body))
    }

    pub fn is_finished(&self) -> bool {
        self.0.as_ref().is_none_or(Incoming::is_end_stream)
    }

    /// `drive` polls the connection. It is called only if no frame is waiting, so hyper reads no
    /// further ahead than it is asked to.
    pub fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        drive: impl FnOnce(&mut Context<'_>),
    ) -> Poll<Result<Frame, StreamError>> {
        let Some(body) = self.0.as_mut().filter(|body| !body.is_end_stream()) else {
            return Poll::Ready(Ok(Frame::End(None)));
        };
        let mut take =
            |cx: &mut Context<'_>| without_waking_task(|| Pin::new(&mut *body).poll_frame(cx));
        // With the task's waker here, the frame that `drive` delivers would wake the task again.
        let mut polled = take(&mut Context::from_waker(Waker::noop()));
        if polled.is_pending() {
            drive(cx);
            polled = take(cx);
        }
        let trailers = match ready!(polled).transpose()?.map(hyper::body::Frame::into_data) {
            Some(Ok(data)) => return Poll::Ready(Ok(Frame::Data(data))),
            Some(Err(trailers)) => trailers.into_trailers().ok(),
            None => None,
        };
        self.0 = None;
        Poll::Ready(Ok(Frame::End(trailers.map(Box::new))))
    }
}
