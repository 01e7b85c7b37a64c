//! An HTTP/1.1 connection to an origin.
//!
//! It has no task of its own. It makes progress only while its owner calls `drive`, so dropping it
//! stops all traffic at once.

use std::future::poll_fn;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::client::conn::http1::{Builder, Connection, SendRequest};
use hyper_util::rt::TokioIo;

use super::request_body::RequestBody;
use super::stream::Stream;
use crate::wake_filter::WakeFilter;

pub const MAX_RESPONSE_HEAD_LEN: usize = 128 * 1024;

type Io = TokioIo<Box<dyn Stream>>;

pub struct Http1 {
    pub sender: SendRequest<RequestBody>,
    connection: Option<Box<Connection<Io, RequestBody>>>,
    wake_filter: WakeFilter,
    /// The stream and the bytes read past the last response, once hyper has released them.
    released: Option<(Box<dyn Stream>, Bytes)>,
}

impl Http1 {
    pub async fn handshake(stream: Box<dyn Stream>) -> hyper::Result<Self> {
        let mut builder = Builder::new();
        builder
            .preserve_header_case(true)
            .title_case_headers(true)
            .max_buf_size(MAX_RESPONSE_HEAD_LEN);
        let (sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
        Ok(Self {
            sender,
            connection: Some(Box::new(connection)),
            wake_filter: WakeFilter::new(),
            released: None,
        })
    }

    pub async fn finish_upload(&mut self) {
        poll_fn(|cx| {
            self.drive(cx);
            self.sender.poll_ready(cx).map(drop)
        })
        .await;
    }

    pub async fn into_upgraded(mut self) -> Option<(Box<dyn Stream>, Bytes)> {
        poll_fn(|cx| {
            self.drive(cx);
            if self.connection.is_some() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
        self.released
    }

    /// Errors are not returned here, because hyper reports them through the response or its body.
    pub fn drive(&mut self, cx: &mut Context<'_>) {
        let has_ended = |open: &mut Box<Connection<_, _>>| {
            self.wake_filter.poll(cx, |cx| open.poll_without_shutdown(cx)).is_ready()
        };
        if let Some(ended) = self.connection.take_if(has_ended) {
            let parts = ended.into_parts();
            self.released = Some((parts.io.into_inner(), parts.read_buf));
        }
    }
}
