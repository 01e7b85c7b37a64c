//! Follows a branch or a tag of a Git repository, by running the installed `git`.
//!
//! On each poll, `watcher` calls `fetch`, which resolves `--git-ref` (`reference`), downloads the
//! commit (`transport`) and checks that it descends from the last good one (`ancestry`,
//! `last_good`). The commit comes without file contents, so `blobs` downloads those of the policy.
//! The watcher then verifies the commit's `signature` and reads the policy's files from its `tree`.
//! Every command runs in a local bare `repository`, and `cleanup` removes what a killed one leaves.

mod ancestry;
mod blobs;
mod cleanup;
mod fetch;
mod last_good;
mod reference;
mod remote;
mod repository;
mod signature;
mod transport;
mod tree;
mod watcher;

pub use last_good::LastGoodRef;
pub use remote::Remote;
pub use repository::Workspace;
pub use watcher::{GitWatcher, InitialPolicies};
