//! The ways to close a client's connection, which decide whether our last bytes reach the client.

use std::future::poll_fn;
use std::io;
use std::time::Duration;

use rustix::net::{SendFlags, Shutdown};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::relay::poll_chunk;
use crate::outbound::Stream;

const LINGER_IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const LINGER_TIMEOUT: Duration = Duration::from_secs(10);

/// Sends `last_bytes`, and then discards what the client still sends until it closes.
///
/// Closing with bytes unread resets the connection, which can discard our own (RFC 9112 §9.6).
pub async fn linger(mut client: impl Stream, last_bytes: &[u8]) {
    let close = async {
        client.write_all(last_bytes).await?;
        client.shutdown().await?;
        loop {
            let is_end = poll_fn(|cx| poll_chunk(cx, &mut client, |_, chunk| chunk.is_empty()));
            if timeout(LINGER_IDLE_TIMEOUT, is_end).await?? {
                return io::Result::Ok(());
            }
        }
    };
    let _ = timeout(LINGER_TIMEOUT, close).await;
}

/// Closes with a reset, so that a transfer which was cut short does not look complete.
pub fn reset(client: impl Stream) {
    client.reset_on_drop();
}

/// Sends `last_bytes` in the same segment as the FIN, without waiting.
///
/// They leave before any reset that unread bytes may cause, but use `linger` for a client that is
/// still sending.
pub fn send_with_fin(client: &TcpStream, last_bytes: &[u8]) {
    let _ = rustix::net::send(client, last_bytes, SendFlags::MORE | SendFlags::NOSIGNAL);
    let _ = rustix::net::shutdown(client, Shutdown::Write);
}
