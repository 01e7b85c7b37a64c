//! The clients. Each checks every answer, so that a failure never counts as work.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustls::{ClientConfig, ClientConnection};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::origin::{GREETING_LEN, HOST, PAGE_LEN};

#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    Tunnels,
    Denials,
    Requests,
    Bulk,
    RoundTrips,
    TlsRequests,
    TlsBulk,
}

/// What all the clients share.
pub struct Fleet {
    proxy: SocketAddr,
    /// The bare relay takes no CONNECT.
    is_relay: bool,
    tls: Arc<ClientConfig>,
    hello: Vec<u8>,
    /// Bytes in bulk, and otherwise whole exchanges.
    pub work: AtomicU64,
}

impl Load {
    pub fn clients(self) -> usize {
        match self {
            Self::Bulk | Self::TlsBulk => 4,
            Self::RoundTrips => 1,
            _ => 32,
        }
    }

    /// How much work makes one of the reported unit.
    pub fn unit(self) -> f64 {
        if matches!(self, Self::Bulk | Self::TlsBulk) { 1e9 } else { 1.0 }
    }
}

impl Fleet {
    pub fn new(proxy: SocketAddr, is_relay: bool, tls: Arc<ClientConfig>) -> Self {
        let mut hello = Vec::new();
        let mut connection = ClientConnection::new(tls.clone(), HOST.try_into().unwrap()).unwrap();
        connection.write_tls(&mut hello).unwrap();
        Self { proxy, is_relay, tls, hello, work: AtomicU64::new(0) }
    }

    /// One client, which ends only if something goes wrong.
    pub async fn client(self: Arc<Self>, load: Load) -> io::Result<()> {
        match load {
            Load::Tunnels => self.repeat(async || self.tunnel().await.map(drop)).await,
            Load::Denials => {
                let host = || format!("host-{:x}.test", fastrand::u64(..));
                self.repeat(async || self.connect(&host(), b"403").await.map(drop)).await
            }
            Load::Requests => {
                self.fetch_pages(self.dial().await?, &format!("http://{HOST}/")).await
            }
            Load::TlsRequests => self.fetch_pages(self.tls().await?, "/").await,
            Load::Bulk => self.drain(self.tunnel().await?).await,
            Load::TlsBulk => {
                let mut stream = self.tls().await?;
                stream.write_all(get("/").as_bytes()).await?;
                self.drain(stream).await
            }
            Load::RoundTrips => {
                let mut tunnel = self.tunnel().await?;
                self.repeat(async || {
                    tunnel.write_all(&[b'x'; 64]).await?;
                    tunnel.read_exact(&mut [0; 64]).await.map(drop)
                })
                .await
            }
        }
    }

    /// Opens with a real ClientHello, and gets the origin's answer. No cipher runs.
    pub async fn tunnel(&self) -> io::Result<TcpStream> {
        let mut stream =
            if self.is_relay { self.dial().await? } else { self.connect(HOST, b"200").await? };
        stream.write_all(&self.hello).await?;
        stream.read_exact(&mut [0; GREETING_LEN]).await?;
        Ok(stream)
    }

    async fn repeat(&self, mut exchange: impl AsyncFnMut() -> io::Result<()>) -> io::Result<()> {
        loop {
            exchange().await?;
            self.work.fetch_add(1, Relaxed);
        }
    }

    async fn dial(&self) -> io::Result<TcpStream> {
        TcpStream::connect(self.proxy).await
    }

    async fn connect(&self, host: &str, status: &[u8]) -> io::Result<TcpStream> {
        let (mut stream, mut reply) = (self.dial().await?, [0; 8192]);
        let request = format!("CONNECT {host}:443 HTTP/1.1\r\nHost: {host}:443\r\n\r\n");
        stream.write_all(request.as_bytes()).await?;
        read_head(&mut stream, &mut reply).await?;
        assert_eq!(&reply[9..12], status);
        Ok(stream)
    }

    async fn tls(&self) -> io::Result<TlsStream<TcpStream>> {
        let tunnel = self.connect(HOST, b"200").await?;
        tunnel.set_nodelay(true)?;
        TlsConnector::from(self.tls.clone()).connect(HOST.try_into().unwrap(), tunnel).await
    }

    async fn fetch_pages(
        &self,
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
        url: &str,
    ) -> io::Result<()> {
        let (request, mut reply) = (get(url), [0; 4096]);
        self.repeat(async || {
            stream.write_all(request.as_bytes()).await?;
            let beyond_head = read_head(&mut stream, &mut reply).await?;
            assert_eq!(&reply[9..12], b"200");
            stream.read_exact(&mut reply[beyond_head..PAGE_LEN]).await.map(drop)
        })
        .await
    }

    async fn drain(&self, mut stream: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut buffer = vec![0; 1 << 18];
        loop {
            self.work.fetch_add(read_some(&mut stream, &mut buffer).await? as u64, Relaxed);
        }
    }
}

fn get(url: &str) -> String {
    format!("GET {url} HTTP/1.1\r\nHost: {HOST}\r\nUser-Agent: peers\r\nAccept: */*\r\n\r\n")
}

/// Returns how many bytes were read beyond the head.
pub async fn read_head(
    stream: &mut (impl AsyncRead + Unpin),
    buffer: &mut [u8],
) -> io::Result<usize> {
    let mut count = 0;
    loop {
        count += read_some(stream, &mut buffer[count..]).await?;
        if let Some(end) = memchr::memmem::find(&buffer[..count], b"\r\n\r\n") {
            return Ok(count - end - 4);
        }
    }
}

pub async fn read_some(
    stream: &mut (impl AsyncRead + Unpin),
    buffer: &mut [u8],
) -> io::Result<usize> {
    Some(stream.read(buffer).await?)
        .filter(|&count| count > 0)
        .ok_or(ErrorKind::UnexpectedEof.into())
}
