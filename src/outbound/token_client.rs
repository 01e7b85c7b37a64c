//! Sends the token requests of secret providers. Each has a connection of its own.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::{HOST, USER_AGENT};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use url::Position;

use super::dial::connect_any;
use super::tls::TlsClient;
use crate::authz::Gate;
use crate::model::{DetailedFailure, Failure, Target};
use crate::secrets::{TokenRequest, TokenTransport};

const MAX_HEAD_LEN: usize = 64 * 1024;
/// GitHub describes each repository of a token in about 6 KiB, and allows 500 of them.
const MAX_BODY_LEN: usize = 4 << 20;

pub struct TokenClient {
    pub gate: Arc<Gate>,
    pub tls: TlsClient,
}

impl TokenTransport for TokenClient {
    fn send(
        &self,
        request: TokenRequest,
    ) -> BoxFuture<'_, Result<Response<Bytes>, DetailedFailure>> {
        Box::pin(self.post(request))
    }
}

impl TokenClient {
    async fn post(
        &self,
        TokenRequest { url, headers, body }: TokenRequest,
    ) -> Result<Response<Bytes>, DetailedFailure> {
        let authority = &url[Position::BeforeHost..Position::AfterPort];
        let target = Target::parse(authority, Some(443)).map_err(|_| Failure::DnsError)?;
        let mut request = Request::post(&url[Position::BeforePath..Position::AfterQuery])
            .header(HOST, authority)
            .header(USER_AGENT, concat!("sandgate/", env!("CARGO_PKG_VERSION")));
        for (name, value) in headers {
            request = request.header(name, value);
        }
        let request = request.body(Full::new(Bytes::from(body))).map_err(|_| Failure::Internal)?;

        let route = self.gate.token_route(&target).await?;
        let next_hops = route.next_hops.into_iter();
        let (stream, _) = connect_any(next_hops, &target, route.upstream_proxy).await?;
        let stream = TokioIo::new(self.tls.connect(&target.host, stream, true, None).await?);
        let handshake = http1::Builder::new()
            .max_buf_size(MAX_HEAD_LEN)
            .title_case_headers(true)
            .handshake(stream);
        let (mut sender, connection) = handshake.await.map_err(classify)?;
        let mut exchange = pin!(async {
            let (head, body) = sender.send_request(request).await.map_err(classify)?.into_parts();
            match Limited::new(body, MAX_BODY_LEN).collect().await {
                Ok(body) => Ok(Response::from_parts(head, body.to_bytes())),
                Err(error) if error.is::<LengthLimitError>() => {
                    Err(Failure::HttpProtocol.because("its response is over 4 MiB"))
                }
                Err(_) => Err(Failure::ConnectionTerminated.into()),
            }
        });
        // The connection may end while the rest of the response is still buffered.
        tokio::select! {
            response = &mut exchange => return response,
            _ = connection => {}
        }
        exchange.await
    }
}

fn classify(error: hyper::Error) -> DetailedFailure {
    match error.is_parse() {
        true => Failure::HttpProtocol.because("its response is not valid HTTP/1.1"),
        false => Failure::ConnectionTerminated.into(),
    }
}
