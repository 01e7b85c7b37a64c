//! Runs probes on threads, so that their timeouts do not add up.
//!
//! A sandbox may have a low process limit. Work for which no thread can be started runs on the
//! calling thread instead.

use std::panic::resume_unwind;
use std::thread::{self, ScopedJoinHandle};

/// Runs both functions concurrently, and returns both results.
pub fn join<A: Send, B>(first: impl Fn() -> A + Sync, second: impl FnOnce() -> B) -> (A, B) {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, &first);
        let second_result = second();
        match thread {
            Ok(thread) => (wait_for(thread), second_result),
            Err(_) => (first(), second_result),
        }
    })
}

/// Probes all items concurrently, and returns the results in the order of the items.
pub fn map<T: Sync, R: Send>(items: &[T], probe: impl Fn(&T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let probe = &probe;
        let spawn = |item| thread::Builder::new().spawn_scoped(scope, move || probe(item));
        let threads: Vec<_> = items.iter().map(spawn).collect();
        let mut results = Vec::new();
        for (thread, item) in threads.into_iter().zip(items) {
            results.push(match thread {
                Ok(thread) => wait_for(thread),
                Err(_) => probe(item),
            });
        }
        results
    })
}

fn wait_for<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}
