//! Limits how many interim (1xx) responses an origin may send before its final response.
//!
//! hyper skips any number of them inside one poll, so an origin that never stops would keep a thread
//! busy. Past the limit, reads from the origin fail, and the client gets a 502.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use http::{Request, StatusCode};

use super::observed::{Observed, ReadResult};
use super::request_body::RequestBody;
use super::stream::Stream;
use crate::wire::http2::FrameScanner;

/// In HTTP/2 the final headers of up to 100 concurrent responses are counted too, so this is more.
const MAX_INTERIM_RESPONSES: u32 = 128;

/// The interim responses on one connection since its latest request.
#[derive(Clone, Default)]
pub struct InterimCount(Arc<AtomicU32>);

impl InterimCount {
    pub fn is_exceeded(&self) -> bool {
        self.0.load(Relaxed) > MAX_INTERIM_RESPONSES
    }

    pub fn reset(&self) {
        if !self.is_exceeded() {
            self.0.store(0, Relaxed);
        }
    }

    /// Counts the interim responses to an HTTP/1.1 request, and passes `100 Continue` to its body.
    pub fn watch(&self, request: &mut Request<RequestBody>) {
        let count = self.0.clone();
        let continue_signal = request.body().continue_signal();
        hyper::ext::on_informational(request, move |response| {
            count.fetch_add(1, Relaxed);
            if let (StatusCode::CONTINUE, Some(signal)) = (response.status(), &continue_signal) {
                signal.notify_one();
            }
        });
    }

    pub fn limit_http1<S: Stream>(&self, stream: S) -> impl Stream + use<S> {
        let count = self.clone();
        Observed::new(stream, move |_, read| count.check(read))
    }

    /// The status is compressed in HTTP/2, so this counts headers that no body has followed.
    pub fn limit_http2<S: Stream>(&self, stream: S) -> impl Stream + use<S> {
        let count = self.clone();
        let mut scanner = FrameScanner::for_server_bytes();
        Observed::new(stream, move |_, read| {
            if let Poll::Ready(Ok(bytes)) = read {
                scanner.scan(bytes, |frame| {
                    if frame.is_body_or_end() {
                        count.reset();
                    } else if frame.ends_headers() {
                        count.0.fetch_add(1, Relaxed);
                    }
                });
            }
            count.check(read)
        })
    }

    fn check<'a>(&self, read: ReadResult<'a>) -> ReadResult<'a> {
        if self.is_exceeded() {
            return Poll::Ready(Err(io::Error::other("too many interim responses")));
        }
        read
    }
}
