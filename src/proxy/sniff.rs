//! Reads the first bytes of a tunnel, to learn which protocol and which host they are for.
//!
//! None of those bytes reaches the origin here. On a port where any protocol is allowed, the server
//! may speak first, as in SSH and SMTP, so the origin's bytes are passed to the client meanwhile.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::relay::{Direction, poll_chunk};
use super::splice::PipePool;
use crate::authz::Refusal;
use crate::model::{CloseReason, Content};
use crate::outbound::{Stream, Unscreened};
use crate::wire::client_hello::Sniffer;

const FIRST_BYTES_TIMEOUT: Duration = Duration::from_secs(10);
/// A client that is silent for this long is taken to be waiting for the server to speak.
pub const SERVER_FIRST_DELAY: Duration = Duration::from_millis(250);

/// The tunnel ended before the client sent anything.
pub enum EarlyEnd {
    Closed(CloseReason),
    Denied(Box<Refusal>),
}

/// Collects the client's bytes in `sniffer` until it can tell what they are.
pub async fn detect(
    client: &mut impl Stream,
    origin: &mut Unscreened,
    to_client: &mut Direction,
    sniffer: &mut Sniffer,
) -> Result<Content, EarlyEnd> {
    let (mut origin, lease) = origin.reader_and_lease();
    let may_server_speak = lease.would_pass(&Content::Opaque);
    let mut since = Instant::now();
    loop {
        if let Some(content) = sniffer.content() {
            return Ok(content);
        }
        let may_client_wait = may_server_speak && sniffer.is_empty();
        let deadline = match may_client_wait {
            true if lease.is_confirmed() => None,
            true => Some(since + SERVER_FIRST_DELAY),
            false => Some(since + FIRST_BYTES_TIMEOUT),
        };
        let read = poll_fn(|cx| {
            if may_server_speak {
                to_client.advance(cx, &mut origin, client, &PipePool::new(0));
            }
            if to_client.has_failed() {
                return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
            }
            poll_chunk(cx, client, |_, chunk| {
                sniffer.extend(chunk);
                chunk.len()
            })
        });
        let read = async {
            match deadline {
                Some(deadline) => timeout_at(deadline, read).await,
                None => Ok(read.await),
            }
        };
        let read = lease.while_valid(pin!(read)).await;
        match read.map_err(EarlyEnd::Closed)? {
            Ok(Ok(1..)) if may_client_wait => since = Instant::now(),
            Ok(Ok(1..)) => {}
            // An incomplete ClientHello must not pass as one that has no server name.
            _ if !sniffer.is_empty() => return Ok(Content::Malformed),
            Ok(Ok(0)) if may_client_wait => return Ok(Content::Opaque),
            Ok(Ok(0)) => return Err(EarlyEnd::Closed(CloseReason::Done)),
            Ok(Err(_)) => return Err(EarlyEnd::Closed(CloseReason::Reset)),
            // The tunnel is logged as allowed now, but what the client sends later is still judged.
            Err(_timeout) if may_client_wait => {
                lease.authorize_protocol(Content::Opaque).map_err(EarlyEnd::Denied)?;
            }
            Err(_timeout) => return Err(EarlyEnd::Closed(CloseReason::Idle)),
        }
    }
}
