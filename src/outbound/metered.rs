//! A connection to an origin that counts its bytes.

use std::io::{
    IoSlice, {self},
};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::stream::{RawSocket, Stream};
use crate::authz::{ConnectionGuard, TrafficMeter};

pub struct MeteredStream {
    stream: TcpStream,
    meter: Arc<TrafficMeter>,
    hides_write_errors: bool,
    _berth: ConnectionGuard,
}

impl MeteredStream {
    pub(super) fn new(stream: TcpStream, meter: Arc<TrafficMeter>, berth: ConnectionGuard) -> Self {
        Self { stream, meter, hides_write_errors: false, _berth: berth }
    }

    pub(super) fn meter(&self) -> &Arc<TrafficMeter> {
        &self.meter
    }

    /// Whether the origin has neither spoken unasked nor hung up.
    pub(super) fn is_quiet(&self) -> bool {
        self.stream.try_read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// An origin may answer an upload early and hang up. hyper would give up at the failed
    /// write, and the client would never see that answer.
    pub(super) fn hiding_write_errors(self) -> Self {
        Self { hides_write_errors: true, ..self }
    }

    /// `write` is told how many of the bytes it may send.
    fn send(
        &mut self,
        offered: usize,
        write: impl FnOnce(Pin<&mut TcpStream>, usize) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        match ready!(self.meter.upload(offered, |most| write(Pin::new(&mut self.stream), most))) {
            Err(error)
                if self.hides_write_errors && error.kind() != io::ErrorKind::QuotaExceeded =>
            {
                Poll::Ready(Ok(offered))
            }
            result => Poll::Ready(result),
        }
    }
}

impl Stream for MeteredStream {
    fn bare(&self) -> Option<RawSocket<'_>> {
        Some(RawSocket { socket: &self.stream, meter: Some(&self.meter) })
    }
}

impl AsyncRead for MeteredStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.meter.count_down(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for MeteredStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.send(bytes.len(), |stream, most| stream.poll_write(cx, &bytes[..most]))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let offered = slices.iter().map(|slice| slice.len()).sum();
        self.send(offered, |stream, most| match slices.iter().find(|slice| !slice.is_empty()) {
            Some(first) if most < offered => stream.poll_write(cx, &first[..most.min(first.len())]),
            _ => stream.poll_write_vectored(cx, slices),
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
