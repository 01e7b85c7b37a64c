//! What `serve` and `run` have in common.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::{Status, invalid, invalid_policy};
use crate::authz::{Capacity, Options};
use crate::control::{Error, Settings};
use crate::inbound::descriptors::DescriptorBudget;
use crate::model::parse_interval;
use crate::telemetry::console;

#[derive(clap::Args)]
pub struct GateArgs {
    /// A name server, as ADDRESS or ADDRESS:PORT; repeatable [default: the system's]
    #[arg(long, value_name = "ADDR", env = "SANDGATE_RESOLVER")]
    #[arg(value_delimiter = ',', value_parser = parse_resolver)]
    resolver: Vec<SocketAddr>,

    /// PEM roots to trust for origins, beside the system's
    #[arg(long, value_name = "FILE", env = "SANDGATE_UPSTREAM_CA")]
    upstream_ca: Option<PathBuf>,

    /// Go out through this proxy: http://[USER:PASSWORD@]HOST:PORT
    // Parsed later, since clap would quote a wrong one, password and all.
    #[arg(long, value_name = "URL", env = "SANDGATE_UPSTREAM_PROXY", hide_env_values = true)]
    upstream_proxy: Option<String>,

    /// How long a connection may carry nothing before it is closed
    #[arg(long, value_name = "DURATION", env = "SANDGATE_IDLE_TIMEOUT", default_value = "10m")]
    #[arg(value_parser = parse_interval)]
    idle_timeout: Duration,

    /// The most connections from clients, and again to origins [default: what the descriptors allow]
    #[arg(long, value_name = "COUNT", env = "SANDGATE_MAX_CONNECTIONS")]
    max_connections: Option<NonZeroUsize>,

    /// The most of those for one client [default: half, or all if there is only one sandbox]
    #[arg(long, value_name = "COUNT", env = "SANDGATE_MAX_CONNECTIONS_PER_CLIENT")]
    max_connections_per_client: Option<NonZeroUsize>,

    /// Refuse new traffic for as long as the audit log cannot be written
    #[arg(long, env = "SANDGATE_AUDIT_REQUIRED")]
    audit_required: bool,

    /// Always copy a tunnel's bytes, and never splice them
    #[arg(long, env = "SANDGATE_NO_SPLICE")]
    no_splice: bool,

    /// How often the policy in force is probed
    #[arg(long, value_name = "DURATION", env = "SANDGATE_SELFTEST_INTERVAL", default_value = "5m")]
    #[arg(value_parser = parse_interval)]
    selftest_interval: Duration,
}

impl GateArgs {
    pub fn settings(
        self,
        audit_log: Option<PathBuf>,
        has_one_client: bool,
    ) -> Result<Settings, Error> {
        if self.audit_required && audit_log.is_none() {
            return Err(Error::Setup("--audit-required needs a log: give --audit-log".into()));
        }
        let upstream_proxy =
            self.upstream_proxy.filter(|url| !url.is_empty()).map(|url| url.parse());
        let upstream_proxy = upstream_proxy
            .transpose()
            .map_err(|fix| Error::Setup(format!("--upstream-proxy is not valid: {fix}")))?;
        let in_all = self
            .max_connections
            .map_or_else(|| DescriptorBudget::available().connections(), usize::from);
        let share = if has_one_client { in_all } else { in_all.div_ceil(2) };
        let capacity = Capacity {
            in_all,
            per_client: self.max_connections_per_client.map_or(share, usize::from),
        };
        let (idle_timeout, is_audit_required) = (self.idle_timeout, self.audit_required);
        Ok(Settings {
            audit_log,
            resolvers: self.resolver,
            upstream_ca: self.upstream_ca,
            ca: None,
            secrets: Arc::default(),
            gate: Options { idle_timeout, upstream_proxy, capacity, is_audit_required },
            may_splice: !self.no_splice,
            selftest_interval: self.selftest_interval,
        })
    }
}

/// Prints why a proxy ended. The status is `otherwise` unless the user's input was at fault.
pub fn report(error: &Error, otherwise: Status) -> Status {
    match error {
        Error::Policy(error) => invalid_policy(error),
        Error::Setup(_) => invalid(error),
        Error::Selftest(_) | Error::System(_) => {
            console::error(error);
            otherwise
        }
    }
}

fn parse_resolver(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim();
    let address = text.parse().or_else(|_| text.parse().map(|ip: IpAddr| (ip, 53).into()));
    address.map_err(|_| "write an address, with or without a port, such as 192.0.2.53")
}
