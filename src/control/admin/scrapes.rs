//! Renders `/metrics` on a blocking thread, one render at a time, and bounds the memory that
//! responses hold while their clients do not read them.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Weak};

use axum::body::Body;
use bytes::Bytes;
use futures_util::stream;
use parking_lot::Mutex;

use super::coalesced::Coalesced;
use crate::telemetry::Metrics;

/// The most text that is kept for unfinished responses, besides the newest render.
const MAX_RETAINED_LEN: usize = 64 * 1024 * 1024;
const CHUNK_LEN: usize = 64 * 1024;

#[derive(Default)]
pub struct Scrapes {
    renderer: Coalesced<Result<Arc<Render>, String>>,
    /// The newest render comes first.
    retained: Arc<Mutex<VecDeque<Weak<Render>>>>,
}

struct Render {
    length: usize,
    /// This is emptied to free the memory, which makes the responses that still need it fail.
    text: Mutex<Vec<u8>>,
}

impl Scrapes {
    /// Returns the length of the metrics' text, and a body that sends it.
    pub(super) async fn render(&self, metrics: Arc<Metrics>) -> Result<(usize, Body), String> {
        let retained = self.retained.clone();
        let work = move || {
            let text = metrics.render().map_err(|error| error.to_string())?;
            Ok(retain(&mut retained.lock(), text.into(), MAX_RETAINED_LEN))
        };
        let render = self.renderer.run(work).await?;
        let length = render.length;
        let chunks = (0..length).step_by(CHUNK_LEN).map(move |start| render.chunk(start));
        Ok((length, Body::from_stream(stream::iter(chunks))))
    }
}

impl Render {
    /// Returns a copy, because a shared slice would keep the whole text in memory.
    fn chunk(&self, start: usize) -> io::Result<Bytes> {
        let text = self.text.lock();
        let chunk = text.get(start..self.length.min(start + CHUNK_LEN));
        chunk.map(Bytes::copy_from_slice).ok_or_else(|| io::ErrorKind::TimedOut.into())
    }
}

/// Adds a render, and frees the oldest of the others that together exceed `max_len`.
fn retain(retained: &mut VecDeque<Weak<Render>>, text: Vec<u8>, max_len: usize) -> Arc<Render> {
    let mut total = 0;
    retained.retain(|render| {
        let Some(render) = render.upgrade() else { return false };
        total += render.length;
        if total > max_len {
            *render.text.lock() = Vec::new();
        }
        total <= max_len
    });
    let render = Arc::new(Render { length: text.len(), text: Mutex::new(text) });
    retained.push_front(Arc::downgrade(&render));
    render
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_unfinished_responses_lose_their_text() {
        let mut retained = VecDeque::new();
        let renders = [(); 5].map(|()| retain(&mut retained, vec![b'x'; 10], 25));
        assert_eq!(renders.map(|render| render.chunk(0).is_ok()), [false, false, true, true, true]);
    }
}
