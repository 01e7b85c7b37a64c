//! A response's body on its way to the client.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::oneshot;

pub struct Download {
    body: Incoming,
    broke: Option<oneshot::Sender<()>>,
}

impl Download {
    /// The future ends when the client is done with the body, and says if the origin broke off.
    pub fn new(body: Incoming) -> (Self, impl Future<Output = bool>) {
        let (broke, has_broken) = oneshot::channel();
        (Self { body, broke: Some(broke) }, async { has_broken.await.is_ok() })
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(broke) = self.broke.take_if(|_| matches!(frame, Some(Err(_)))) {
            let _ = broke.send(());
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
