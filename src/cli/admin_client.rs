//! Calls the admin API of a running proxy.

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
    /// The proxy's admin listener
    #[arg(long, global = true, value_name = "ADDR", env = "SANDGATE_ADMIN")]
    #[arg(default_value = "127.0.0.1:9128", value_parser = parse_address)]
    admin: Target,
}

impl AdminClient {
    /// The reply's JSON, or why there is none.
    pub fn call(
        &self,
        method: Method,
        route: &str,
        token: &[u8],
        body: String,
    ) -> Result<Value, String> {
        let admin = &self.admin;
        let request = Request::builder().method(method).uri(route).header(HOST, admin.to_string());
        let request = request.header(AUTHORIZATION, [b"Bearer ", token].concat());
        let request = request.header(CONTENT_TYPE, "application/json").body(body);
        let request = request.map_err(|_| "the admin token must be one line of text")?;
        let (status, body) = self.exchange(request).map_err(|error| {
            format!("cannot reach the admin API at {admin}: {error}: is the proxy's --admin there?")
        })?;
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        if status.is_success() {
            return Ok(reply);
        }
        let why = reply["error"].as_str().map(String::from);
        let why = why.unwrap_or_else(|| format!("{admin} answered {status}"));
        Err(why.replace(char::is_control, "?"))
    }

    #[expect(clippy::disallowed_methods, reason = "the operator's own call, and no sandbox's")]
    fn exchange(&self, request: Request<String>) -> Result<(StatusCode, Bytes), Box<dyn Error>> {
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

/// Takes a URL too, and the proxy's own `SANDGATE_ADMIN` where that is every address.
fn parse_address(text: &str) -> Result<Target, TargetError> {
    let text = text.trim().trim_start_matches("http://").trim_end_matches('/');
    let mut target = Target::parse(text, None)?;
    if matches!(target.host, Host::Ip(ip) if ip.is_unspecified()) {
        target.host = IpAddr::from(Ipv4Addr::LOCALHOST).into();
    }
    Ok(target)
}
