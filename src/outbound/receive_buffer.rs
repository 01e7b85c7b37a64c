//! Fixes the size of a TCP socket's receive buffer, which Linux would otherwise grow to 6 or 32 MiB.
//!
//! Errors are ignored. A socket whose buffer cannot be fixed still works, with the kernel's limits.

use std::sync::LazyLock;

use nix::sys::socket::setsockopt;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::TcpStream;

/// These sizes include the kernel's overhead, as `SO_RCVBUF` reports them.
pub const LARGE: u32 = 1792 * 1024;
pub const SMALL: u32 = 192 * 1024;

/// The bit of `SO_BUF_LOCK` that stops the kernel from resizing the receive buffer.
const SOCK_RCVBUF_LOCK: u32 = 2;

mod options {
    use libc::{IPPROTO_TCP, SOL_SOCKET};
    use nix::{setsockopt_impl, sockopt_impl};

    sockopt_impl!(WindowClamp, SetOnly, IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, u32);
    sockopt_impl!(LowWater, SetOnly, SOL_SOCKET, libc::SO_RCVLOWAT, u32);
    sockopt_impl!(BufferLock, SetOnly, SOL_SOCKET, libc::SO_BUF_LOCK, u32);
}

/// Whether `net.core.rmem_max` lets us ask for the large size. Its usual value, 208 KiB, does not.
static CAN_SET_LARGE: LazyLock<bool> = LazyLock::new(|| {
    let size = Socket::new(Domain::IPV4, Type::STREAM, None).and_then(|socket| {
        socket.set_recv_buffer_size(LARGE as usize / 2)?;
        socket.recv_buffer_size()
    });
    size.is_ok_and(|size| size >= LARGE as usize)
});

pub fn make_large(socket: &TcpStream) {
    if *CAN_SET_LARGE {
        set_size(socket, LARGE);
    } else {
        grow_past_rmem_max(socket);
    }
}

pub fn make_small(socket: &TcpStream) {
    set_size(socket, SMALL);
}

/// Offers the peer a smaller window from now on. Shrinking the buffer at once would drop data that
/// the peer has already been invited to send.
pub fn offer_small_window(socket: &TcpStream) {
    let _ = setsockopt(socket, options::WindowClamp, &(SMALL / 2));
}

fn set_size(socket: &TcpStream, size: u32) {
    // The kernel doubles the value.
    let _ = SockRef::from(socket).set_recv_buffer_size(size as usize / 2);
    let _ = setsockopt(socket, options::WindowClamp, &size);
}

/// Raising `SO_RCVLOWAT` makes the kernel grow the buffer to hold that much data, whatever `rmem_max`
/// is. The size is then locked, which needs Linux 5.14. On older kernels it keeps growing.
fn grow_past_rmem_max(socket: &TcpStream) {
    let _ = setsockopt(socket, options::BufferLock, &0);
    let _ = setsockopt(socket, options::LowWater, &(LARGE / 2));
    let _ = setsockopt(socket, options::LowWater, &1);
    let _ = setsockopt(socket, options::BufferLock, &SOCK_RCVBUF_LOCK);
    let _ = setsockopt(socket, options::WindowClamp, &LARGE);
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    #[expect(clippy::disallowed_methods, reason = "it connects to the test's own listener")]
    async fn a_buffer_grown_past_rmem_max_keeps_its_size_under_load() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut reader = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let mut writer = listener.accept().await.unwrap().0;
        let size = |socket: &TcpStream| SockRef::from(socket).recv_buffer_size().unwrap() as u32;
        make_small(&reader);
        assert_eq!(size(&reader), SMALL);
        if setsockopt(&reader, options::BufferLock, &SOCK_RCVBUF_LOCK).is_err() {
            assert!(std::env::var_os("CI").is_none(), "CI needs Linux 5.14");
            return eprintln!("skipped: this needs SO_BUF_LOCK, from Linux 5.14");
        }
        grow_past_rmem_max(&reader);
        let grown = size(&reader);
        assert!((LARGE / 2..=LARGE).contains(&grown), "{grown}");

        let (sent, mut received) = (vec![1; 64 << 20], vec![0; 64 << 20]);
        tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut received)).unwrap();
        assert_eq!(size(&reader), grown);
    }
}
