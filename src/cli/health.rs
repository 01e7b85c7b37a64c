//! `sandgate health`

use http::Method;

use super::admin_client::AdminClient;
use super::{Status, print};
use crate::telemetry::console;

pub fn run(admin: &AdminClient) -> Status {
    match admin.call(Method::GET, "/readyz", b"", String::new()) {
        Ok(_) => {
            print("ready");
            Status::Success
        }
        Err(why) => {
            console::error(why);
            Status::Finding
        }
    }
}
