//! Lets a task poll only those of its parts that have been woken.
//!
//! One task drives both of a request's connections and watches its lease, so that dropping it
//! stops every byte. Without this, each wake of one part would cost a poll of all.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

pub struct WakeFilter {
    wire: Arc<Wire>,
    waker: Waker,
}

struct Wire {
    has_rung: AtomicBool,
    task: AtomicWaker,
}

impl WakeFilter {
    pub fn new() -> Self {
        let wire = Arc::new(Wire { has_rung: true.into(), task: AtomicWaker::new() });
        Self { waker: wire.clone().into(), wire }
    }

    /// Polls the part the first time, and after that whenever it has been woken since.
    pub fn poll<T>(
        &self,
        cx: &Context<'_>,
        part: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        // Before the flag is read, so that a wake in between is not lost.
        self.wire.task.register(cx.waker());
        if self.wire.has_rung.swap(false, Ordering::AcqRel) {
            part(&mut Context::from_waker(&self.waker))
        } else {
            Poll::Pending
        }
    }
}

impl Wake for Wire {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.has_rung.store(true, Ordering::Release);
        self.task.wake();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_is_polled_at_first_and_after_each_wake_which_reaches_the_task() {
        let (task, wake_filter) = (WakeFilter::new(), WakeFilter::new());
        let poll = || {
            let part = |cx: &mut Context<'_>| Poll::Ready(cx.waker().clone());
            wake_filter.poll(&Context::from_waker(&task.waker), part)
        };
        let was_task_woken = || task.wire.has_rung.swap(false, Ordering::Relaxed);
        was_task_woken();

        let Poll::Ready(waker) = poll() else { panic!("the first poll was skipped") };
        assert!(poll().is_pending() && !was_task_woken());
        waker.wake();
        assert!(was_task_woken() && poll().is_ready() && poll().is_pending());
    }
}
