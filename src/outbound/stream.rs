//! Either end of a session.

use tokio::io::{AsyncRead, AsyncWrite, BufReader, Join};
use tokio::net::TcpStream;
use tokio_rustls::{client, server};

use crate::authz::TrafficMeter;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {
    /// The socket, if bytes may go to it and from it directly.
    fn bare(&self) -> Option<RawSocket<'_>> {
        None
    }
}

#[derive(Clone, Copy)]
pub struct RawSocket<'a> {
    pub socket: &'a TcpStream,
    /// An origin's. Whoever goes round the stream must count the bytes here.
    pub meter: Option<&'a TrafficMeter>,
}

impl Stream for TcpStream {
    fn bare(&self) -> Option<RawSocket<'_>> {
        Some(RawSocket { socket: self, meter: None })
    }
}

impl Stream for Box<dyn Stream> {}
impl<S: Stream> Stream for BufReader<S> {}
impl<S: Stream> Stream for client::TlsStream<S> {}
impl<S: Stream> Stream for server::TlsStream<S> {}
impl<R: AsyncRead + Send + Unpin, W: AsyncWrite + Send + Unpin> Stream for Join<R, W> {}
#[cfg(test)]
impl Stream for tokio::io::DuplexStream {}
