//! `sandgate health` calls `/readyz`, for container images that have no other HTTP client.

use http::Method;

use super::admin_client::AdminClient;
use super::output::{Status, print};
use crate::telemetry::console;

/// Check whether a running proxy is ready
///
/// The exit status is 0 if the proxy is ready, and 1 if it is not or cannot be reached. Use this as
/// a container's health check.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    admin: AdminClient,
}

pub fn run(args: &Args) -> Status {
    match args.admin.call(Method::GET, "/readyz", b"", String::new()) {
        Ok(_) => {
            print("ready");
            Status::Success
        }
        Err(error) => {
            console::error(error);
            Status::Failure
        }
    }
}
