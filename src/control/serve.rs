//! `serve`, from its start to its drain.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::net::UdpSocket;
use tokio::signal::unix::{SignalKind, signal};

use super::admin::{Admin, Departure};
use super::firewall::{Firewall, FirewallMode};
use super::listener_set::ListenerSet;
use super::listening::Listening;
use super::proxy::{Proxy, Settings};
use super::sandboxes::{SandboxManager, missing_profile_warning};
use super::selftest::{FirewallProber, SelfTester, Side};
use super::source::{Location, PolicySource, ReloadHandle};
use super::state_dir::StateDir;
use super::supervisor::Supervisor;
use super::token_keys::KeyFiles;
use super::{Error, runtime};
use crate::authz::{Gate, Sandbox};
use crate::inbound::{DatagramReceiver, Listener};
use crate::netns::{CurrentNamespace, Gateway, LinkPattern};
use crate::secrets::read_secret;
use crate::telemetry::console;

pub struct Config {
    pub settings: Settings,
    pub policy: Location,
    pub state_dir: Option<PathBuf>,
    pub listen: Vec<SocketAddr>,
    pub transparent: Option<SocketAddr>,
    pub dns: Option<SocketAddr>,
    pub firewall: Option<FirewallMode>,
    pub admin: SocketAddr,
    pub admin_token_file: Option<PathBuf>,
    pub token_key_files: Vec<PathBuf>,
    pub drain: Duration,
    pub shutdown_delay: Duration,
    pub linger: Duration,
    /// The id and the profile of every client, if there is only one sandbox.
    pub sandbox: Option<(Arc<str>, Arc<str>)>,
}

/// Serves until a signal ends it.
pub fn serve(config: Config) -> Result<(), Error> {
    let state =
        config.state_dir.as_deref().map(StateDir::open).transpose().map_err(Error::Setup)?;
    let mut policy_source = PolicySource::open(&config.policy, state.as_ref())?;
    if matches!(config.policy, Location::Nowhere) {
        console::warn("no --policy was given, so every request is denied");
    }
    console::detach();

    let runtime = runtime(usize::MAX)?;
    let outcome = runtime.block_on(async {
        let mut proxy = Proxy::new(&config.settings, None)?;
        let outcome = run(&mut proxy, &config, state.as_ref(), &mut policy_source).await;
        proxy.stop(matches!(outcome, Ok(true))).await;
        outcome.map(drop)
    });
    runtime.shutdown_background();
    outcome
}

/// Says whether a second signal has cut the drain short.
async fn run(
    proxy: &mut Proxy,
    config: &Config,
    state: Option<&StateDir>,
    policy_source: &mut PolicySource,
) -> Result<bool, Error> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    // A log that has reached the limit on file sizes is a full disk, and no reason to die.
    let _ignored = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
    let mut stop_signal = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let departure = Arc::new(Departure::default());
    let reload_handle = start(proxy, config, state, policy_source, departure.clone()).await?;
    let gate = proxy.gate().clone();
    loop {
        tokio::select! {
            () = stop_signal() => break,
            _ = hangup.recv() => hang_up(&gate, reload_handle.as_ref()),
            error = proxy.broken() => return Err(error.into()),
        }
    }
    departure.begin();
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    console::note("draining: a second signal stops at once");
    let leave = async {
        tokio::time::sleep(config.shutdown_delay).await;
        proxy.drain(config.drain).await;
        if !config.linger.is_zero() {
            proxy.cut().await;
            let _ = tokio::time::timeout(config.linger, departure.next_scrape()).await;
        }
    };
    tokio::select! {
        () = leave => Ok(false),
        () = stop_signal() => Ok(true),
    }
}

