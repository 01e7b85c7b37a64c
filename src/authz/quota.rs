//! What one sandbox has used of its profile's limits. Time is an argument.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::capacity::Tally;
use super::sandbox::Sandbox;
use crate::model::Limit;
use crate::policy::{Limits, Quota};

/// Uses that fall within this fraction of a period are booked together, which bounds a window.
const STEPS: u32 = 64;

#[derive(Default)]
pub struct Usage {
    connections: AtomicU64,
    pub(super) open: Tally,
    pub requests: Mutex<Window>,
    pub upload: Mutex<Window>,
}

/// One of a sandbox's connections, for as long as this is held.
pub struct QuotaGuard(Arc<Sandbox>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LimitExceeded {
    pub limit: Limit,
    /// When there will be room again, if time alone makes it.
    pub retry_after: Option<Duration>,
}

/// A sliding window. Unlike a token bucket, it lets no period hold more than the quota.
#[derive(Default)]
pub struct Window {
    /// Each amount, and when it stops counting. The oldest first.
    uses: VecDeque<(Instant, u64)>,
    total: u64,
}

impl QuotaGuard {
    pub fn take(sandbox: &Arc<Sandbox>, limits: &Limits) -> Result<Self, LimitExceeded> {
        let one_more = |open| limits.connections.is_none_or(|most| open < most).then_some(open + 1);
        match sandbox.usage.connections.fetch_update(Relaxed, Relaxed, one_more) {
            Ok(_) => Ok(Self(sandbox.clone())),
            Err(_) => Err(LimitExceeded { limit: Limit::Connections, retry_after: None }),
        }
    }
}

impl Drop for QuotaGuard {
    fn drop(&mut self) {
        self.0.usage.connections.fetch_sub(1, Relaxed);
    }
}

impl Usage {
    /// Books one request, if there is room for it and for a byte of it.
    pub fn book_request(&self, limits: &Limits, now: Instant) -> Result<(), LimitExceeded> {
        if let Some(quota) = limits.upload {
            self.upload.lock().require_room(quota, Limit::Upload, now)?;
        }
        if let Some(quota) = limits.rate {
            let mut requests = self.requests.lock();
            requests.require_room(quota, Limit::Rate, now)?;
            requests.book(quota, 1, now);
        }
        Ok(())
    }

    /// Whether forgetting the sandbox would hand it back some of a quota.
    pub fn is_owing(&self, now: Instant) -> bool {
        let counts = |window: &Mutex<Window>| window.lock().uses.back().is_some_and(|u| now < u.0);
        counts(&self.upload) || counts(&self.requests)
    }
}

impl Window {
    pub fn room(&mut self, quota: Quota, now: Instant) -> u64 {
        while let Some(&(_, amount)) = self.uses.front().filter(|(until, _)| *until <= now) {
            self.total -= amount;
            self.uses.pop_front();
        }
        quota.amount.saturating_sub(self.total)
    }

    pub fn book(&mut self, quota: Quota, amount: u64, now: Instant) {
        self.total += amount;
        let until = now + quota.period;
        match self.uses.back_mut() {
            Some((last, booked)) if until <= *last => *booked += amount,
            _ => self.uses.push_back((until + quota.period / STEPS, amount)),
        }
    }

    pub fn take_back_one(&mut self) {
        if let Some((_, booked @ 1..)) = self.uses.back_mut() {
            (*booked, self.total) = (*booked - 1, self.total - 1);
        }
    }

    pub fn excess(&self, limit: Limit, now: Instant) -> LimitExceeded {
        let retry_after = self.uses.front().map(|(until, _)| until.saturating_duration_since(now));
        LimitExceeded { limit, retry_after }
    }

    fn require_room(
        &mut self,
        quota: Quota,
        limit: Limit,
        now: Instant,
    ) -> Result<(), LimitExceeded> {
        if self.room(quota, now) > 0 { Ok(()) } else { Err(self.excess(limit, now)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_period_holds_more_than_the_quota_and_a_greedy_client_gets_nearly_all_of_it() {
        let quota = Quota { amount: 1000, period: Duration::from_secs(1) };
        let (mut window, start, mut random) =
            (Window::default(), Instant::now(), fastrand::Rng::with_seed(4));
        let granted: Vec<u64> = (0..20_000)
            .map(|millisecond| {
                let now = start + Duration::from_millis(millisecond);
                let amount = window.room(quota, now).min(random.u64(..8));
                window.book(quota, amount, now);
                assert!(window.uses.len() <= STEPS as usize + 2);
                amount
            })
            .collect();
        assert!(granted.windows(1000).all(|second| second.iter().sum::<u64>() <= quota.amount));
        assert!(granted.iter().sum::<u64>() > 19_000);
    }
}
