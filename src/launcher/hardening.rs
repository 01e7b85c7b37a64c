//! The confinement that flags add to the network's, and what sandgate does about it at exit.

use std::path::{Path, PathBuf};

use super::approval_guard::ApprovalGuard;
use super::approvals;
use super::layout::{Access, Layout};
use super::limits::Limits;
use super::tracked_policy::TrackedPolicy;
use super::variables::Variables;
use super::{leftovers, quarantine};
use crate::telemetry::{console, printable};

pub struct Hardening {
    pub layout: Layout,
    pub limits: Limits,
    pub variables: Variables,
    /// Whether all user ids stay usable, as `--keep-users` asks.
    pub keeps_users: bool,
    pub(super) approval_guard: ApprovalGuard,
    tracked_policy: Option<TrackedPolicy>,
    baseline: leftovers::Baseline,
}

impl Hardening {
    /// `fixed_policy` is the policy's path, unless it will be read again.
    pub fn new(
        layout: Layout,
        limits: Limits,
        variables: Variables,
        keeps_users: bool,
        fixed_policy: Option<&Path>,
    ) -> Self {
        // An isolated command must leave nothing that takes effect later, unless `--write` names it.
        let may_change = |policy: &TrackedPolicy| {
            !layout.is_isolated()
                || layout.access(&policy.path) == Some(Access::Overlay)
                || layout.outputs.contains(&policy.path)
        };
        let tracked_policy = fixed_policy.and_then(TrackedPolicy::find).filter(may_change);
        let is_writable = |folder: &PathBuf| {
            let real = folder.canonicalize().unwrap_or(folder.clone());
            !layout.is_isolated() || layout.access(&real) == Some(Access::Write)
        };
        let approval_guard = ApprovalGuard::start(
            approvals::folder_paths().into_iter().filter(is_writable).collect(),
        );
        let baseline = leftovers::Baseline::new(&layout);
        Self { layout, limits, variables, keeps_users, approval_guard, tracked_policy, baseline }
    }

    /// Returns the paths to mount read-only, which are `protected` without a tracked policy.
    pub fn read_only_among(&self, protected: &[PathBuf]) -> Vec<PathBuf> {
        let tracked = self.tracked_policy.as_ref().map(|policy| &policy.path);
        protected.iter().filter(|&path| Some(path) != tracked).cloned().collect()
    }

    /// Call this once every process of the sandbox is gone.
    pub fn check_at_exit(&self) {
        self.approval_guard.withdraw_if_replaced();
        for path in &self.layout.kept_missing {
            let warning = quarantine::keep_missing(path).unwrap_or_else(|error| {
                Some(format!("{error}. Git takes commands from that file, so review it"))
            });
            warning.inspect(|warning| console::warn(printable(warning)));
        }
        leftovers::report(&self.layout, &self.baseline);
        if let Some(policy) = &self.tracked_policy {
            policy.report_change();
        }
    }
}
