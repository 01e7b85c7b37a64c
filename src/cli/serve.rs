//! `sandgate serve`

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::Status;
use super::gate_args::{GateArgs, report};
use super::git_args::GitArgs;
use crate::authz::Sandbox;
use crate::control;
use crate::control::source::Location;
use crate::control::{Config, FirewallMode, Settings};
use crate::model::parse_duration;
use crate::netns::LinkPattern;
use crate::policy::{DEFAULT_PROFILE, SecretSource};
use crate::secrets::{CertificateAuthority, SecretStore};

#[derive(clap::Args)]
pub struct Args {
    /// A policy file, or a folder of them [default: deny everything]
    #[arg(long, value_name = "PATH", env = "SANDGATE_POLICY")]
    policy: Option<PathBuf>,

    /// A folder in which to keep the last good commit and the registered sandboxes
    #[arg(long, value_name = "DIR", env = "SANDGATE_STATE_DIR")]
    state_dir: Option<PathBuf>,

    /// Where sandboxes reach the proxy, by HTTP or SOCKS5; repeatable
    #[arg(long, value_name = "ADDR", env = "SANDGATE_LISTEN", default_value = "127.0.0.1:3128")]
    #[arg(value_delimiter = ',', value_parser = parse_listener)]
    listen: Vec<SocketAddr>,

    /// Where a firewall redirects the sandboxes' TCP to
    #[arg(long, value_name = "ADDR", env = "SANDGATE_TRANSPARENT", value_parser = parse_listener)]
    transparent: Option<SocketAddr>,

    /// Where a firewall redirects the sandboxes' DNS to
    #[arg(long, value_name = "ADDR", env = "SANDGATE_DNS", value_parser = parse_listener)]
    dns: Option<SocketAddr>,

    /// Install, watch and self-test the firewall for sandboxes on links with these names, such as
    /// 'sb-*'. Needs CAP_NET_ADMIN and CAP_SYS_ADMIN
    #[arg(long, value_name = "PATTERN", env = "SANDGATE_GATEWAY")]
    #[arg(requires_all = ["transparent", "dns"])]
    gateway: Option<LinkPattern>,

    /// Self-test through the pod's firewall (sidecar.nft), and stay unready until that passes
    #[arg(long, env = "SANDGATE_SIDECAR", conflicts_with = "gateway")]
    #[arg(requires_all = ["transparent", "dns"])]
    sidecar: bool,

    /// Where to serve metrics, health and the admin API
    #[arg(long, value_name = "ADDR", env = "SANDGATE_ADMIN", default_value = "127.0.0.1:9128")]
    #[arg(value_parser = parse_listener)]
    admin: SocketAddr,

    /// The admin API's bearer token; without it, routes that list or change anything are off
    #[arg(long, value_name = "FILE", env = "SANDGATE_ADMIN_TOKEN_FILE")]
    admin_token_file: Option<PathBuf>,

    /// Accept tokens signed with this key, and ask unknown clients for one; repeatable
    #[arg(long, value_name = "FILE", env = "SANDGATE_TOKEN_KEY_FILE", value_delimiter = ',')]
    token_key_file: Vec<PathBuf>,

    /// The CA that signs for inspected hosts: a folder with ca.pem and ca.key
    #[arg(long, value_name = "DIR", env = "SANDGATE_CA_DIR")]
    ca_dir: Option<PathBuf>,

    /// A secret that the policy may name, as env:NAME or file:PATH; repeatable [default: any, or
    /// none with --policy-git]
    #[arg(long, value_name = "SOURCE", env = "SANDGATE_ALLOW_SECRET")]
    #[arg(value_delimiter = ',', value_parser = parse_secret)]
    allow_secret: Vec<SecretSource>,

    /// The file to append the audit log to, reopened on SIGHUP; `-` is standard output
    #[arg(long, value_name = "FILE", env = "SANDGATE_AUDIT_LOG", default_value = "-")]
    audit_log: PathBuf,

    #[command(flatten)]
    gate: GateArgs,

    /// How long SIGTERM waits for open connections
    #[arg(long, value_name = "DURATION", env = "SANDGATE_DRAIN", default_value = "30s")]
    #[arg(value_parser = parse_duration)]
    drain: Duration,

    /// How long SIGTERM leaves the proxy unready but still accepting, for a load balancer to notice
    #[arg(long, value_name = "DURATION", env = "SANDGATE_SHUTDOWN_DELAY", default_value = "0s")]
    #[arg(value_parser = parse_duration)]
    shutdown_delay: Duration,

    /// How long to wait, after the drain, for one last scrape of the metrics
    #[arg(long, value_name = "DURATION", env = "SANDGATE_LINGER", default_value = "0s")]
    #[arg(value_parser = parse_duration)]
    linger: Duration,

    /// Take every client for this one sandbox, as a sidecar does
    #[arg(long, value_name = "ID", env = "SANDGATE_SANDBOX", value_parser = Sandbox::parse_id)]
    #[arg(conflicts_with = "token_key_file")]
    sandbox: Option<Arc<str>>,

    /// The profile of that sandbox [default: default]
    #[arg(long, value_name = "NAME", env = "SANDGATE_PROFILE", requires = "sandbox")]
    profile: Option<Arc<str>>,

    #[command(flatten)]
    git: GitArgs,
}

pub fn run(args: Args) -> Status {
    match configure(args).and_then(control::serve) {
        Ok(()) => Status::Success,
        Err(error) => report(&error, Status::Finding),
    }
}

fn configure(args: Args) -> Result<Config, control::Error> {
    let policy = args.git.remote().map(Location::Git).or(args.policy.map(Location::Path));
    let secrets = match (&policy, &args.allow_secret[..]) {
        (Some(Location::Path(_)), []) => SecretStore::default(),
        _ => SecretStore::only(args.allow_secret),
    };
    let ca = args.ca_dir.map(|folder| {
        let unusable = |why| {
            control::Error::Setup(format!("cannot use the CA in {}: {why}", folder.display()))
        };
        CertificateAuthority::load(&folder).map(Arc::new).map_err(unusable)
    });
    let (ca, secrets) = (ca.transpose()?, Arc::new(secrets));
    Ok(Config {
        settings: Settings {
            ca,
            secrets,
            ..args.gate.settings(Some(args.audit_log), args.sandbox.is_some())?
        },
        policy: policy.unwrap_or(Location::Nowhere),
        state_dir: args.state_dir,
        listen: args.listen,
        transparent: args.transparent,
        dns: args.dns,
        firewall: args
            .gateway
            .map(FirewallMode::Gateway)
            .or(args.sidecar.then_some(FirewallMode::Sidecar)),
        admin: args.admin,
        admin_token_file: args.admin_token_file,
        token_key_files: args.token_key_file,
        drain: args.drain,
        shutdown_delay: args.shutdown_delay,
        linger: args.linger,
        sandbox: args.sandbox.map(|id| (id, args.profile.unwrap_or(DEFAULT_PROFILE.into()))),
    })
}

fn parse_listener(text: &str) -> Result<SocketAddr, &'static str> {
    let address = text.trim().parse();
    address.map_err(|_| "write an address and a port, such as 127.0.0.1:3128 or [::]:3128")
}

fn parse_secret(text: &str) -> Result<SecretSource, &'static str> {
    match text.trim().split_once(':') {
        Some(("env", name)) => Ok(SecretSource::Variable(name.into())),
        Some(("file", path)) => Ok(SecretSource::File(path.into())),
        _ => Err("write env:NAME or file:PATH"),
    }
}
