//! The clients that generate load. Each checks every response, so that a failure never counts as work.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use rustls::{ClientConfig, ClientConnection};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::origin::{EPOCH, HELLO_REPLY_LEN, HOST, PAGE_LEN};

const HTTP2_STREAMS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    Tunnels,
    Denials,
    Requests,
    Bulk,
    RoundTrips,
    TlsRequests,
    /// Each request has a new tunnel and a new TLS connection.
    TlsConnections,
    Http2Requests,
    TlsBulk,
    Events,
}

/// The settings and the counter that all the clients of one sample share.
pub struct Clients {
    proxy: SocketAddr,
    sends_connect: bool,
    tls: Arc<ClientConfig>,
    /// The hosts that tunnels lead to, each with its ClientHello.
    hosts: Vec<(String, Vec<u8>)>,
    /// The number of event streams that have had their first event.
    pub open_streams: AtomicU64,
    /// How long each event took from the origin to the client, in microseconds.
    pub latencies: Mutex<Vec<u128>>,
    /// The number of bytes received in a bulk download, and of completed exchanges otherwise.
    pub work: AtomicU64,
}

impl Load {
    pub fn clients(self) -> usize {
        match self {
            Self::Bulk | Self::TlsBulk => 4,
            Self::Http2Requests => 32 / HTTP2_STREAMS,
            Self::Events => 1000,
            Self::RoundTrips => 1,
            Self::Tunnels
            | Self::Denials
            | Self::Requests
            | Self::TlsRequests
            | Self::TlsConnections => 32,
        }
    }

    /// Returns the divisor that converts `Clients::work` to the reported unit.
    pub fn unit(self) -> f64 {
        if matches!(self, Self::Bulk | Self::TlsBulk) { 1e9 } else { 1.0 }
    }
}

impl Clients {
    pub fn new(
        proxy: SocketAddr,
        sends_connect: bool,
        tls: Arc<ClientConfig>,
        hosts: Vec<String>,
    ) -> Self {
        let with_hello = |host: String| {
            let mut hello = Vec::new();
            let name = host.clone().try_into().unwrap();
            ClientConnection::new(tls.clone(), name).unwrap().write_tls(&mut hello).unwrap();
            (host, hello)
        };
        Self {
            proxy,
            sends_connect,
            hosts: hosts.into_iter().map(with_hello).collect(),
            tls,
            open_streams: AtomicU64::new(0),
            latencies: Mutex::default(),
            work: AtomicU64::new(0),
        }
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
            Load::TlsConnections => {
                let request = get("/");
                self.repeat(async || fetch_page(&mut self.tls().await?, &request).await).await
            }
            Load::Http2Requests => self.fetch_pages_over_http2().await.map_err(io::Error::other),
            Load::Events => self.read_events().await,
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
        let (host, hello) = &self.hosts[fastrand::usize(..self.hosts.len())];
        let mut stream = self.open(host).await?;
        stream.write_all(hello).await?;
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

    async fn open(&self, host: &str) -> io::Result<TcpStream> {
        if self.sends_connect { self.connect(host, b"200").await } else { self.dial().await }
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
        let tunnel = self.open(HOST).await?;
        tunnel.set_nodelay(true)?;
        TlsConnector::from(self.tls.clone()).connect(HOST.try_into().unwrap(), tunnel).await
    }

    async fn fetch_pages(
        &self,
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
        url: &str,
    ) -> io::Result<()> {
        let request = get(url);
        self.repeat(async || fetch_page(&mut stream, &request).await).await
    }

    async fn fetch_pages_over_http2(&self) -> Result<(), h2::Error> {
        let (sender, connection) =
            h2::client::Builder::new().handshake(self.tls().await.unwrap()).await?;
        tokio::spawn(connection);
        let fetch_pages =
            async |mut sender: h2::client::SendRequest<&'static [u8]>| -> Result<(), h2::Error> {
                loop {
                    let request = http::Request::get(format!("https://{HOST}/"));
                    let request = request.header("user-agent", "peers").header("accept", "*/*");
                    sender = sender.ready().await?;
                    let response = sender.send_request(request.body(()).unwrap(), true)?.0.await?;
                    assert_eq!(response.status(), 200);
                    let (mut body, mut length) = (response.into_body(), 0);
                    while let Some(data) = body.data().await.transpose()? {
                        length += data.len();
                        body.flow_control().release_capacity(data.len())?;
                    }
                    assert_eq!(length, PAGE_LEN);
                    self.work.fetch_add(1, Relaxed);
                }
            };
        try_join_all((0..HTTP2_STREAMS).map(|_| fetch_pages(sender.clone()))).await.map(drop)
    }

    async fn read_events(&self) -> io::Result<()> {
        let mut stream = self.tls().await?;
        stream.write_all(get("/").as_bytes()).await?;
        let mut lines = BufReader::new(stream).lines();
        let mut is_first = true;
        while let Some(line) = lines.next_line().await? {
            let Some(sent) = line.strip_prefix("data: ") else { continue };
            self.latencies.lock().push(EPOCH.elapsed().as_micros() - sent.parse::<u128>().unwrap());
            self.open_streams.fetch_add(std::mem::take(&mut is_first).into(), Relaxed);
            self.work.fetch_add(1, Relaxed);
        }
        Err(ErrorKind::UnexpectedEof.into())
    }

    async fn download(&self, mut stream: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut buffer = vec![0; 1 << 18];
        loop {
            self.work.fetch_add(read_some(&mut stream, &mut buffer).await? as u64, Relaxed);
        }
    }
}

async fn fetch_page(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    request: &str,
) -> io::Result<()> {
    let mut reply = [0; 2048];
    stream.write_all(request.as_bytes()).await?;
    let beyond_head = read_head(stream, &mut reply).await?;
    assert_eq!(&reply[9..12], b"200");
    stream.read_exact(&mut reply[beyond_head..PAGE_LEN]).await.map(drop)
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
