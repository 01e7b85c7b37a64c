//! Puts the proxy together, and runs it from its start to its drain.

mod admin;
mod confined;
mod listener;
mod outpost;
mod proxy;
mod selftest;
mod supervisor;

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

pub use confined::Confined;
pub use proxy::Settings;

use crate::gate::Gate;
use crate::observe::console;
use crate::policy::{Amendment, Policy};
use crate::source::{LoadError, Nudge, Watcher};
use admin::Admin;
use listener::Listener;
use outpost::Outpost;
use proxy::Proxy;
use supervisor::Supervisor;

pub struct Config {
    pub settings: Settings,
    pub policy: Option<PathBuf>,
    pub listen: Vec<SocketAddr>,
    pub admin: SocketAddr,
    pub drain: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Policy(#[from] LoadError),
    /// Something that the operator gave cannot be used.
    #[error("{0}")]
    Setup(String),
    #[error("the self-test failed, so the proxy will not start: {0}")]
    Selftest(String),
    #[error("{0}")]
    System(#[from] io::Error),
}

impl Error {
    pub fn unwritable_log(path: &Path, error: &io::Error) -> Self {
        Self::Setup(format!(
            "cannot open {}: {error}: give --audit-log a writable file",
            path.display()
        ))
    }
}

/// Serves until a signal ends it.
pub fn serve(config: Config) -> Result<(), Error> {
    let mut watcher = config.policy.as_deref().map(Watcher::new);
    let policy = match &mut watcher {
        Some(watcher) => watcher.first()?,
        None => {
            console::warn("no --policy was given, so every request is denied");
            Arc::new(Policy::empty())
        }
    };
    console::detach();
    raise_descriptor_limit();
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let mut proxy = Proxy::new(&config.settings, None)?;
        let outcome = run(&mut proxy, &config, policy, watcher).await;
        proxy.stop().await;
        outcome
    });
    runtime.shutdown_background();
    outcome
}

async fn run(
    proxy: &mut Proxy,
    config: &Config,
    policy: Arc<Policy>,
    watcher: Option<Watcher>,
) -> Result<(), Error> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let mut stop_signal = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };

    let mut listeners = Vec::new();
    for &address in &config.listen {
        let listener = Listener::bind(address, &config.listen, "--listen")?;
        listeners.push(listener.address);
        proxy.listen(listener);
    }
    let gate = proxy.gate().clone();
    let mut supervisor = Supervisor::new(proxy, config.settings.selftest_interval)?;
    let admin = Listener::bind(config.admin, &[], "--admin")?;
    let admin_address = admin.address;
    let api =
        Admin { gate: gate.clone(), history: supervisor.history(), listeners: listeners.clone() };
    gate.guard_listener(admin_address);
    proxy.spawn(api.serve(admin));

    supervisor.start(policy).await?;
    let (updates, nudge) =
        watcher.map(|watcher| watcher.spawn(Amendment::default())).transpose()?.unzip();
    proxy.spawn(supervisor.run(updates));
    let listeners = listeners.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    console::note(format_args!("ready: proxy on {listeners}, admin on {admin_address}"));

    loop {
        tokio::select! {
            () = stop_signal() => break,
            _ = hangup.recv() => hang_up(&gate, nudge.as_ref()),
            error = proxy.broken() => return Err(error.into()),
        }
    }
    console::note("draining: a second signal stops at once");
    tokio::select! {
        _ = proxy.drain(config.drain) => {}
        () = stop_signal() => {}
    }
    Ok(())
}

fn hang_up(gate: &Gate, nudge: Option<&Nudge>) {
    if let Err(error) = gate.audit.reopen() {
        console::warn(format_args!("cannot reopen the audit log, so the old one goes on: {error}"));
    }
    if let Some(nudge) = nudge {
        nudge.send();
    }
}

/// A tunnel takes two descriptors, and the usual soft limit is 1,024.
fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
