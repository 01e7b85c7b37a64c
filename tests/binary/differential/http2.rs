//! An HTTP/2 client and origin.

use std::future::poll_fn;
use std::net::TcpStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use rustls::ServerConfig;
use tokio::runtime::Runtime;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::message::*;
use crate::support::TIMEOUT;
use crate::support::http2::{into_tokio, runtime};
use crate::support::tls::trusting;

pub struct Connection {
    sender: SendRequest<Bytes>,
    runtime: Runtime,
}

impl Connection {
    pub fn new(stream: TcpStream, roots: &Path) -> Self {
        let runtime = runtime();
        let sender = runtime.block_on(async {
            let connector = TlsConnector::from(trusting(roots, &["h2"]));
            let stream = connector.connect("good.test".try_into().unwrap(), into_tokio(stream));
            let (sender, connection) = h2::client::handshake(stream.await.unwrap()).await.unwrap();
            tokio::spawn(connection);
            sender
        });
        Self { sender, runtime }
    }

    pub fn exchange(&mut self, authority: &str, case: &Case) -> Vec<Message> {
        let Case { request: message, request_framing: framing, .. } = case;
        let url = to_bytes(&format!("https://{authority}{}", message.second));
        let mut request = Request::builder().method(&*message.first).uri(url).body(()).unwrap();
        *request.headers_mut() = to_map(&message.headers_for(*framing));
        let exchange = async {
            let (mut response, mut body) =
                self.sender.send_request(request, *framing == Framing::NoBody)?;
            let mut responses = Vec::new();
            if message.expects_continue() {
                let interim = poll_fn(|cx| response.poll_informational(cx)).await.unwrap()?;
                responses.push(from_response(&interim));
            }
            send_body(&mut body, message, *framing)?;
            while let Some(interim) = poll_fn(|cx| response.poll_informational(cx)).await {
                responses.push(from_response(&interim?));
            }
            let response = response.await?;
            responses.push(read_body(from_response(&response), response.into_body()).await?);
            Ok::<_, h2::Error>(responses)
        };
        let result = self.runtime.block_on(async { tokio::time::timeout(TIMEOUT, exchange).await });
        result.unwrap_or_else(|_| panic!("{} hangs", case.name)).unwrap_or_default()
    }
}

pub fn serve(stream: TcpStream, config: Arc<ServerConfig>, script: &Script) {
    runtime().block_on(async {
        let mut stream = TlsAcceptor::from(config).accept(into_tokio(stream)).await.unwrap();
        let mut connection = h2::server::handshake(&mut stream).await.unwrap();
        while let Some(Ok((request, responder))) = connection.accept().await {
            if script.ending() == Ending::Close {
                connection.graceful_shutdown();
            }
            tokio::spawn(respond(request, responder, script.clone()));
        }
        drop(connection);
        // Closing while window updates still arrive would reset the connection, and lose the end of
        // a large response (RFC 9112 §9.6).
        let _ = tokio::io::copy(stream.get_mut().0, &mut tokio::io::sink()).await;
    });
}

async fn respond(
    request: Request<RecvStream>,
    mut responder: SendResponse<Bytes>,
    script: Script,
) -> Result<(), h2::Error> {
    let mut message = Message {
        first: request.method().to_string(),
        second: to_text(request.uri().path_and_query().unwrap().as_str().as_bytes()),
        headers: from_map(request.headers()),
        ..Message::default()
    };
    message.headers.insert(0, ("host".into(), request.uri().authority().unwrap().to_string()));
    if message.expects_continue() {
        responder.send_informational(Response::builder().status(100).body(()).unwrap())?;
    }
    let case = script.receive(read_body(message, request.into_body()).await?);
    for message in &case.interim {
        responder.send_informational(to_response(message, Framing::NoBody))?;
    }
    let (message, framing) = (&case.response, case.response_framing);
    let mut body =
        responder.send_response(to_response(message, framing), framing == Framing::NoBody)?;
    if case.ending != Ending::Cut {
        return send_body(&mut body, message, framing);
    }
    body.send_data(Bytes::copy_from_slice(&message.body[1..]), false)?;
    // A reset discards what `h2` has not written yet. Even this code must not look like an end.
    tokio::time::sleep(Duration::from_millis(20)).await;
    body.send_reset(Reason::NO_ERROR);
    Ok(())
}

fn send_body(
    body: &mut SendStream<Bytes>,
    message: &Message,
    framing: Framing,
) -> Result<(), h2::Error> {
    let size = match framing {
        Framing::NoBody => return Ok(()),
        Framing::Pieces(size) => size,
        Framing::Length | Framing::UntilClose => usize::MAX,
    };
    for piece in message.body.chunks(size) {
        body.send_data(Bytes::copy_from_slice(piece), false)?;
    }
    match message.trailers.is_empty() {
        true => body.send_data(Bytes::new(), true),
        false => body.send_trailers(to_map(&message.trailers)),
    }
}

async fn read_body(mut message: Message, mut body: RecvStream) -> Result<Message, h2::Error> {
    while let Some(data) = body.data().await.transpose()? {
        body.flow_control().release_capacity(data.len())?;
        message.body.extend(data);
    }
    message.trailers = from_map(&body.trailers().await?.unwrap_or_default());
    Ok(message)
}

fn to_response(message: &Message, framing: Framing) -> Response<()> {
    let mut response = Response::builder().status(&*message.first).body(()).unwrap();
    *response.headers_mut() = to_map(&message.headers_for(framing));
    response
}

fn from_response<B>(response: &Response<B>) -> Message {
    let (first, headers) = (response.status().as_str().into(), from_map(response.headers()));
    Message { first, headers, ..Message::default() }
}

/// Leaves out the headers that HTTP/2 forbids.
fn to_map(headers: &Headers) -> HeaderMap {
    let pairs = headers.iter().map(|(name, value)| {
        (HeaderName::try_from(name).unwrap(), HeaderValue::try_from(to_bytes(value)).unwrap())
    });
    let forbidden = ["connection", "keep-alive", "proxy-connection", "upgrade"];
    pairs.filter(|(name, _)| !forbidden.contains(&name.as_str())).collect()
}

fn from_map(headers: &HeaderMap) -> Headers {
    headers.iter().map(|(name, value)| (name.to_string(), to_text(value.as_bytes()))).collect()
}
