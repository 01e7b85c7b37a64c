//! The origin server. What it sends depends on the load that is being measured.

use std::io;
use std::sync::Arc;

use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::load::{Load, read_head};

pub const HOST: &str = "origin.test";
pub const HELLO_REPLY_LEN: usize = 4096;
pub const PAGE_LEN: usize = 1024;
static BULK: [u8; 1 << 18] = [b'x'; 1 << 18];

/// Starts the server, which runs until the runtime is dropped.
pub fn start(load: Load, tls: Arc<ServerConfig>) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_nodelay(true).unwrap();
    socket.bind(([127, 0, 0, 1], if load == Load::Requests { 80 } else { 443 }).into()).unwrap();
    let listener = socket.listen(4096).unwrap();
    tokio::spawn(async move {
        loop {
            let (stream, _) = listener.accept().await.unwrap();
            tokio::spawn(serve(load, stream, tls.clone().into()));
        }
    });
}

async fn serve(load: Load, mut stream: TcpStream, tls: TlsAcceptor) -> io::Result<()> {
    match load {
        Load::Requests => serve_pages(stream).await,
        Load::TlsRequests => serve_pages(tls.accept(stream).await?).await,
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

async fn serve_pages(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    let head = format!(
        "HTTP/1.1 200 OK\r\nDate: Tue, 05 Jan 2027 09:30:00 GMT\r\nContent-Type: text/plain\r\nContent-Length: {PAGE_LEN}\r\n\r\n"
    );
    let page = [head.as_bytes(), &BULK[..PAGE_LEN]].concat();
    let mut request = [0; 1024];
    loop {
        read_head(&mut stream, &mut request).await?;
        stream.write_all(&page).await?;
    }
}

async fn send_forever(mut stream: impl AsyncWrite + Unpin) -> io::Result<()> {
    loop {
        stream.write_all(&BULK).await?;
        // Without this, one stream would keep the core until tokio's budget ran out.
        tokio::task::yield_now().await;
    }
}
