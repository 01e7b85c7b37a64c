//! The traits for a byte stream to a client or an origin.
//!
//! Connection handlers take a `Box<dyn Stream>`, so a client may arrive over TCP, TLS or anything else,
//! and each handler is compiled once. A stream that is a plain socket says so, which lets the relay
//! use `splice`.

use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, BufReader, Join};
use tokio::net::TcpStream;
use tokio_rustls::{client, server};

use super::socket_meter::SocketMeter;
use crate::authz::ConnectionGuard;

/// A stream that can be read.
pub trait Source: AsyncRead + Send + Unpin {
    /// Returns the socket, if bytes may bypass the stream and move to and from it directly.
    fn raw_socket(&self) -> Option<RawSocket<'_>> {
        None
    }
}

/// A stream that can be read and written.
pub trait Stream: Source + AsyncWrite {
    /// Makes dropping the stream reset the connection, if the transport can.
    fn reset_on_drop(&self) {}
}

#[derive(Clone, Copy)]
pub struct RawSocket<'a> {
    pub socket: &'a TcpStream,
    /// The meter of an origin's socket. Code that bypasses the stream must count its bytes here.
    pub meter: Option<&'a SocketMeter>,
    /// The guard of a client's socket. Such code must charge its reads and writes here.
    pub client_guard: Option<&'a ConnectionGuard>,
}

/// Implements `AsyncWrite`'s methods by calling those of a field, for a wrapper that changes only reads.
macro_rules! forward_writes {
    ($field:ident) => {
        fn poll_write(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            bytes: &[u8],
        ) -> Poll<io::Result<usize>> {
            Pin::new(&mut self.$field).poll_write(cx, bytes)
        }

        fn poll_write_vectored(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            slices: &[io::IoSlice<'_>],
        ) -> Poll<io::Result<usize>> {
            Pin::new(&mut self.$field).poll_write_vectored(cx, slices)
        }

        fn is_write_vectored(&self) -> bool {
            self.$field.is_write_vectored()
        }

        fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            Pin::new(&mut self.$field).poll_flush(cx)
        }

        fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            Pin::new(&mut self.$field).poll_shutdown(cx)
        }
    };
}
pub(crate) use forward_writes;

impl Source for TcpStream {
    fn raw_socket(&self) -> Option<RawSocket<'_>> {
        Some(RawSocket { socket: self, meter: None, client_guard: None })
    }
}

impl Stream for TcpStream {
    fn reset_on_drop(&self) {
        let _ = SockRef::from(self).set_linger(Some(Duration::ZERO));
    }
}

impl<S: Stream> Source for server::TlsStream<S> {}
impl<S: Stream> Stream for server::TlsStream<S> {
    fn reset_on_drop(&self) {
        self.get_ref().0.reset_on_drop();
    }
}

impl<S: Stream> Source for client::TlsStream<S> {}
impl<S: Stream> Stream for client::TlsStream<S> {
    fn reset_on_drop(&self) {
        self.get_ref().0.reset_on_drop();
    }
}

impl Source for Box<dyn Stream> {
    fn raw_socket(&self) -> Option<RawSocket<'_>> {
        (**self).raw_socket()
    }
}
impl Stream for Box<dyn Stream> {
    fn reset_on_drop(&self) {
        (**self).reset_on_drop();
    }
}

impl<S: Stream> Source for BufReader<S> {}
impl<S: Stream> Stream for BufReader<S> {}

impl<R: AsyncRead + Send + Unpin, W: AsyncWrite + Send + Unpin> Source for Join<R, W> {}
impl<R: AsyncRead + Send + Unpin, W: AsyncWrite + Send + Unpin> Stream for Join<R, W> {}

#[cfg(test)]
impl Source for tokio::io::DuplexStream {}
#[cfg(test)]
impl Stream for tokio::io::DuplexStream {}
