//! Origin servers, which count their connections so that a test can tell what the proxy let
//! through.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::client::header;
use super::{Client, eventually};

pub struct Origin {
    pub port: u16,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    opened: AtomicUsize,
    closed: AtomicUsize,
    /// The number of connections on which at least one byte arrived.
    with_data: AtomicUsize,
}

impl Origin {
    /// Runs `serve` on each connection, once the client has sent something.
    pub fn start(serve: impl Fn(Client) + Send + Sync + 'static) -> Self {
        Self::on(TcpListener::bind("127.0.0.1:0").unwrap(), "", serve)
    }

    /// Like `start`, but uses this listener and first sends `banner` on each connection.
    pub fn on(
        listener: TcpListener,
        banner: &'static str,
        serve: impl Fn(Client) + Send + Sync + 'static,
    ) -> Self {
        let origin = Self { port: listener.local_addr().unwrap().port(), counts: Arc::default() };
        let shared = Arc::new((origin.counts.clone(), serve));
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let shared = shared.clone();
                shared.0.opened.fetch_add(1, SeqCst);
                std::thread::spawn(move || {
                    let (counts, serve) = &*shared;
                    let _ = stream.write_all(banner.as_bytes());
                    if stream.peek(&mut [0]).is_ok_and(|count| count > 0) {
                        counts.with_data.fetch_add(1, SeqCst);
                        serve(Client::over(stream));
                    }
                    counts.closed.fetch_add(1, SeqCst);
                });
            }
        });
        origin
    }

    pub fn echo() -> Self {
        Self::start(echo)
    }

    /// Answers each HTTP request with the request itself as the body.
    pub fn mirror() -> Self {
        Self::start(|client| mirror(client.0.into_inner()))
    }

    /// Answers a request's head with exactly these bytes, and closes.
    pub fn responding_with(response: &'static str) -> Self {
        Self::start(move |mut client| {
            client.read_head();
            client.send(response);
        })
    }

    pub fn target(&self) -> String {
        format!("good.test:{}", self.port)
    }

    pub fn connections(&self) -> usize {
        self.counts.opened.load(SeqCst)
    }

    pub fn open_connections(&self) -> usize {
        let closed = self.counts.closed.load(SeqCst);
        self.connections() - closed
    }

    pub fn await_all_closed(&self) {
        // Connections are accepted in order, so once this extra one is counted, all of the proxy's
        // earlier connections have been counted too.
        let opened = self.connections();
        drop(TcpStream::connect(("127.0.0.1", self.port)).unwrap());
        eventually("the origin's connections to close", || {
            let now = self.connections();
            (now > opened && self.counts.closed.load(SeqCst) == now).then_some(())
        });
    }

    #[track_caller]
    pub fn assert_received_nothing(&self) {
        self.await_all_closed();
        assert_eq!(self.counts.with_data.load(SeqCst), 0, "a byte reached the origin");
    }
}

pub fn echo(mut client: Client) {
    let mut writer = client.0.get_ref().try_clone().unwrap();
    let _ = io::copy(&mut client.0, &mut writer);
}

pub fn mirror(stream: impl Read + Write) {
    serve_http(stream, |request| ("200 OK".into(), request.into()));
}

/// Serves requests until the client closes the connection. `respond` gets a complete request. It
/// returns a status such as `200 OK`, which extra header lines may follow, and a body.
pub fn serve_http(mut stream: impl Read + Write, respond: impl Fn(&str) -> (String, Vec<u8>)) {
    let read_until =
        |stream: &mut dyn Read, text: &mut Vec<u8>, is_complete: &dyn Fn(&[u8]) -> bool| {
            while !is_complete(text) {
                let mut byte = [0];
                stream.read_exact(&mut byte)?;
                text.push(byte[0]);
            }
            io::Result::Ok(())
        };
    let mut serve_one = || {
        let mut request = Vec::new();
        read_until(&mut stream, &mut request, &|text| text.ends_with(b"\r\n\r\n"))?;
        let head = String::from_utf8_lossy(&request).into_owned();
        let length = header(&head, "content-length").map_or(0, |length| length.parse().unwrap());
        read_until(&mut stream, &mut request, &|text| match header(&head, "transfer-encoding") {
            Some(_) => {
                text.ends_with(b"\r\n\r\n")
                    && text[head.len() - 2..].windows(5).any(|w| w == b"\r\n0\r\n")
            }
            None => text.len() == head.len() + length,
        })?;
        let (status, body) = respond(&String::from_utf8_lossy(&request));
        let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n", body.len());
        stream.write_all(&[head.as_bytes(), &body].concat())?;
        stream.flush()
    };
    while serve_one().is_ok() {}
}
