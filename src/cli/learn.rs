//! `sandgate learn` streams audit logs into a `Learner`, and prints the policy that it proposes.

use std::path::PathBuf;
use std::time::SystemTime;

use super::audit_logs;
use super::output::{Status, invalid_input, invalid_policy, print_document};
use crate::control::source;
use crate::review::Learner;
use crate::telemetry::console;

/// Propose allow rules from the traffic in audit logs
///
/// This prints a policy with one rule for each host and port that sandboxes tried to reach. It
/// leaves out anything that a deny rule or the check for private addresses refused. Untrusted code
/// chose these hosts, so review each rule before you use it.
#[derive(clap::Args)]
pub struct Args {
    /// Audit log files. Use `-` for standard input
    #[arg(value_name = "AUDIT", required = true)]
    logs: Vec<PathBuf>,

    /// Print only the rules that are missing from this policy
    #[arg(long, value_name = "PATH")]
    policy: Option<PathBuf>,
}

pub fn run(args: &Args) -> Status {
    let base = match args.policy.as_deref().map(source::load).transpose() {
        Ok(base) => base,
        Err(error) => return invalid_policy(&error),
    };
    let mut learner = Learner::new(base, SystemTime::now());
    if let Err(error) = audit_logs::read(&args.logs, |record| learner.add_record(record)) {
        return invalid_input(error);
    }
    learner.omissions().into_iter().for_each(console::warn);
    let (policy, _rule_count) = learner.propose();
    print_document(policy)
}
