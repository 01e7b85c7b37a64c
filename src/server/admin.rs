//! The admin listener: metrics, health and status.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use http::{Method, Request, Response, StatusCode};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Listener;
use super::supervisor::History;
use crate::gate::{Gate, Life, Phase};

const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD_LEN: usize = 16 * 1024;

pub struct Admin {
    pub gate: Arc<Gate>,
    pub history: Arc<Mutex<History>>,
    pub listeners: Vec<SocketAddr>,
}

impl Admin {
    pub async fn serve(self, listener: Listener) {
        let admin = Arc::new(self);
        let mut builder = Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD_LEN);
        loop {
            let (stream, _) = listener.accept().await;
            let admin = admin.clone();
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(admin.answer(&request)))
            });
            tokio::spawn(builder.serve_connection(TokioIo::new(stream), service));
        }
    }

    fn answer<B>(&self, request: &Request<B>) -> Response<String> {
        let route = match request.uri().path() {
            "/metrics" => Self::metrics,
            "/healthz" => |_: &Self| text(StatusCode::OK, "ok"),
            "/readyz" => Self::readiness,
            "/v1/status" => Self::status,
            _ => {
                let routes = "no such route: try /metrics, /healthz, /readyz or /v1/status";
                return problem(StatusCode::NOT_FOUND, routes);
            }
        };
        if matches!(*request.method(), Method::GET | Method::HEAD) {
            return route(self);
        }
        let mut response = problem(StatusCode::METHOD_NOT_ALLOWED, "this route takes GET");
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        response
    }

    fn metrics(&self) -> Response<String> {
        match self.gate.metrics.render() {
            Ok(metrics) => respond(StatusCode::OK, prometheus::TEXT_FORMAT, metrics),
            Err(error) => problem(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
        }
    }

    fn readiness(&self) -> Response<String> {
        match self.state() {
            "ready" => text(StatusCode::OK, "ready"),
            other => text(StatusCode::SERVICE_UNAVAILABLE, other),
        }
    }

    fn status(&self) -> Response<String> {
        let history = self.history.lock();
        let has_policy = self.gate.phase() != Phase::Starting;
        let status = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "state": self.state(),
            "revision": has_policy.then(|| self.gate.policy().revision().clone()),
            "listeners": self.listeners,
            "last_reload": history.last_reload,
            "last_selftest": history.last_selftest,
        });
        as_json(StatusCode::OK, &status)
    }

    fn state(&self) -> &'static str {
        match (self.gate.life(), self.gate.phase()) {
            (Life::Draining | Life::Stopping, _) => "draining",
            (Life::Running, Phase::Starting) => "starting",
            (Life::Running, Phase::Enforcing) => "ready",
            (Life::Running, Phase::Halted) => "halted",
        }
    }
}

fn text(status: StatusCode, line: &str) -> Response<String> {
    respond(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

fn problem(status: StatusCode, error: &str) -> Response<String> {
    as_json(status, &json!({ "error": error }))
}

fn as_json(status: StatusCode, value: &Value) -> Response<String> {
    respond(status, "application/json", format!("{value:#}\n"))
}

fn respond(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
