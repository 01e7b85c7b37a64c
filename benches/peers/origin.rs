//! The origin server. What it sends depends on the load that is being measured.

use std::io;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::load::{Load, read_head};

pub const HOST: &str = "origin.test";
/// The value that the proxy injects into inspected requests.
pub const SECRET: &str = "sk-4f9a1c7e52b84d03a6e1f7c9b2d58e60";
pub const HELLO_REPLY_LEN: usize = 4096;
pub const PAGE_LEN: usize = 1024;
const EVENT_INTERVAL: Duration = Duration::from_millis(200);
/// Each event holds the time at which it was sent, in microseconds since this instant.
pub static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
static BULK: [u8; 1 << 18] = [b'x'; 1 << 18];

pub fn port(load: Load) -> u16 {
    if load == Load::Requests { 80 } else { 443 }
}

/// Starts the server, which runs until the runtime is dropped.
pub fn start(load: Load, tls: Arc<ServerConfig>, requires_secret: bool) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_nodelay(true).unwrap();
    socket.bind(([127, 0, 0, 1], port(load)).into()).unwrap();
    let listener = socket.listen(4096).unwrap();
    tokio::spawn(async move {
        loop {
            let (stream, _) = listener.accept().await.unwrap();
            tokio::spawn(serve(load, stream, tls.clone().into(), requires_secret));
        }
    });
}

async fn serve(
    load: Load,
    mut stream: TcpStream,
    tls: TlsAcceptor,
    requires_secret: bool,
) -> io::Result<()> {
    match load {
        Load::Requests => serve_pages(stream, requires_secret).await,
        Load::TlsRequests | Load::TlsConnections | Load::Http2Requests => {
            serve_pages(tls.accept(stream).await?, requires_secret).await
        }
        Load::Events => send_events(tls.accept(stream).await?).await,
        Load::TlsBulk => {
            let mut stream = tls.accept(stream).await?;
            read_head(&mut stream, &mut [0; 1024]).await?;
            stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000000\r\n\r\n").await?;
            send_forever(stream).await
        }
        Load::Bulk => {
            reply_to_hello(&mut stream).await?;
            send_forever(stream).await
        }
        Load::Tunnels | Load::Denials | Load::RoundTrips => {
            reply_to_hello(&mut stream).await?;
            let mut ping = [0; 64];
            while let count @ 1.. = stream.read(&mut ping).await? {
                stream.write_all(&ping[..count]).await?;
            }
            Ok(())
        }
    }
}

/// Reads one whole TLS record, and replies with as many bytes as a server's first handshake flight.
async fn reply_to_hello(stream: &mut TcpStream) -> io::Result<()> {
    let mut hello = vec![0; 2048];
    let mut count = 0;
    while count < 5 + usize::from(u16::from_be_bytes([hello[3], hello[4]])) {
        count += crate::load::read_some(stream, &mut hello[count..]).await?;
    }
    stream.write_all(&BULK[..HELLO_REPLY_LEN]).await
}

async fn serve_pages(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    requires_secret: bool,
) -> io::Result<()> {
    let head = format!(
        "HTTP/1.1 200 OK\r\nDate: Tue, 05 Jan 2027 09:30:00 GMT\r\nContent-Type: text/plain\r\nContent-Length: {PAGE_LEN}\r\n\r\n"
    );
    let page = [head.as_bytes(), &BULK[..PAGE_LEN]].concat();
    let mut request = [0; 1024];
    let secret = memchr::memmem::Finder::new(SECRET);
    loop {
        request.fill(0);
        read_head(&mut stream, &mut request).await?;
        assert_eq!(secret.find(&request).is_some(), requires_secret);
        stream.write_all(&page).await?;
    }
}

async fn send_events(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    read_head(&mut stream, &mut [0; 1024]).await?;
    let head = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nX-Accel-Buffering: no\r\n\
        Transfer-Encoding: chunked\r\n\r\n";
    stream.write_all(head.as_bytes()).await?;
    // This spreads the streams' events evenly over time.
    tokio::time::sleep(EVENT_INTERVAL.mul_f64(fastrand::f64())).await;
    loop {
        let event = format!("data: {:0100}\n\n", EPOCH.elapsed().as_micros());
        stream.write_all(format!("{:x}\r\n{event}\r\n", event.len()).as_bytes()).await?;
        tokio::time::sleep(EVENT_INTERVAL).await;
    }
}

async fn send_forever(mut stream: impl AsyncWrite + Unpin) -> io::Result<()> {
    loop {
        stream.write_all(&BULK).await?;
        // Without this, one stream would keep the core until tokio's budget ran out.
        tokio::task::yield_now().await;
    }
}
