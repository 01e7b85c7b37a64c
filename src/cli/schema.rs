//! `sandgate schema` prints the JSON Schema that is compiled into the binary.

use super::output::{Status, print_document};
use crate::policy::SCHEMA;

/// Print the JSON Schema of policy files, for completion and validation in editors
#[derive(clap::Args)]
pub struct Args {}

pub fn run() -> Status {
    print_document(SCHEMA)
}
