//! The gate with its listeners, its connections and the tasks that it cannot do without.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::Error;
use super::listener_set::Outpost;
use super::selftest::Door;
use crate::authz::{Gate, Life, Options, Resolver};
use crate::inbound::descriptors::Budget;
use crate::outbound::Tls;
use crate::proxy::{Context, Pipes};
use crate::secrets::{Authority, Vault};
use crate::telemetry::{Audit, Metrics, Tap};

/// How long connections that were cut get to write their last line.
const STOP_TIMEOUT: Duration = Duration::from_millis(250);
/// How long a stuck log is waited for.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Settings {
    pub audit_log: Option<PathBuf>,
    pub resolvers: Vec<SocketAddr>,
    pub upstream_ca: Option<PathBuf>,
    pub authority: Option<Arc<Authority>>,
    pub vault: Arc<Vault>,

    pub gate: Options,
    pub may_splice: bool,
    pub selftest_interval: Duration,
}

/// What all the listeners of a proxy share.
#[derive(Clone)]
pub struct Host {
    pub context: Arc<Context>,
    pub connections: TaskTracker,
}

pub struct Proxy {
    host: Host,
    doors: Vec<Door>,
    /// None of these ends before the drain.
    vital: JoinSet<()>,
}

impl Proxy {
    pub fn new(settings: &Settings, tap: Option<Tap>) -> Result<Self, Error> {
        let tls = Tls::new(settings.upstream_ca.as_deref()).map_err(Error::Setup)?;
        let metrics = Metrics::new().map_err(io::Error::other)?;
        let resolver = Resolver::new(&settings.resolvers, metrics.dns_duration.clone());
        let resolver = resolver.map_err(io::Error::other)?;
        let path = settings.audit_log.as_deref();
        let audit = Audit::open(path, tap, &metrics.audit_dropped)
            .map_err(|error| Error::unwritable_log(path.unwrap_or(Path::new("-")), &error))?;
        let gate = Arc::new(Gate::new(audit, metrics, resolver, settings.gate.clone()));
        let pipes = Pipes::new(if settings.may_splice { Budget::available().pipes() } else { 0 });
        let (authority, vault) = (settings.authority.clone(), settings.vault.clone());
        let host = Host {
            context: Arc::new(Context { gate, tls, authority, vault, pipes }),
            connections: TaskTracker::new(),
        };
        Ok(Self { host, doors: Vec::new(), vital: JoinSet::new() })
    }

    pub fn gate(&self) -> &Arc<Gate> {
        &self.host.context.gate
    }

    pub fn doors(&self) -> &[Door] {
        &self.doors
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    /// Serves an outpost's listeners until the drain, and has the self-test probe them.
    pub fn keep(&mut self, outpost: Outpost) {
        let (doors, serving) = outpost.open();
        self.doors.extend(doors);
        self.vital.spawn(serving);
    }

    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        self.vital.spawn(task);
    }

    /// For a task that needs the listeners, which close when the drain begins.
    pub fn spawn_until_drain(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        let mut bulletin = self.gate().bulletin();
        self.spawn(async move {
            tokio::select! {
                biased;
                () = bulletin.until_draining() => {}
                () = task => {}
            }
        });
    }

    /// Waits for a vital task to die. Half a proxy is worse than a restart.
    pub async fn broken(&mut self) -> io::Error {
        match self.vital.join_next().await {
            Some(Err(panic)) => io::Error::other(format!("a vital task failed: {panic}")),
            _ => io::Error::other("a vital task ended"),
        }
    }

    /// Stops listening, and waits for the open connections to end. Says whether they have.
    pub async fn drain(&self, patience: Duration) -> bool {
        self.wind_down(Life::Draining, patience).await
    }

    /// Cuts what is still open, and writes out the log.
    pub async fn stop(self, is_hurried: bool) {
        self.cut().await;
        self.gate().audit.flush(if is_hurried { STOP_TIMEOUT } else { FLUSH_TIMEOUT });
    }

    pub async fn cut(&self) {
        self.wind_down(Life::Stopping, STOP_TIMEOUT).await;
    }

    async fn wind_down(&self, life: Life, patience: Duration) -> bool {
        self.gate().set_life(life);
        self.host.connections.close();
        timeout(patience, self.host.connections.wait()).await.is_ok()
    }
}
