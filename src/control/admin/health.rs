//! The routes that anyone who reaches the admin listener may ask.

use http::StatusCode;
use serde_json::{Value, json};

use super::Admin;
use super::reply::{Reply, as_json, problem, respond, text};
use crate::authz::Readiness;

impl Admin {
    pub(super) fn metrics(&self) -> Reply {
        self.departure.note_scrape();
        match self.gate.metrics.render() {
            Ok(metrics) => respond(StatusCode::OK, prometheus::TEXT_FORMAT, metrics),
            Err(error) => problem(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
        }
    }

    pub(super) fn readiness(&self) -> Reply {
        match self.state() {
            "ready" => text(StatusCode::OK, "ready"),
            other => text(StatusCode::SERVICE_UNAVAILABLE, other),
        }
    }

    pub(super) fn status(&self) -> Reply {
        let history = self.history.lock();
        let has_policy = self.gate.readiness() != Readiness::Starting;
        let status = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "state": self.state(),
            "revision": has_policy.then(|| self.gate.policy().revision().clone()),
            "listeners": self.listeners,
            "firewall": self.firewall_status(),
            "last_reload": history.last_reload,
            "last_selftest": history.last_selftest,
        });
        as_json(StatusCode::OK, &status)
    }

    fn firewall_status(&self) -> Value {
        let Some(firewall) = &self.firewall else {
            let detail = "No firewall is tested. The self-test covers only the proxy's own \
                          listeners, including those in attached namespaces, so it does not show \
                          that other clients have no way around the proxy. Use --sidecar or \
                          --gateway, or run `sandgate verify` in a sandbox.";
            return json!({"mode": "none", "verified": null, "detail": detail});
        };
        let report = firewall.latest_report();
        let detail = match report.failures.first() {
            Some(failure) => failure.clone(),
            None if report.probes == 0 => "The first probes have not ended yet.".into(),
            None => format!("{} probes through the firewall passed.", report.probes),
        };
        json!({"mode": firewall.mode.as_str(), "verified": firewall.is_verified(), "detail": detail})
    }

    pub(super) fn state(&self) -> &'static str {
        match self.gate.readiness() {
            _ if self.departure.has_begun() => "draining",
            Readiness::Starting => "starting",
            Readiness::Enforcing if self.gate.is_audit_unavailable() => "audit_unavailable",
            Readiness::Enforcing if self.firewall.as_ref().is_some_and(|it| !it.is_verified()) => {
                "firewall_unverified"
            }
            Readiness::Enforcing => "ready",
            Readiness::Halted => "halted",
        }
    }
}
