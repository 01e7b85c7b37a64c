//! The threads and the memory of the process: the Tokio runtime, blocking work and the allocator.

use std::io;

use tokio::runtime::{Builder, Runtime};

/// Raises the limit on file descriptors, and builds a runtime with one thread for each core.
pub fn runtime(max_threads: usize) -> io::Result<Runtime> {
    crate::inbound::descriptors::raise_limit();
    match std::thread::available_parallelism().map_or(1, usize::from).min(max_threads) {
        // With one core, as in a sidecar, passing tasks between threads would only add overhead.
        1 => Builder::new_current_thread().enable_all().build(),
        threads => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    }
}

/// Runs blocking work on another thread, so that it does not delay traffic.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(output) => output,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop the calling task too.
        Err(_cancelled) => std::future::pending().await,
    }
}

/// Returns freed memory to the kernel. Otherwise glibc keeps all that the process needed at its
/// peak, such as for a large policy or for many sandboxes.
pub async fn release_memory() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "no crate wraps malloc_trim")]
    // SAFETY: `malloc_trim` takes no pointer, and touches only memory that is free.
    blocking(|| unsafe { libc::malloc_trim(0) }).await;
}
