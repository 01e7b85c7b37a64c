//! The routes that list or change something, and so need the bearer token.

use std::time::{Duration, SystemTime};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use http::{HeaderMap, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;
use serde_json::json;
use tokio::time::timeout;

use super::Admin;
use super::reply::{Reply, as_json, problem, with_field};
use crate::control::blocking;
use crate::control::sandboxes::{Objection, Registration};
use crate::secrets::read_secret;
use crate::telemetry::PolicyResult;

const MAX_BODY_LEN: usize = 16 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const RELOAD_TIMEOUT: Duration = Duration::from_secs(90);

/// An id is as it stands in the URL.
pub enum Order<'a> {
    Reload,
    List,
    Get(&'a str),
    Put(&'a str, Incoming),
    Delete(&'a str),
}

type Outcome<T = Reply> = Result<T, Box<Reply>>;

impl Admin {
    pub(super) async fn obey(&self, fields: &HeaderMap, order: Order<'_>) -> Outcome {
        self.authorise(fields).await?;
        let decoded = |id| percent_decode_str(id).decode_utf8_lossy();
        let unknown = || refusal(StatusCode::NOT_FOUND, "no sandbox has that id");
        match order {
            Order::List => Ok(as_json(StatusCode::OK, &json!({ "sandboxes": self.pool.list() }))),
            Order::Get(id) => Ok(as_json(
                StatusCode::OK,
                &json!(self.pool.get(&decoded(id)).ok_or_else(unknown)?),
            )),
            Order::Delete(id) => match self.pool.remove(&decoded(id).into()).await? {
                true => Ok(no_content()),
                false => Err(unknown()),
            },
            _ if matches!(self.state(), "starting" | "draining") => Err(refusal(
                StatusCode::SERVICE_UNAVAILABLE,
                &format!("the proxy is {}", self.state()),
            )),
            Order::Reload => self.reload().await,
            Order::Put(id, body) => {
                let body = read(body).await?;
                let registration = Registration::parse(&decoded(id), &body, SystemTime::now())
                    .map_err(|why| refusal(StatusCode::BAD_REQUEST, &why))?;
                let (entry, is_new) = self.pool.put(registration).await?;
                Ok(as_json(
                    if is_new { StatusCode::CREATED } else { StatusCode::OK },
                    &json!(entry),
                ))
            }
        }
    }

    /// The file is read each time, so that the token can be rotated.
    async fn authorise(&self, fields: &HeaderMap) -> Outcome<()> {
        let off = "this route is off: start the proxy with --admin-token-file";
        let path = self.token_file.clone().ok_or_else(|| refusal(StatusCode::FORBIDDEN, off))?;
        let token = blocking(move || read_secret(&path)).await.map_err(|error| {
            refusal(
                StatusCode::SERVICE_UNAVAILABLE,
                &format!("cannot read the token's file: {error}"),
            )
        })?;
        let field = fields.get(AUTHORIZATION).and_then(|f| f.as_bytes().split_at_checked(7));
        let bearer = field.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
        let offered = bearer.map(|(_, offered)| offered.trim_ascii()).unwrap_or_default();
        // As digests, so that not even its length shows in the time.
        let [offered, token] = [offered, &token].map(|secret| digest(&SHA256, secret));
        verify_slices_are_equal(offered.as_ref(), token.as_ref()).map_err(|_| {
            let fix = "send the content of --admin-token-file as `Authorization: Bearer TOKEN`";
            with_field(problem(StatusCode::UNAUTHORIZED, fix), WWW_AUTHENTICATE, "Bearer").into()
        })
    }

    async fn reload(&self) -> Outcome {
        let none = "there is nothing to reload: the proxy was started with no policy";
        let reload_handle =
            self.reload_handle.as_ref().ok_or_else(|| refusal(StatusCode::CONFLICT, none))?;
        let Ok(Ok(change)) = timeout(RELOAD_TIMEOUT, reload_handle.send()).await else {
            let late = "the policy has not loaded yet: /v1/status will show what becomes of it";
            return Err(refusal(StatusCode::SERVICE_UNAVAILABLE, late));
        };
        let status = match change.result {
            PolicyResult::Applied => StatusCode::OK,
            PolicyResult::Rejected => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Ok(as_json(status, &json!(change)))
    }
}

impl From<Objection> for Box<Reply> {
    fn from(objection: Objection) -> Self {
        match objection {
            Objection::Unfit(why) => refusal(StatusCode::UNPROCESSABLE_ENTITY, &why),
            Objection::Taken(why) => refusal(StatusCode::CONFLICT, &why),
            Objection::Unsaved(why) => refusal(StatusCode::INTERNAL_SERVER_ERROR, &why),
        }
    }
}

async fn read(body: Incoming) -> Outcome<bytes::Bytes> {
    match timeout(BODY_TIMEOUT, Limited::new(body, MAX_BODY_LEN).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            Err(refusal(StatusCode::PAYLOAD_TOO_LARGE, "the body is over 16 KiB"))
        }
        _ => Err(refusal(StatusCode::BAD_REQUEST, "the body did not arrive whole in 10 seconds")),
    }
}

fn no_content() -> Reply {
    let mut reply = Reply::default();
    *reply.status_mut() = StatusCode::NO_CONTENT;
    reply
}

fn refusal(status: StatusCode, why: &str) -> Box<Reply> {
    problem(status, why).into()
}
