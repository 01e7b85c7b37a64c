//! A client for the admin API of a running proxy. The commands `sandbox` and `health` use it.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use http::{Method, Request, StatusCode};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;

use crate::model::{Host, Target, TargetError};

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct AdminClient {
    /// Address of the proxy's admin API, as given to `serve --admin`
    #[arg(long, global = true, value_name = "ADDR", env = "SANDGATE_ADMIN")]
    #[arg(default_value = "127.0.0.1:9128", value_parser = parse_address)]
    admin: Target,
}

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error("the admin token must be one line of text")]
    InvalidToken,
    #[error(
        "cannot reach the admin API at {address}: {cause}. Check that the proxy is running, and \
         that --admin is its admin address"
    )]
    Unreachable { address: Target, cause: Box<dyn Error> },
    /// The proxy rejected the request with this message.
    #[error("{0}")]
    Rejected(String),
    #[error("the admin API at {address} answered {status}: {text}")]
    Status { address: Target, status: StatusCode, text: String },
}

impl AdminClient {
    /// Sends one request, and returns the JSON body of the response, or null if it has none.
    pub fn call(
        &self,
        method: Method,
        route: &str,
        token: &[u8],
        body: String,
    ) -> Result<Value, AdminError> {
        let request = Request::builder()
            .method(method)
            .uri(route)
            .header(HOST, self.admin.to_string())
            .header(AUTHORIZATION, [b"Bearer ", token].concat())
            .header(CONTENT_TYPE, "application/json")
            .body(body)
            .map_err(|_| AdminError::InvalidToken)?;
        let (status, bytes) = self
            .send(request)
            .map_err(|cause| AdminError::Unreachable { address: self.admin.clone(), cause })?;
        let body: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if status.is_success() {
            return Ok(body);
        }
        Err(match body["error"].as_str() {
            Some(message) => AdminError::Rejected(message.replace(char::is_control, "?")),
            None => {
                let text = String::from_utf8_lossy(&bytes);
                let text = text.chars().take_while(|c| !c.is_control()).take(80).collect();
                AdminError::Status { address: self.admin.clone(), status, text }
            }
        })
    }

    #[expect(clippy::disallowed_methods, reason = "the operator connects here, not a sandbox")]
    fn send(&self, request: Request<String>) -> Result<(StatusCode, Bytes), Box<dyn Error>> {
        let exchange = async {
            let stream = TcpStream::connect((self.admin.host.to_string(), self.admin.port)).await?;
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let (head, body) = sender.send_request(request).await?.into_parts();
            Ok((head.status, body.collect().await?.to_bytes()))
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { tokio::time::timeout(TIMEOUT, exchange).await? })
    }
}

/// Parses `HOST:PORT` or an `http://` URL. An unspecified address such as `0.0.0.0` becomes
/// loopback, so that the proxy and this client can share one `SANDGATE_ADMIN`.
fn parse_address(text: &str) -> Result<Target, TargetError> {
    let text = text.trim().trim_start_matches("http://").trim_end_matches('/');
    let mut target = Target::parse(text, None)?;
    if matches!(target.host, Host::Ip(ip) if ip.is_unspecified()) {
        target.host = IpAddr::from(Ipv4Addr::LOCALHOST).into();
    }
    Ok(target)
}