async fn start(
    proxy: &mut Proxy,
    config: &Config,
    state: Option<&StateDir>,
    policy_source: &mut PolicySource,
    departure: Arc<Departure>,
) -> Result<Option<ReloadHandle>, Error> {
    let (gate, interval) = (proxy.gate().clone(), config.settings.selftest_interval);
    let tester = SelfTester::new(proxy)?;
    // All that says who a client is comes before the first listener.
    let pool = SandboxManager::new(proxy.host().clone(), tester.clone(), state);
    pool.restore().map_err(Error::Setup)?;
    if !config.token_key_files.is_empty() {
        let keys = KeyFiles::read(&config.token_key_files).map_err(Error::Setup)?;
        proxy.spawn(keys.hand_to(gate.clone()));
    }
    if let Some(path) = &config.admin_token_file {
        read_secret(path).map_err(|error| {
            let fix = "put a long random token in it";
            Error::Setup(format!("cannot use {}: {error}: {fix}", path.display()))
        })?;
    }

    let sandbox = config.sandbox.clone().map(|(id, profile)| Sandbox::new(id, Some(profile)));
    let listening =
        Listening::open(proxy, &config.listen, config.transparent, config.dns, sandbox)?;
    let listener = Listener::bind(config.admin, &[], "--admin")?;
    let firewall = match &config.firewall {
        Some(FirewallMode::Sidecar) => Some(start_sidecar(proxy, &tester)?),
        Some(FirewallMode::Gateway(links)) => {
            Some(start_gateway(proxy, &tester, links, &listening)?)
        }
        None => None,
    };
    let mut supervisor = Supervisor::new(proxy, tester, interval);
    supervisor.last_good_ref = policy_source.last_good_ref();
    supervisor.firewall = firewall.clone();
    supervisor.on_applied = warn_of_missing_profiles(gate.clone(), pool.clone(), config);
    let (updates, reload_handle) = policy_source.follow(&gate.metrics)?.unzip();
    let banner = format!("{listening}, admin on {}", listener.address);
    gate.protect_listener(listener.address);
    let admin = Admin {
        gate,
        history: supervisor.history(),
        listeners: listening.proxies,
        firewall: firewall.clone(),
        pool: pool.clone(),
        reload_handle: reload_handle.clone(),
        token_file: config.admin_token_file.clone(),
        departure,
    };
    proxy.spawn(admin.serve(listener));

    let (first, fallback) = policy_source.take_first();
    if let Some((_, profile)) = &config.sandbox {
        first.require_profile(profile).map_err(Error::Setup)?;
    }
    match (supervisor.start(first).await, fallback) {
        (Err(error), Some(fallback)) => {
            console::warn(format_args!("starting from the last good commit: {error}"));
            supervisor.start(fallback).await?;
            // So that the failure is logged and counted like any other.
            reload_handle.iter().for_each(|reload_handle| drop(reload_handle.send()));
        }
        (started, _) => started?,
    }
    pool.check_all().await;
    proxy.spawn(supervisor.run(updates));
    proxy.spawn(pool.keep(interval));
    let announce = move || {
        console::note(format_args!("ready: {banner}"));
        let _ = sd_notify::notify(&[NotifyState::Ready]);
    };
    match firewall.filter(|firewall| !firewall.is_verified()) {
        Some(firewall) => drop(tokio::spawn(async move {
            if firewall.subscribe().wait_for(|verified| *verified == Some(true)).await.is_ok() {
                announce();
            }
        })),
        None => announce(),
    }
    Ok(reload_handle)
}

fn warn_of_missing_profiles(
    gate: Arc<Gate>,
    pool: Arc<SandboxManager>,
    config: &Config,
) -> Box<dyn Fn() -> Vec<String> + Send + Sync> {
    let only_sandbox = config.sandbox.clone();
    Box::new(move || {
        let mut warnings = pool.policy_changed();
        if let Some((id, profile)) = &only_sandbox
            && gate.policy().profile_named(profile).is_none()
        {
            warnings.push(missing_profile_warning(profile, std::slice::from_ref(id)));
        }
        warnings
    })
}

fn start_sidecar(proxy: &mut Proxy, tester: &SelfTester) -> Result<Arc<Firewall>, Error> {
    let gate = proxy.gate().clone();
    let side = Side::Sidecar { name_servers: gate.system_name_servers() };
    let prober =
        FirewallProber::new(tester.clone(), proxy.endpoints(), Arc::new(CurrentNamespace), side);
    let firewall = Firewall::new(FirewallMode::Sidecar, gate, prober, None)?;
    proxy.spawn_until_drain(firewall.clone().retry());
    Ok(firewall)
}

fn start_gateway(
    proxy: &mut Proxy,
    tester: &SelfTester,
    links: &LinkPattern,
    listening: &Listening,
) -> Result<Arc<Firewall>, Error> {
    let (gateway, sockets) =
        Gateway::install(links, &listening.gateway_ports()?).map_err(|error| {
            let fix = match error.kind() {
                ErrorKind::PermissionDenied => " (it needs CAP_NET_ADMIN and CAP_SYS_ADMIN)",
                _ => "",
            };
            Error::Setup(format!("--gateway '{links}'{fix}: {error}"))
        })?;
    let mut packet_log = ListenerSet::new(
        proxy.host().clone(),
        listening.sandbox.clone(),
        Arc::new(CurrentNamespace),
    );
    packet_log.add_packet_log(sockets.packet_log)?;
    proxy.keep(packet_log);

    let gate = proxy.gate().clone();
    let probe_log = DatagramReceiver::new(sockets.probe_log, gate.watch())?.into();
    let (namespace, side) = (gateway.probe_namespace(), Side::Gateway { probe_log });
    let prober = FirewallProber::new(tester.clone(), proxy.endpoints(), namespace, side);
    let firewall =
        Firewall::new(FirewallMode::Gateway(links.clone()), gate, prober, Some(gateway))?;
    proxy.spawn_until_drain(firewall.clone().retry());
    // Sandboxes are still running during a drain, so repairs go on until the process exits.
    let (rules, links) = (
        UdpSocket::from_std(sockets.rule_changes.into())?,
        UdpSocket::from_std(sockets.link_changes.into())?,
    );
    proxy.spawn(firewall.clone().follow_changes(rules, links));
    Ok(firewall)
}

fn hang_up(gate: &Gate, reload_handle: Option<&ReloadHandle>) {
    if let Err(error) = gate.audit.reopen() {
        console::warn(format_args!("cannot reopen the audit log, so the old one goes on: {error}"));
    }
    if let Some(reload_handle) = reload_handle {
        drop(reload_handle.send());
    }
}
