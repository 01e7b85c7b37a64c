//! `sandgate learn`

use std::path::PathBuf;
use std::time::SystemTime;

use super::{Status, invalid, invalid_policy, logs, print_whole};
use crate::control::source;
use crate::review::Learner;

#[derive(clap::Args)]
pub struct Args {
    /// Audit logs; `-` is standard input
    #[arg(value_name = "AUDIT", required = true)]
    logs: Vec<PathBuf>,

    /// Print only what this policy lacks
    #[arg(long, value_name = "PATH")]
    policy: Option<PathBuf>,
}

pub fn run(args: &Args) -> Status {
    let mut learner = match args.policy.as_deref().map(source::load).transpose() {
        Ok(base) => Learner::new(base, SystemTime::now()),
        Err(error) => return invalid_policy(&error),
    };
    match logs::read(&args.logs, |audit_record| learner.take(audit_record)) {
        Ok(_) => print_whole(learner.propose().0),
        Err(why) => invalid(why),
    }
}
