//! Copies bytes both ways, and holds no buffer while they are not flowing.

mod splice;

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use rustix::net::SendFlags;
pub use splice::Pipes;
use splice::Splicer;
use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use crate::model::CloseReason;
use crate::outbound::Stream;

/// A pump goes over to splicing when a read fills this buffer.
const SCRATCH_LEN: usize = 64 * 1024;
/// A peer that has gone looks the same as one that has closed only its sending side.
const HALF_CLOSED_SILENCE: Duration = Duration::from_secs(120);
const LINGER_SILENCE: Duration = Duration::from_secs(2);
const LINGER_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Relay {
    pub up: Pump,
    pub down: Pump,
}

/// One direction of a relay.
#[derive(Default)]
pub struct Pump {
    /// Read, and not yet taken by the other side.
    pub pending: Bytes,
    splicer: Option<Box<Splicer>>,
    state: State,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Flowing,
    /// The source has ended, and the sink is being told.
    Closing,
    Closed,
    SourceBroke,
    SinkBroke,
}

impl Relay {
    /// Runs until both sides have closed, or one has broken and all that it sent is passed on.
    pub async fn run(
        &mut self,
        client: &mut impl Stream,
        origin: &mut impl Stream,
        pipes: &Pipes,
    ) -> CloseReason {
        let mut silence = None;
        poll_fn(|cx| {
            let has_moved = self.up.advance(cx, client, origin, pipes)
                | self.down.advance(cx, origin, client, pipes);
            match [self.up.state, self.down.state] {
                [State::Closed, State::Closed] => Poll::Ready(CloseReason::Done),
                states if states.contains(&State::SourceBroke) => Poll::Ready(CloseReason::Reset),
                states if states.iter().all(|state| state.is_open()) => Poll::Pending,
                states if states.iter().any(|state| state.is_open()) => {
                    let silence =
                        silence.get_or_insert_with(|| Box::pin(sleep(HALF_CLOSED_SILENCE)));
                    if has_moved {
                        silence.as_mut().reset(Instant::now() + HALF_CLOSED_SILENCE);
                    }
                    silence.as_mut().poll(cx).map(|()| CloseReason::Idle)
                }
                _ => Poll::Ready(CloseReason::Reset),
            }
        })
        .await
    }
}

impl State {
    fn is_open(self) -> bool {
        matches!(self, Self::Flowing | Self::Closing)
    }
}

impl Pump {
    /// Moves all that can be moved now, and says whether that was anything.
    pub fn advance(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut impl Stream,
        sink: &mut impl Stream,
        pipes: &Pipes,
    ) -> bool {
        let mut has_moved = false;
        while self.state.is_open()
            && let Poll::Ready(next) = self.step(cx, source, sink, pipes)
        {
            (self.state, has_moved) = (next.unwrap_or(State::SinkBroke), true);
        }
        has_moved
    }

    /// Whether the origin or the client is gone in a way that nothing more can follow.
    pub fn has_broken(&self) -> bool {
        matches!(self.state, State::SourceBroke | State::SinkBroke)
    }

    /// The next state, or the sink's error.
    fn step(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut impl Stream,
        sink: &mut impl Stream,
        pipes: &Pipes,
    ) -> Poll<io::Result<State>> {
        let can_splice = source.bare().is_some() && sink.bare().is_some();
        let mut sink = Pin::new(sink);
        if self.state == State::Closing {
            // A peer that has closed altogether makes this fail, and that is no reset.
            return sink.poll_shutdown(cx).map(|_| Ok(State::Closed));
        }
        while !self.pending.is_empty() {
            match ready!(sink.as_mut().poll_write(cx, &self.pending))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.pending.advance(count),
            }
        }
        // An empty view would still keep its allocation.
        self.pending = Bytes::new();
        ready!(sink.as_mut().poll_flush(cx))?;
        if let (Some(splicer), Some(source), Some(sink)) =
            (&mut self.splicer, source.bare(), sink.bare())
        {
            ready!(splicer.poll_empty(cx, sink))?;
            match ready!(splicer.poll_fill(cx, source)) {
                Ok(0) => self.splicer = None,
                Ok(_) => return Poll::Ready(Ok(State::Flowing)),
                Err(_) => return Poll::Ready(Ok(State::SourceBroke)),
            }
        }
        let forwarded = poll_chunk(cx, source, |cx, chunk| {
            if chunk.is_empty() {
                return Ok(State::Closing);
            }
            let taken = match sink.poll_write(cx, chunk) {
                Poll::Ready(result) => result?,
                Poll::Pending => 0,
            };
            self.pending = Bytes::copy_from_slice(&chunk[taken..]);
            if can_splice && chunk.len() == SCRATCH_LEN {
                self.splicer = pipes.splicer().map(Box::new);
            }
            Ok(State::Flowing)
        });
        forwarded.map(|read| read.unwrap_or(Ok(State::SourceBroke)))
    }
}

/// Reads into a buffer that all the connections of a thread share. An empty chunk is the end.
pub fn poll_chunk<T>(
    cx: &mut Context<'_>,
    source: &mut (impl AsyncRead + Unpin),
    take: impl FnOnce(&mut Context<'_>, &[u8]) -> T,
) -> Poll<io::Result<T>> {
    thread_local!(static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; SCRATCH_LEN].into()));
    SCRATCH.with_borrow_mut(|scratch| {
        let mut buffer = ReadBuf::new(scratch);
        ready!(Pin::new(source).poll_read(cx, &mut buffer))?;
        Poll::Ready(Ok(take(cx, buffer.filled())))
    })
}

/// Sends last words, and discards what the client still sends. Closing with bytes unread would
/// reset the connection, and could take those words with it (RFC 9112 §9.6).
pub async fn linger(mut client: impl Stream, last_words: &[u8]) {
    let farewell = async {
        client.write_all(last_words).await?;
        client.shutdown().await?;
        loop {
            let is_end = poll_fn(|cx| poll_chunk(cx, &mut client, |_, chunk| chunk.is_empty()));
            if timeout(LINGER_SILENCE, is_end).await?? {
                return io::Result::Ok(());
            }
        }
    };
    let _ = timeout(LINGER_LIMIT, farewell).await;
}

/// Closes with a reset, so that what was cut short does not look complete.
pub fn abort(client: TcpStream) {
    let _ = socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO));
}

/// Sends last words in the same segment as the end of the stream, and closes. They are out before
/// any reset that unread bytes may cause, but a client that is still sending needs `linger`.
pub fn dismiss(client: TcpStream, last_words: &[u8]) {
    let _ = rustix::net::send(&client, last_words, SendFlags::MORE | SendFlags::NOSIGNAL);
    let _ = rustix::net::shutdown(&client, rustix::net::Shutdown::Write);
}

#[cfg(test)]
mod tests;
