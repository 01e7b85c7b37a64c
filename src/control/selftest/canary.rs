//! The canary: the only server that a probe can reach. It answers any bytes with the same response.
//!
//! A probe that gets this response has got through the proxy.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::inbound::Listener;

pub const REPLY: &str = "the canary was reached";
const TIMEOUT: Duration = Duration::from_secs(5);

pub async fn serve(listener: Listener) {
    loop {
        let (stream, _) = listener.accept().await;
        tokio::spawn(tokio::time::timeout(TIMEOUT, respond(stream)));
    }
}

async fn respond(mut stream: TcpStream) -> io::Result<()> {
    let mut buffer = [0; 1024];
    if stream.read(&mut buffer).await? > 0 {
        let head =
            format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close", REPLY.len());
        stream.write_all(format!("{head}\r\n\r\n{REPLY}").as_bytes()).await?;
        stream.shutdown().await?;
        while stream.read(&mut buffer).await? > 0 {}
    }
    Ok(())
}
