//! Follows a branch or a tag of a Git repository, by running the installed `git`.
//!
//! On each poll, `watcher` calls `fetch`, which resolves `--git-ref` (`reference`), downloads the
//! commit (`transport`) and checks that it descends from the last good one (`ancestry`,
//! `last_good`). The watcher then verifies the commit's `signature` and reads the policy's files
//! from its `tree`. Every command runs in a local bare `repository`.

mod ancestry;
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
