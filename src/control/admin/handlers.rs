//! One function for each route and method of the admin API, and the formats of their responses.
//!
//! The router in the parent module checks the bearer token before it calls a handler.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{StatusCode, Uri};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::state::{AdminState, ProxyState};
use crate::authz::Readiness;
use crate::control::blocking;
use crate::control::firewall_monitor::FirewallMonitor;
use crate::control::sandboxes::{Registration, SandboxError};
use crate::telemetry::PolicyResult;

pub const SANDBOX_PATH_PREFIX: &str = "/v1/sandboxes/";

const MAX_BODY_LEN: usize = 16 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const RELOAD_TIMEOUT: Duration = Duration::from_secs(90);

type Admin = State<Arc<AdminState>>;

pub async fn metrics(State(admin): Admin) -> Result<Response, ApiError> {
    let scrape = admin.scrapes.render(admin.gate.metrics.clone());
    match admin.shutdown.track_scrape(scrape).await {
        Ok((length, body)) => {
            let content_type = [(CONTENT_TYPE, prometheus::TEXT_FORMAT)];
            Ok((content_type, [(CONTENT_LENGTH, length)], body).into_response())
        }
        Err(error) => Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error)),
    }
}

pub async fn liveness() -> &'static str {
    "ok\n"
}

pub async fn readiness(State(admin): Admin) -> (StatusCode, String) {
    let state = admin.proxy_state();
    let status =
        if state == ProxyState::Ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, format!("{state}\n"))
}

pub async fn status(State(admin): Admin) -> Response {
    let history = admin.history.lock();
    let has_policy = admin.gate.readiness() != Readiness::Starting;
    let status = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "state": admin.proxy_state().to_string(),
        "revision": has_policy.then(|| admin.gate.policy().revision().clone()),
        "listeners": admin.listeners,
        "firewall": firewall_status(admin.firewall.as_deref()),
        "last_reload": history.last_reload,
        "last_selftest": history.last_selftest,
    });
    json_response(StatusCode::OK, &status)
}

fn firewall_status(firewall: Option<&FirewallMonitor>) -> Value {
    let Some(firewall) = firewall else {
        let detail = "No firewall is tested. The self-test covers only the proxy's own \
                      listeners, including those in attached namespaces, so it does not show \
                      that other clients have no way around the proxy. Use --sidecar or \
                      --gateway, or run `sandgate verify` in a sandbox.";
        return json!({"mode": "none", "verified": null, "detail": detail});
    };
    let report = firewall.latest_report();
    let detail = match report.failures.first() {
        Some(failure) => failure.clone(),
        None if report.probes == 0 => "The first probes have not finished yet.".into(),
        None => format!("{} probes through the firewall passed.", report.probes),
    };
    json!({"mode": firewall.mode.as_str(), "verified": firewall.is_verified(), "detail": detail})
}

pub async fn reload(State(admin): Admin) -> Result<Response, ApiError> {
    require_running(&admin)?;
    let Some(reload_handle) = &admin.reload_handle else {
        let message = "there is nothing to reload, because the proxy was started without a policy";
        return Err(ApiError::new(StatusCode::CONFLICT, message));
    };
    let Ok(Ok(change)) = timeout(RELOAD_TIMEOUT, reload_handle.request_reload()).await else {
        let message = "the reload has not finished yet: look for its result in /v1/status";
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message));
    };
    let status = match change.result {
        PolicyResult::Applied => StatusCode::OK,
        PolicyResult::Rejected => StatusCode::UNPROCESSABLE_ENTITY,
    };
    Ok(json_response(status, &json!(change)))
}

pub async fn list_sandboxes(State(admin): Admin) -> Response {
    // A large pool's list has megabytes.
    blocking(move || json_response(StatusCode::OK, &json!({ "sandboxes": admin.sandboxes.list() })))
        .await
}

pub async fn get_sandbox(State(admin): Admin, uri: Uri) -> Result<Response, ApiError> {
    let sandbox = admin.sandboxes.get(&sandbox_id(&uri))?;
    Ok(json_response(StatusCode::OK, &json!(sandbox)))
}

pub async fn put_sandbox(State(admin): Admin, uri: Uri, body: Body) -> Result<Response, ApiError> {
    require_running(&admin)?;
    let body = read_body(body).await?;
    let registration = Registration::parse(&sandbox_id(&uri), &body, SystemTime::now())
        .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
    let registered = admin.sandboxes.put(registration).await?;
    let status = if registered.is_new { StatusCode::CREATED } else { StatusCode::OK };
    Ok(json_response(status, &json!(registered.sandbox)))
}

pub async fn delete_sandbox(State(admin): Admin, uri: Uri) -> Result<StatusCode, ApiError> {
    admin.sandboxes.remove(&sandbox_id(&uri)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Returns the id in a sandbox's URL. Unlike axum's `Path`, this accepts any bytes, and leaves it to
/// the handler to report a malformed id.
fn sandbox_id(uri: &Uri) -> Arc<str> {
    let encoded = uri.path().strip_prefix(SANDBOX_PATH_PREFIX).unwrap_or_default();
    percent_decode_str(encoded).decode_utf8_lossy().into()
}

/// Refuses a change that needs the self-test, which needs a policy and open listeners.
fn require_running(admin: &AdminState) -> Result<(), ApiError> {
    match admin.proxy_state() {
        state @ (ProxyState::Starting | ProxyState::Draining) => {
            let message = format!("the proxy is {state}, so it does not accept this change");
            Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message))
        }
        ProxyState::Ready
        | ProxyState::Restoring
        | ProxyState::Halted
        | ProxyState::AuditUnavailable
        | ProxyState::FirewallUnverified => Ok(()),
    }
}

async fn read_body(body: Body) -> Result<Bytes, ApiError> {
    match timeout(BODY_TIMEOUT, Limited::new(body, MAX_BODY_LEN).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            let message = "the request body is larger than the limit of 16 KiB";
            Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message))
        }
        Ok(Err(_)) | Err(_) => {
            let message = "the request body was incomplete, or took more than 10 seconds to arrive";
            Err(ApiError::new(StatusCode::BAD_REQUEST, message))
        }
    }
}

/// Indents the JSON and ends it with a newline, because people read it with `curl`.
fn json_response(status: StatusCode, value: &Value) -> Response {
    (status, [(CONTENT_TYPE, "application/json")], format!("{value:#}\n")).into_response()
}

/// A failed request. Its response has the body `{"error": MESSAGE}`.
pub struct ApiError {
    status: StatusCode,
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        json_response(self.status, &json!({ "error": self.message }))
    }
}

impl From<SandboxError> for ApiError {
    fn from(error: SandboxError) -> Self {
        let status = match error {
            SandboxError::NotFound => StatusCode::NOT_FOUND,
            SandboxError::UnknownProfile(_) | SandboxError::Attach(_) => {
                StatusCode::UNPROCESSABLE_ENTITY
            }
            SandboxError::InUse { .. } => StatusCode::CONFLICT,
            SandboxError::RegistrationNotSaved(_) | SandboxError::RemovalNotSaved(_) => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        Self::new(status, error)
    }
}
