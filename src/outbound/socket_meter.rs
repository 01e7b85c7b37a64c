//! Counts the bytes on one socket to an origin, and bounds the kernel memory that they can pin.
//!
//! When a reader stops, data collects in the kernel on both sides of the proxy: in the receive buffer
//! of the socket that we read, and in the send buffer of the one that we write. Linux lets those grow
//! to tens of megabytes. So we cap the receive buffer and the unsent data of each socket. While a
//! transfer is backed up, we also charge what it can pin to its sandbox's budget.
//!
//! The caps on the client's socket are in `proxy::client_socket`.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Instant;

use parking_lot::Mutex;
use rustix::io::ioctl_fionread;
use socket2::SockRef;
use tokio::net::TcpStream;

use super::receive_buffer;
use crate::authz::{LARGE_WINDOW_PERIOD, TrafficMeter};

const KIB: u32 = 1024;

/// The most data that waits in a send buffer. Data in flight is not limited, so speed is unaffected.
pub const MAX_UNSENT: u32 = 128 * KIB;

/// A spliced download with a large buffer may queue more, which saves wake-ups and so CPU time.
const MAX_UNSENT_WHEN_LARGE: u32 = 1024 * KIB;

/// What a backed-up transfer can pin, including the kernel's overhead and, if it is large, a pipe.
const LARGE_DOWNLOAD_COST: u32 = 4096 * KIB;
const SMALL_DOWNLOAD_COST: u32 = 384 * KIB;
const UPLOAD_COST: u32 = 768 * KIB;

/// Nothing is charged until a socket has carried this much, so small exchanges stay cheap.
const FREE_BYTES: u32 = 8 * KIB;
/// The size of a download's receive buffer is chosen again after this much.
const RESIZE_INTERVAL: u32 = 64 * KIB;

/// The fields are mutable through `&self` only because `splice` reaches this through a shared reference.
pub struct SocketMeter {
    traffic: Arc<TrafficMeter>,
    download: Transfer,
    upload: Transfer,
    buffer: Mutex<Buffer>,
}

/// The receive buffer of the origin's socket.
#[derive(Clone, Copy)]
enum Buffer {
    /// The kernel's initial buffer, which is no larger than the small one.
    Initial,
    Small,
    /// A sandbox's first few active downloads have this, unless many of its transfers are backed up.
    Large {
        granted: Instant,
    },
    /// The buffer is still large, because the origin may send this much under its earlier window.
    Shrinking {
        bytes_left: u32,
    },
    /// The buffer is small now, but still holds this much from when it was large.
    Overfull {
        queued: u32,
    },
}

#[derive(Default)]
struct Transfer {
    /// The bytes so far. It wraps around, which only repeats the start.
    bytes: AtomicU32,
    /// What is charged to the sandbox now.
    charge: AtomicU32,
}

impl SocketMeter {
    pub fn new(traffic: Arc<TrafficMeter>) -> Self {
        Self {
            traffic,
            download: Transfer::default(),
            upload: Transfer::default(),
            buffer: Mutex::new(Buffer::Initial),
        }
    }

