//! `sandgate serve`

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::gate_args::{GateArgs, report};
use super::{Status, parse_duration};
use crate::server::{self, Config};

#[derive(clap::Args)]
pub struct Args {
    /// A policy file, or a folder of them [default: deny everything]
    #[arg(long, value_name = "PATH", env = "SANDGATE_POLICY")]
    policy: Option<PathBuf>,

    /// Where sandboxes reach the proxy; repeatable
    #[arg(long, value_name = "ADDR", env = "SANDGATE_LISTEN", default_value = "127.0.0.1:3128")]
    #[arg(value_delimiter = ',', value_parser = parse_listener)]
    listen: Vec<SocketAddr>,

    /// Where to serve metrics, health and status
    #[arg(long, value_name = "ADDR", env = "SANDGATE_ADMIN", default_value = "127.0.0.1:9128")]
    #[arg(value_parser = parse_listener)]
    admin: SocketAddr,

    /// The file to append the audit log to, reopened on SIGHUP; `-` is standard output
    #[arg(long, value_name = "FILE", env = "SANDGATE_AUDIT_LOG", default_value = "-")]
    audit_log: PathBuf,

    #[command(flatten)]
    gate: GateArgs,

    /// How long SIGTERM waits for open connections
    #[arg(long, value_name = "DURATION", env = "SANDGATE_DRAIN", default_value = "30s")]
    #[arg(value_parser = parse_duration)]
    drain: Duration,
}

pub fn run(args: Args) -> Status {
    let Args { policy, listen, admin, audit_log, gate, drain } = args;
    match server::serve(Config {
        settings: gate.settings(Some(audit_log)),
        policy,
        listen,
        admin,
        drain,
    }) {
        Ok(()) => Status::Success,
        Err(error) => report(&error, Status::Finding),
    }
}

fn parse_listener(text: &str) -> Result<SocketAddr, &'static str> {
    let address = text.trim().parse();
    address.map_err(|_| "write an address and a port, such as 127.0.0.1:3128 or [::]:3128")
}
