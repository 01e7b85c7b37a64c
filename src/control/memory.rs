//! Gives memory that has been freed back to the kernel.
#![expect(unsafe_code, reason = "no crate wraps malloc_trim")]

/// glibc keeps what a crowd of sandboxes or a large policy once needed, unless it is asked.
pub async fn release() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and touches only memory that is free.
    super::blocking(|| unsafe { libc::malloc_trim(0) }).await;
}
