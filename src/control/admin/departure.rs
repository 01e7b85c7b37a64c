//! What the admin listener and a proxy that is stopping tell each other.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Notify;

/// For the metrics to leave the process once they are rendered.
const DELIVERY_TIME: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Departure {
    has_begun: AtomicBool,
    scraped: Notify,
}

impl Departure {
    /// Makes the proxy unready, though it may go on serving.
    pub fn begin(&self) {
        self.has_begun.store(true, Relaxed);
    }

    /// Waits for a scrape that begins after now, and so misses no count.
    pub async fn next_scrape(&self) {
        self.scraped.notified().await;
        tokio::time::sleep(DELIVERY_TIME).await;
    }

    pub(super) fn has_begun(&self) -> bool {
        self.has_begun.load(Relaxed)
    }

    pub(super) fn note_scrape(&self) {
        self.scraped.notify_waiters();
    }
}
