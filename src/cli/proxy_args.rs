//! The flags and the error reporting that `serve` and `run` share, since both start a proxy.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::output::{Status, invalid_input, invalid_policy};
use crate::authz::{Capacity, Options};
use crate::control::{Error, Settings};
use crate::inbound::descriptors::DescriptorBudget;
use crate::model::parse_interval;
use crate::telemetry::console;

const DNS_PORT: u16 = 53;

#[derive(clap::Args)]
#[command(next_help_heading = "Proxy options")]
pub struct ProxyArgs {
    /// DNS server that the proxy queries, as IP or IP:PORT. Can be repeated [default: the system's
    /// DNS servers]
    #[arg(long, value_name = "ADDR", env = "SANDGATE_RESOLVER")]
    #[arg(value_delimiter = ',', value_parser = parse_resolver)]
    resolver: Vec<SocketAddr>,

    /// PEM file of CA certificates to trust, in addition to the system's, when the proxy itself
    /// connects to an origin server over TLS
    #[arg(long, value_name = "FILE", env = "SANDGATE_UPSTREAM_CA")]
    upstream_ca: Option<PathBuf>,

    /// Send outgoing connections through another proxy, given as http://[USER:PASSWORD@]HOST:PORT
    // This is parsed in `into_settings`, because clap would print an invalid URL with its password.
    #[arg(long, value_name = "URL", env = "SANDGATE_UPSTREAM_PROXY", hide_env_values = true)]
    upstream_proxy: Option<String>,

    /// Close a connection after it has carried no data for this long
    #[arg(long, value_name = "DURATION", env = "SANDGATE_IDLE_TIMEOUT", default_value = "10m")]
    #[arg(value_parser = parse_interval)]
    idle_timeout: Duration,

    /// Maximum number of client connections. The same limit applies separately to connections to
    /// origin servers [default: as many as the open-file limit allows]
    #[arg(long, value_name = "COUNT", env = "SANDGATE_MAX_CONNECTIONS")]
    max_connections: Option<NonZeroUsize>,

    /// Maximum number of connections for one client [default: half of --max-connections, or all of
    /// them if the proxy serves only one sandbox]
    #[arg(long, value_name = "COUNT", env = "SANDGATE_MAX_CONNECTIONS_PER_CLIENT")]
    max_connections_per_client: Option<NonZeroUsize>,

    /// Refuse new traffic while the audit log cannot be written
    #[arg(long, env = "SANDGATE_AUDIT_REQUIRED")]
    audit_required: bool,

    /// Do not use the splice system call to relay data. Use this if the kernel or a seccomp filter
    /// does not permit it
    #[arg(long, env = "SANDGATE_NO_SPLICE")]
    no_splice: bool,

    /// How often to run the self-test, in which the proxy sends probes through itself to confirm
    /// that it enforces the policy
    #[arg(long, value_name = "DURATION", env = "SANDGATE_SELFTEST_INTERVAL", default_value = "5m")]
    #[arg(value_parser = parse_interval)]
    selftest_interval: Duration,
}

/// How many sandboxes the proxy serves. This sets the default connection limit for each.
#[derive(Clone, Copy)]
pub enum SandboxCount {
    One,
    Many,
}

impl ProxyArgs {
    /// Returns the proxy's settings. The caller fills in the CA and the secrets.
    pub fn into_settings(
        self,
        audit_log: Option<PathBuf>,
        sandboxes: SandboxCount,
    ) -> Result<Settings, Error> {
        if self.audit_required && audit_log.is_none() {
            return Err(Error::Setup(
                "--audit-required needs an audit log: add --audit-log FILE".into(),
            ));
        }
        let upstream_proxy = match self.upstream_proxy.as_deref() {
            None | Some("") => None,
            Some(url) => Some(url.parse().map_err(|error| {
                Error::Setup(format!("--upstream-proxy is not valid: {error}"))
            })?),
        };
        let total = match self.max_connections {
            Some(count) => count.get(),
            None => DescriptorBudget::available().connections(),
        };
        let per_client = match (self.max_connections_per_client, sandboxes) {
            (Some(count), _) => count.get(),
            (None, SandboxCount::One) => total,
            (None, SandboxCount::Many) => total.div_ceil(2),
        };
        Ok(Settings {
            audit_log,
            resolvers: self.resolver,
            upstream_ca: self.upstream_ca,
            ca: None,
            secrets: Arc::default(),
            gate: Options {
                idle_timeout: self.idle_timeout,
                upstream_proxy,
                capacity: Capacity { total, per_client },
                is_audit_required: self.audit_required,
            },
            may_splice: !self.no_splice,
            selftest_interval: self.selftest_interval,
        })
    }
}

/// Prints why the proxy stopped or did not start. Returns `failure`, unless the user's input was
/// at fault.
pub fn report_error(error: &Error, failure: Status) -> Status {
    match error {
        Error::Policy(error) => invalid_policy(error),
        Error::Setup(_) => invalid_input(error),
        Error::Selftest(_) | Error::System(_) => {
            console::error(error);
            failure
        }
    }
}

fn parse_resolver(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim();
    if let Ok(ip) = text.parse::<IpAddr>() {
        return Ok(SocketAddr::new(ip, DNS_PORT));
    }
    text.parse().map_err(|_| "expected an IP address with an optional port, such as 192.0.2.53")
}
