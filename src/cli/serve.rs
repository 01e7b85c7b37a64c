//! `sandgate serve`

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use super::{Status, invalid, invalid_policy, parse_duration, parse_interval};
use crate::observe::console;
use crate::server::{self, Config, Error, Settings};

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

    /// A name server, as ADDRESS or ADDRESS:PORT; repeatable [default: the system's]
    #[arg(long, value_name = "ADDR", env = "SANDGATE_RESOLVER")]
    #[arg(value_delimiter = ',', value_parser = parse_resolver)]
    resolver: Vec<SocketAddr>,

    /// PEM roots to trust for origins, beside the system's
    #[arg(long, value_name = "FILE", env = "SANDGATE_UPSTREAM_CA")]
    upstream_ca: Option<PathBuf>,

    /// How long a connection may carry nothing before it is closed
    #[arg(long, value_name = "DURATION", env = "SANDGATE_IDLE_TIMEOUT", default_value = "10m")]
    #[arg(value_parser = parse_interval)]
    idle_timeout: Duration,

    /// How often the policy in force is probed
    #[arg(long, value_name = "DURATION", env = "SANDGATE_SELFTEST_INTERVAL", default_value = "5m")]
    #[arg(value_parser = parse_interval)]
    selftest_interval: Duration,

    /// How long SIGTERM waits for open connections
    #[arg(long, value_name = "DURATION", env = "SANDGATE_DRAIN", default_value = "30s")]
    #[arg(value_parser = parse_duration)]
    drain: Duration,
}

pub fn run(args: Args) -> Status {
    let Args {
        policy,
        listen,
        admin,
        audit_log,
        upstream_ca,
        idle_timeout,
        selftest_interval,
        drain,
        ..
    } = args;
    let settings = Settings {
        audit_log,
        resolvers: args.resolver,
        upstream_ca,
        idle_timeout,
        selftest_interval,
    };
    match server::serve(Config { settings, policy, listen, admin, drain }) {
        Ok(()) => Status::Success,
        Err(Error::Policy(error)) => invalid_policy(&error),
        Err(error @ Error::Setup(_)) => invalid(error),
        Err(error @ (Error::Selftest(_) | Error::System(_))) => {
            console::error(error);
            Status::Finding
        }
    }
}

fn parse_listener(text: &str) -> Result<SocketAddr, &'static str> {
    let address = text.trim().parse();
    address.map_err(|_| "write an address and a port, such as 127.0.0.1:3128 or [::]:3128")
}

fn parse_resolver(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim();
    let address = text.parse().or_else(|_| text.parse().map(|ip: IpAddr| (ip, 53).into()));
    address.map_err(|_| "write an address, with or without a port, such as 192.0.2.53")
}
