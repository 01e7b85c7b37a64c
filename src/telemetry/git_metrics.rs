//! The metrics of a proxy that follows a Git repository. No other proxy has them.

use std::time::SystemTime;

use prometheus::{Gauge, IntCounterVec};
use strum::VariantArray;

use super::metrics::{Metrics, opts};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum FetchResult {
    Ok,
    Failed,
    Timeout,
    /// The commit in force is no longer in the history.
    Rewritten,
}

#[derive(Clone)]
pub struct GitMetrics {
    fetches: IntCounterVec,
    last_fetch: Gauge,
}

impl GitMetrics {
    pub fn new() -> prometheus::Result<Self> {
        let fetches =
            IntCounterVec::new(opts("policy_fetches_total", "Fetches from Git."), &["result"])?;
        FetchResult::VARIANTS
            .iter()
            .for_each(|result| drop(fetches.with_label_values(&[result.into_str()])));
        let last_fetch = opts("policy_last_fetch_timestamp_seconds", "When Git last answered.");
        Ok(Self { fetches, last_fetch: Gauge::with_opts(last_fetch)? })
    }

    pub fn show_in(&self, metrics: &Metrics) -> prometheus::Result<()> {
        metrics.registry.register(Box::new(self.fetches.clone()))?;
        metrics.registry.register(Box::new(self.last_fetch.clone()))
    }

    pub fn count(&self, result: FetchResult) {
        self.fetches.with_label_values(&[result.into_str()]).inc();
        if let (FetchResult::Ok | FetchResult::Rewritten, Ok(now)) =
            (result, SystemTime::UNIX_EPOCH.elapsed())
        {
            self.last_fetch.set(now.as_secs_f64());
        }
    }
}
