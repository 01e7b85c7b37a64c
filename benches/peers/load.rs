//! The clients that generate load. Each checks every response, so that a failure never counts as work.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustls::{ClientConfig, ClientConnection};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::origin::{HELLO_REPLY_LEN, HOST, PAGE_LEN};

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

/// The settings and the counter that all the clients of one sample share.
pub struct Clients {
    proxy: SocketAddr,
    /// Whether the proxy is the bare relay, to which clients send no CONNECT.
    is_relay: bool,
    tls: Arc<ClientConfig>,
    hello: Vec<u8>,
    /// The number of bytes received in a bulk download, and of completed exchanges otherwise.
    pub work: AtomicU64,
}

impl Load {
    pub fn clients(self) -> usize {
        match self {
            Self::Bulk | Self::TlsBulk => 4,
            Self::RoundTrips => 1,
            Self::Tunnels | Self::Denials | Self::Requests | Self::TlsRequests => 32,
        }
    }

    /// Returns the divisor that converts `Clients::work` to the reported unit.
    pub fn unit(self) -> f64 {
        if matches!(self, Self::Bulk | Self::TlsBulk) { 1e9 } else { 1.0 }
    }
}

impl Clients {
    pub fn new(proxy: SocketAddr, is_relay: bool, tls: Arc<ClientConfig>) -> Self {
        let mut hello = Vec::new();
        let mut connection = ClientConnection::new(tls.clone(), HOST.try_into().unwrap()).unwrap();
        connection.write_tls(&mut hello).unwrap();
        Self { proxy, is_relay, tls, hello, work: AtomicU64::new(0) }
    }

    /// Runs one client. It returns only if something goes wrong.
    pub async fn run_one(self: Arc<Self>, load: Load) -> io::Result<()> {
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
            Load::Bulk => self.download(self.tunnel().await?).await,
            Load::TlsBulk => {
                let mut stream = self.tls().await?;
                stream.write_all(get("/").as_bytes()).await?;
                self.download(stream).await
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

    /// Opens a tunnel, sends a real ClientHello and reads the origin's reply. Nothing is encrypted.
    pub async fn tunnel(&self) -> io::Result<TcpStream> {
        let mut stream =
            if self.is_relay { self.dial().await? } else { self.connect(HOST, b"200").await? };
        stream.write_all(&self.hello).await?;
        stream.read_exact(&mut [0; HELLO_REPLY_LEN]).await?;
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
        let mut stream = self.dial().await?;
        let mut reply = [0; 8192];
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
        let request = get(url);
        let mut reply = [0; 4096];
        self.repeat(async || {
            stream.write_all(request.as_bytes()).await?;
            let beyond_head = read_head(&mut stream, &mut reply).await?;
            assert_eq!(&reply[9..12], b"200");
            stream.read_exact(&mut reply[beyond_head..PAGE_LEN]).await.map(drop)
        })
        .await
    }

    async fn download(&self, mut stream: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut buffer = vec![0; 1 << 18];
        loop {
            self.work.fetch_add(read_some(&mut stream, &mut buffer).await? as u64, Relaxed);
        }
    }
}

fn get(url: &str) -> String {
    format!("GET {url} HTTP/1.1\r\nHost: {HOST}\r\nUser-Agent: peers\r\nAccept: */*\r\n\r\n")
}

/// Reads an HTTP message head, and returns how many bytes of the body were read with it.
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
    match stream.read(buffer).await? {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        count => Ok(count),
    }
}
