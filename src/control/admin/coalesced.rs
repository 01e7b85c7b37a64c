//! Lets concurrent requests share one run of some blocking work, so that any number of them use only
//! one thread.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::Mutex;

use crate::control::blocking;

/// This holds the start time and the output of the last run, and is locked during a run.
pub struct Coalesced<T>(Arc<Mutex<Option<(Instant, T)>>>);

impl<T> Default for Coalesced<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone + Send + 'static> Coalesced<T> {
    /// Returns the output of a run that started after this call, so it is never out of date.
    pub async fn run(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let called = Instant::now();
        let mut last = self.0.clone().lock_owned().await;
        if let Some((_, output)) = last.as_ref().filter(|(started, _)| *started > called) {
            return output.clone();
        }
        // The thread holds the lock, so a request that is cancelled does not let another run start.
        blocking(move || {
            let started = Instant::now();
            last.insert((started, work())).1.clone()
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;

    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn requests_during_a_run_share_the_next_one_even_if_the_first_was_cancelled() {
        static RUNS: AtomicUsize = AtomicUsize::new(0);
        let count_run = || RUNS.fetch_add(1, SeqCst) + 1;
        let coalesced = Coalesced::default();
        let (finish, finished) = std::sync::mpsc::channel();
        let slow = coalesced.run(move || finished.recv().map(|()| count_run()).unwrap());
        assert_eq!(slow.now_or_never(), None);
        let mut waiting: Vec<_> = (0..20).map(|_| Box::pin(coalesced.run(count_run))).collect();
        assert!(waiting.iter_mut().all(|request| request.now_or_never().is_none()));
        finish.send(()).unwrap();
        let outputs = join_all(waiting).await;
        assert!(RUNS.load(SeqCst) <= 2 && outputs.iter().all(|output| *output == outputs[0]));
        assert!(coalesced.run(count_run).await > outputs[0]);
    }
}
