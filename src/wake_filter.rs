//! Lets a task poll only those of its futures that have been woken.
//!
//! One task drives both of a request's connections and watches its lease, so that dropping the task
//! stops all traffic. Without this filter, waking any one of them would poll all three. The task
//! would also wake itself each time that it passed a head or a frame to one of hyper's connections.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

thread_local!(static IS_TASK_AWAKE: Cell<bool> = const { Cell::new(false) });

pub struct WakeFilter {
    shared: Arc<Shared>,
    waker: Waker,
}

struct Shared {
    is_woken: AtomicBool,
    task: AtomicWaker,
}

impl WakeFilter {
    pub fn new() -> Self {
        let shared = Arc::new(Shared { is_woken: true.into(), task: AtomicWaker::new() });
        Self { waker: shared.clone().into(), shared }
    }

    /// Calls `poll` the first time, and after that only if its waker has been used since.
    pub fn poll<T>(
        &self,
        cx: &Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        // The waker is registered before the flag is read, so that a wake in between is not lost.
        self.shared.task.register(cx.waker());
        if self.shared.is_woken.swap(false, Ordering::AcqRel) {
            poll(&mut Context::from_waker(&self.waker))
        } else {
            Poll::Pending
        }
    }

    /// Makes the next `poll` call its future, after a change for which the future has no waker.
    pub fn mark(&self) {
        self.shared.is_woken.store(true, Ordering::Release);
    }
}

/// Runs `action`. A filter that it wakes is only marked, so the caller must poll that filter before
/// it waits for the future. Wakes from other threads, such as for I/O, still reach the task.
pub fn without_waking_task<T>(action: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_TASK_AWAKE.set(self.0);
        }
    }
    let _restore = Restore(IS_TASK_AWAKE.replace(true));
    action()
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        if !IS_TASK_AWAKE.get() {
            self.task.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_future_is_polled_at_first_and_after_each_wake_which_reaches_the_task() {
        let (task, wake_filter) = (WakeFilter::new(), WakeFilter::new());
        let poll = || {
            let future = |cx: &mut Context<'_>| Poll::Ready(cx.waker().clone());
            wake_filter.poll(&Context::from_waker(&task.waker), future)
        };
        let was_task_woken = || task.shared.is_woken.swap(false, Ordering::Relaxed);
        was_task_woken();

        let Poll::Ready(waker) = poll() else { panic!("the first poll was skipped") };
        assert!(poll().is_pending() && !was_task_woken());
        waker.wake_by_ref();
        assert!(was_task_woken() && poll().is_ready() && poll().is_pending());

        without_waking_task(|| waker.wake_by_ref());
        assert!(!was_task_woken() && poll().is_ready() && poll().is_pending());
        without_waking_task(|| std::thread::spawn(|| waker.wake()).join().unwrap());
        assert!(was_task_woken() && poll().is_ready());
    }
}
