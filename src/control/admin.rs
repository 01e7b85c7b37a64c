//! The admin listener. `docs/openapi.yaml` describes it.

mod control;
mod departure;
mod health;
mod reply;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use control::Order;
pub use departure::Departure;
use http::header::ALLOW;
use http::{Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use reply::{Reply, problem, text, with_field};
use tokio::task::JoinSet;

use super::firewall::Firewall;
use super::sandboxes::SandboxManager;
use super::source::ReloadHandle;
use super::supervisor::History;
use crate::authz::Gate;
use crate::inbound::Listener;
use crate::inbound::descriptors::SpareDescriptors;

const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD_LEN: usize = 16 * 1024;
const MAX_CONNECTIONS: usize = 256;

pub struct Admin {
    pub gate: Arc<Gate>,
    pub history: Arc<Mutex<History>>,
    pub listeners: Vec<SocketAddr>,
    pub firewall: Option<Arc<Firewall>>,
    pub pool: Arc<SandboxManager>,
    pub reload_handle: Option<ReloadHandle>,
    pub token_file: Option<PathBuf>,
    pub departure: Arc<Departure>,
}

impl Admin {
    pub async fn serve(self, listener: Listener) {
        let admin = Arc::new(self);
        let mut builder = Builder::new();
        builder
            .timer(TokioTimer::new())
            .half_close(true)
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD_LEN);
        let (mut spares, mut connections) = (SpareDescriptors::default(), JoinSet::new());
        loop {
            spares.refill();
            let (stream, _) = tokio::select! {
                biased;
                Some(_) = connections.join_next() => continue,
                accepted = listener.accept_using(&mut spares), if connections.len() < MAX_CONNECTIONS => accepted,
            };
            let admin = admin.clone();
            // In a task of its own, so that a client that leaves cannot stop a change half-way.
            let service = service_fn(move |request| tokio::spawn(admin.clone().answer(request)));
            connections.spawn(builder.serve_connection(TokioIo::new(stream), service));
        }
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Reply {
        let (head, body) = request.into_parts();
        let path = head.uri.path();
        let order = match (head.method.as_str(), path, path.strip_prefix("/v1/sandboxes/")) {
            ("GET" | "HEAD", "/metrics", _) => return self.metrics(),
            ("GET" | "HEAD", "/healthz", _) => return text(StatusCode::OK, "ok"),
            ("GET" | "HEAD", "/readyz", _) => return self.readiness(),
            ("GET" | "HEAD", "/v1/status", _) => return self.status(),
            ("GET" | "HEAD", "/v1/sandboxes", _) => Order::List,
            ("GET" | "HEAD", _, Some(id)) => Order::Get(id),
            ("PUT", _, Some(id)) => Order::Put(id, body),
            ("DELETE", _, Some(id)) => Order::Delete(id),
            ("POST", "/v1/reload", _) => Order::Reload,
            (_, "/metrics" | "/healthz" | "/readyz" | "/v1/status" | "/v1/sandboxes", _) => {
                return only("GET, HEAD");
            }
            (_, "/v1/reload", _) => return only("POST"),
            (_, _, Some(_)) => return only("GET, HEAD, PUT, DELETE"),
            _ => {
                let routes = "no such route: try /metrics, /healthz, /readyz, /v1/status, \
                              /v1/reload or /v1/sandboxes";
                return problem(StatusCode::NOT_FOUND, routes);
            }
        };
        self.obey(&head.headers, order).await.unwrap_or_else(|refusal| *refusal)
    }
}

fn only(methods: &'static str) -> Reply {
    let reply = problem(StatusCode::METHOD_NOT_ALLOWED, &format!("this route takes {methods}"));
    with_field(reply, ALLOW, methods)
}
