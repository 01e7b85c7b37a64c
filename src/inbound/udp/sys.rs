//! Asks the kernel how many datagrams it has dropped at a socket.
#![expect(unsafe_code, reason = "no crate wraps SO_MEMINFO")]

use std::os::fd::{AsRawFd, BorrowedFd};

/// The position of the count in the kernel's answer, from `<linux/sock_diag.h>`.
const SK_MEMINFO_DROPS: usize = 8;

/// The count wraps around. It is `None` on a kernel that does not report it.
pub fn drop_count(socket: BorrowedFd<'_>) -> Option<u32> {
    let mut values = [0u32; SK_MEMINFO_DROPS + 1];
    let mut length = size_of_val(&values) as libc::socklen_t;
    let (fd, pointer) = (socket.as_raw_fd(), values.as_mut_ptr().cast());
    // SAFETY: the socket is open, and `pointer` points to `length` bytes that outlive the call.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, pointer, &raw mut length)
    };
    (status == 0).then_some(values[SK_MEMINFO_DROPS])
}
