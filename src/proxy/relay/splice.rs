//! Moves bytes from one socket to another through a pipe, so that they stay in the kernel.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;

use crate::outbound::RawSocket;

const PIPE_LEN: usize = 1 << 20;
/// Less than this takes fewer calls when it is copied.
const MIN_BULK_LEN: usize = 4096;
/// Bulk has short pieces too, so only so many in a row show that it is over.
const TRICKLE: u8 = 8;

/// Pipes count against an allowance that all of a user's processes share, so there are few.
pub struct Pipes {
    most: usize,
    shelf: Mutex<Weak<Shelf>>,
}

/// The pipes that are empty. They are closed when the last splicing tunnel ends.
struct Shelf {
    empty: Mutex<Vec<Pipe>>,
    unmade: AtomicUsize,
}

struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
}

/// One direction of a tunnel that carries bulk. It has a pipe only while bytes are in that.
pub struct Splicer {
    shelf: Arc<Shelf>,
    /// With how many bytes it holds.
    loaded: Option<(Pipe, usize)>,
    short_fills_in_a_row: u8,
}

impl Pipes {
    pub fn new(most: usize) -> Self {
        Self { most, shelf: Mutex::default() }
    }

    pub(super) fn splicer(&self) -> Option<Splicer> {
        let mut current = Some(&self.shelf).filter(|_| self.most > 0)?.lock();
        let shelf = current.upgrade().unwrap_or_else(|| {
            Arc::new(Shelf { empty: Mutex::default(), unmade: self.most.into() })
        });
        *current = Arc::downgrade(&shelf);
        Some(Splicer { shelf, loaded: None, short_fills_in_a_row: 0 })
    }
}

impl Shelf {
    fn take(&self) -> Option<Pipe> {
        let spare = self.empty.lock().pop();
        spare.or_else(|| {
            self.unmade.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).ok()?;
            let made = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok();
            // Past the allowance a pipe stays tiny, and copying is faster.
            let made = made.filter(|(reader, _)| fcntl_setpipe_size(reader, PIPE_LEN).is_ok());
            made.map(|(reader, writer)| Pipe { reader, writer })
        })
    }
}

impl Splicer {
    /// Takes what the source has, and says how much that was. At zero, it is for a plain read to
    /// find out why: the end of the stream, the end of the bulk, or a lack of pipes.
    pub fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        source: RawSocket<'_>,
    ) -> Poll<io::Result<usize>> {
        if self.short_fills_in_a_row == TRICKLE {
            return Poll::Ready(Ok(0));
        }
        loop {
            ready!(source.socket.poll_read_ready(cx))?;
            let Some(pipe) = self.shelf.take() else { return Poll::Ready(Ok(0)) };
            let fill = || {
                Ok(splice(
                    source.socket,
                    None,
                    &pipe.writer,
                    None,
                    PIPE_LEN,
                    SpliceFlags::NONBLOCK,
                )?)
            };
            let filled = source.socket.try_io(Interest::READABLE, fill);
            if let Ok(count @ 1..) = filled {
                source.meter.iter().for_each(|meter| meter.count_down(count));
                self.loaded = Some((pipe, count));
                self.short_fills_in_a_row =
                    if count < MIN_BULK_LEN { self.short_fills_in_a_row + 1 } else { 0 };
                return Poll::Ready(Ok(count));
            }
            self.shelf.empty.lock().push(pipe);
            if !filled.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                return Poll::Ready(filled);
            }
        }
    }

    pub fn poll_empty(
        &mut self,
        cx: &mut Context<'_>,
        sink: RawSocket<'_>,
    ) -> Poll<io::Result<()>> {
        while let Some((pipe, left @ 1..)) = &mut self.loaded {
            ready!(sink.socket.poll_write_ready(cx))?;
            let send = |most| {
                let send = || {
                    Ok(splice(&pipe.reader, None, sink.socket, None, most, SpliceFlags::NONBLOCK)?)
                };
                Poll::Ready(sink.socket.try_io(Interest::WRITABLE, send))
            };
            match ready!(sink.meter.map_or_else(|| send(*left), |meter| meter.upload(*left, send)))
            {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => *left -= sent?,
            }
        }
        if let Some((pipe, _)) = self.loaded.take() {
            self.shelf.empty.lock().push(pipe);
        }
        Poll::Ready(Ok(()))
    }
}

/// A pipe that still holds one sandbox's bytes is closed, and never handed to another.
impl Drop for Splicer {
    fn drop(&mut self) {
        self.shelf.unmade.fetch_add(self.loaded.is_some().into(), Relaxed);
    }
}
