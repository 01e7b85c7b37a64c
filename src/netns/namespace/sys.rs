//! Asks the kernel which network namespace a socket is in.
#![expect(unsafe_code, reason = "no crate wraps SO_NETNS_COOKIE")]

use std::io;
use std::os::fd::AsRawFd;

use socket2::Socket;

pub fn namespace_cookie(socket: &Socket) -> io::Result<u64> {
    let mut cookie = 0u64;
    let mut length = size_of::<u64>() as libc::socklen_t;
    let fd = socket.as_raw_fd();
    let value = (&raw mut cookie).cast();
    // SAFETY: the socket is open, and `value` points to `length` bytes that outlive the call.
    match unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE, value, &raw mut length)
    } {
        0 => Ok(cookie),
        _ => Err(io::Error::last_os_error()),
    }
}