    /// Counts a read. Until a read finds the socket empty, the download counts as backed up.
    pub fn count_read(&self, socket: &TcpStream, count: usize) -> io::Result<()> {
        self.traffic.count_down(count);
        let before = self.download.bytes.fetch_add(count as u32, Relaxed);
        let total = before.wrapping_add(count as u32);
        let mut buffer = self.buffer.lock();
        if before / RESIZE_INTERVAL != total / RESIZE_INTERVAL {
            *buffer = self.resize(socket, *buffer, RESIZE_INTERVAL.max(count as u32));
        }
        match *buffer {
            // An idle socket is charged nothing, so a whole pool of them can have large buffers.
            // Those that wake while much is backed up already get a small one at once.
            Buffer::Large { .. } | Buffer::Shrinking { .. }
                if self.download.charge.load(Relaxed) == 0 && self.traffic.backlog().is_high() =>
            {
                receive_buffer::make_small(socket);
                *buffer = Buffer::Overfull { queued: ioctl_fionread(socket).unwrap_or(0) as u32 };
            }
            Buffer::Overfull { queued } => {
                *buffer = match queued.saturating_sub(count as u32) {
                    0 => Buffer::Small,
                    queued => Buffer::Overfull { queued },
                };
            }
            _ => {}
        }
        let cost = match *buffer {
            _ if count == 0 || total < FREE_BYTES => 0,
            Buffer::Initial | Buffer::Small => SMALL_DOWNLOAD_COST,
            Buffer::Overfull { queued } => SMALL_DOWNLOAD_COST.max(queued),
            Buffer::Large { .. } | Buffer::Shrinking { .. } => LARGE_DOWNLOAD_COST,
        };
        self.charge(&self.download, cost)
    }

    fn resize(&self, socket: &TcpStream, buffer: Buffer, bytes_read: u32) -> Buffer {
        if matches!(buffer, Buffer::Large { granted } if granted.elapsed() < LARGE_WINDOW_PERIOD) {
            return buffer;
        }
        if self.traffic.backlog().try_grant_large_window() {
            receive_buffer::make_large(socket);
            return Buffer::Large { granted: Instant::now() };
        }
        let bytes_left = match buffer {
            Buffer::Small | Buffer::Overfull { .. } => return buffer,
            Buffer::Initial => 0,
            Buffer::Large { .. } => receive_buffer::LARGE,
            Buffer::Shrinking { bytes_left } => bytes_left.saturating_sub(bytes_read),
        };
        if bytes_left == 0 {
            receive_buffer::make_small(socket);
            return Buffer::Small;
        }
        receive_buffer::offer_small_window(socket);
        Buffer::Shrinking { bytes_left }
    }

    pub fn note_empty(&self) {
        let _ = self.charge(&self.download, 0);
    }

    /// Caps the unsent data before the first large write. A tunnel splices only after such a write.
    pub fn prepare_write(&self, socket: &TcpStream, wanted: usize) {
        let before = self.upload.bytes.load(Relaxed);
        if before < FREE_BYTES && before as usize + wanted >= FREE_BYTES as usize {
            let _ = SockRef::from(socket).set_tcp_notsent_lowat(MAX_UNSENT);
        }
    }

    /// Calls `write` with how many of the `wanted` bytes may be sent. If it would block, the upload
    /// counts as backed up until the next write.
    pub fn write(
        &self,
        wanted: usize,
        write: impl FnOnce(usize) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let written = self.traffic.upload(wanted, write)?;
        match written {
            Poll::Ready(count) => {
                self.upload.bytes.fetch_add(count as u32, Relaxed);
                self.charge(&self.upload, 0)?;
            }
            Poll::Pending => self.charge(&self.upload, UPLOAD_COST)?,
        }
        written.map(Ok)
    }

    /// Returns how much of this download may wait in the client's send buffer.
    pub fn max_unsent_to_client(&self) -> u32 {
        match *self.buffer.lock() {
            Buffer::Large { .. } => MAX_UNSENT_WHEN_LARGE,
            _ => MAX_UNSENT,
        }
    }

    /// Returns whether the tunnel may take a pipe. One sandbox must not hold all of them.
    pub fn may_splice(&self) -> bool {
        self.traffic.backlog().may_splice()
    }

    fn charge(&self, transfer: &Transfer, cost: u32) -> io::Result<()> {
        let previous = transfer.charge.load(Relaxed);
        if previous == cost {
            return Ok(());
        }
        transfer.charge.store(cost, Relaxed);
        self.traffic.replace_memory_charge(previous, cost)
    }
}

impl Drop for SocketMeter {
    fn drop(&mut self) {
        self.note_empty();
        let _ = self.charge(&self.upload, 0);
    }
}
