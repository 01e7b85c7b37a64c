//! One sandbox's budget for the kernel memory that its backed-up transfers pin.
//!
//! A transfer is backed up while its receiver reads more slowly than its sender writes.
//! `outbound::socket_meter` decides what each one costs.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Together with the 32 MiB of all pipes, this makes 256 MiB. `docs/limits.md` lists the kernel memory
/// that is not charged here.
const MAX_BYTES: u64 = 224 << 20;
/// Above this, no download gets a large window, so the rest of the budget lasts for many small ones.
const LARGE_WINDOW_THRESHOLD: u64 = 64 << 20;
/// A download must ask again for its large window after this long, so that others get a turn.
pub const LARGE_WINDOW_PERIOD: Duration = Duration::from_secs(1);
const LARGE_WINDOWS_PER_PERIOD: u32 = 24;
/// Each backed-up transfer may hold a pipe, and this is half of the pipes.
const MAX_SPLICING_TRANSFERS: u32 = 16;

#[derive(Default)]
pub struct Backlog {
    bytes: AtomicU64,
    transfers: AtomicU32,
    /// The start of the current period, and the large windows that were asked for in it.
    large_windows: Mutex<Option<(Instant, u32)>>,
}

impl Backlog {
    /// Changes one transfer's charge. Returns false if it has grown, and the budget is exceeded.
    pub(super) fn replace_charge(&self, previous: u32, next: u32) -> bool {
        if previous == 0 {
            self.transfers.fetch_add(1, Relaxed);
        }
        if next == 0 {
            self.transfers.fetch_sub(1, Relaxed);
        }
        let change = u64::from(next).wrapping_sub(previous.into());
        let total = self.bytes.fetch_add(change, Relaxed).wrapping_add(change);
        next < previous || total <= MAX_BYTES
    }

    pub fn is_high(&self) -> bool {
        self.bytes.load(Relaxed) >= LARGE_WINDOW_THRESHOLD
    }

    pub fn try_grant_large_window(&self) -> bool {
        if self.is_high() {
            return false;
        }
        let mut period = self.large_windows.lock();
        period.take_if(|(start, _)| start.elapsed() >= LARGE_WINDOW_PERIOD);
        let (_, requests) = period.get_or_insert((Instant::now(), 0));
        *requests = requests.saturating_add(1);
        *requests <= LARGE_WINDOWS_PER_PERIOD
    }

    pub fn may_splice(&self) -> bool {
        self.transfers.load(Relaxed) <= MAX_SPLICING_TRANSFERS
    }
}
