//! Limits how fast the proxy handles one sandbox's DNS queries, or its blocked datagrams.
//!
//! This is a token bucket. Where it can, the proxy applies it by reading more slowly. A client that
//! waits for its answers then loses none, and the kernel drops the excess of one that does not.

use std::time::Duration;

use tokio::time::Instant;

/// The time that one token takes to come back, which gives 2,000 a second.
const TOKEN_INTERVAL: Duration = Duration::from_micros(500);
/// The time that an empty bucket takes to fill, which gives a burst of 4,000.
const REFILL_TIME: Duration = Duration::from_secs(2);

pub struct RateLimit {
    full_at: Instant,
}

impl RateLimit {
    pub fn new(now: Instant) -> Self {
        Self { full_at: now }
    }

    /// Takes tokens even if there are none. Returns how long the caller must wait to make up for it.
    pub fn take(&mut self, tokens: u32, now: Instant) -> Duration {
        self.full_at = self.full_at.max(now) + TOKEN_INTERVAL * tokens;
        self.full_at.saturating_duration_since(now + REFILL_TIME)
    }

    /// Takes tokens unless the bucket is empty.
    pub fn try_take(&mut self, tokens: u32, now: Instant) -> bool {
        let has_tokens = self.full_at < now + REFILL_TIME;
        if has_tokens {
            self.take(tokens, now);
        }
        has_tokens
    }

    pub fn is_half_empty(&self, now: Instant) -> bool {
        self.full_at > now + REFILL_TIME / 2
    }

    pub fn is_full(&self, now: Instant) -> bool {
        self.full_at <= now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_at_once_and_the_rest_at_the_rate() {
        let start = Instant::now();
        let mut limit = RateLimit::new(start);
        let mut passed_at = |now| (0..10_000).filter(|_| limit.try_take(1, now)).count();
        assert_eq!(passed_at(start), 4000);
        assert_eq!(passed_at(start + Duration::from_secs(1)), 2000);
        let later = start + Duration::from_secs(60);
        assert_eq!(passed_at(later), 4000);
        assert_eq!(limit.take(200, later), Duration::from_millis(100));
    }
}
