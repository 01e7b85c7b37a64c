//! The gate's no, and the other ways in which an attempt can come to nothing.

use std::time::Duration;

use crate::model::{CloseReason, Failure, Reason, RequestError, Target};
use crate::telemetry::EventId;

/// Only the gate makes one, and it logs and counts each as it does.
#[derive(Debug)]
#[non_exhaustive]
pub struct Refusal {
    pub id: EventId,
    pub cause: Cause,
    /// One line of plain ASCII.
    pub summary: String,
    pub remedy: Option<String>,
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Denied(Reason),
    Malformed(RequestError),
    /// The policy had nothing against it.
    Failed(Failure),
}

impl Refusal {
    /// Why a tunnel ends, if this happens inside it.
    pub fn close_reason(&self) -> CloseReason {
        match self.cause {
            Cause::Denied(_) | Cause::Malformed(_) => CloseReason::Denied,
            Cause::Failed(_) => CloseReason::Reset,
        }
    }
}

pub(super) fn describe(failure: Failure, target: &Target) -> String {
    let what = match failure {
        Failure::DnsError => "its name could not be resolved",
        Failure::DnsTimeout => "the name server did not answer",
        Failure::Unroutable => "the proxy has no route to it",
        Failure::ConnectionRefused => "it refused the connection",
        Failure::ConnectionTimeout => "it did not accept the connection in time",
        Failure::ConnectionTerminated => "it closed the connection early",
        Failure::TlsCertificate => "its certificate could not be verified",
        Failure::TlsProtocol => "the TLS handshake with it failed",
        Failure::HttpProtocol => "its reply is not valid HTTP",
        Failure::ResponseTimeout => "it did not reply in time",
        Failure::UpstreamProxy => "the upstream proxy is out of reach, or does not accept us",
        Failure::UpstreamRefusal => "the upstream proxy refused it, or could not reach it",
        Failure::ContentCoding => {
            "its reply is compressed, so that no secret could be masked in it"
        }
        Failure::ClientTls => "the client's TLS handshake with the proxy failed",
        Failure::SecretUnavailable => "the proxy cannot read the secret for it",
        Failure::Internal => "the proxy is out of resources",
    };
    format!("{target} is allowed, but {what}")
}
