//! The one thing that a probe can reach: a server that answers any bytes with the same reply.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::inbound::Listener;

pub const SONG: &str = "the canary was reached";
const TIMEOUT: Duration = Duration::from_secs(5);

pub async fn serve(listener: Listener) {
    loop {
        let (stream, _) = listener.accept().await;
        tokio::spawn(tokio::time::timeout(TIMEOUT, sing(stream)));
    }
}

async fn sing(mut stream: TcpStream) -> io::Result<()> {
    let mut heard = [0; 1024];
    if stream.read(&mut heard).await? > 0 {
        let head =
            format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close", SONG.len());
        stream.write_all(format!("{head}\r\n\r\n{SONG}").as_bytes()).await?;
        stream.shutdown().await?;
        while stream.read(&mut heard).await? > 0 {}
    }
    Ok(())
}
