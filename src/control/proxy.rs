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
use super::listener_set::ListenerSet;
use super::selftest::ProbeEndpoint;
use crate::authz::{DrainState, Gate, Options, Resolver};
use crate::inbound::descriptors::DescriptorBudget;
use crate::outbound::TlsClient;
use crate::proxy::{Pipes, ProxyContext};
use crate::secrets::{CertificateAuthority, SecretStore};
use crate::telemetry::{AuditLog, EventObserver, Metrics};

/// How long connections that were cut get to write their last line.
const STOP_TIMEOUT: Duration = Duration::from_millis(250);
/// How long a stuck log is waited for.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Settings {
    pub audit_log: Option<PathBuf>,
    pub resolvers: Vec<SocketAddr>,
    pub upstream_ca: Option<PathBuf>,
    pub ca: Option<Arc<CertificateAuthority>>,
    pub secrets: Arc<SecretStore>,

    pub gate: Options,
    pub may_splice: bool,
    pub selftest_interval: Duration,
}

/// What all the listeners of a proxy share.
#[derive(Clone)]
pub struct SharedState {
    pub context: Arc<ProxyContext>,
    pub connections: TaskTracker,
}

pub struct Proxy {
    host: SharedState,
    endpoints: Vec<ProbeEndpoint>,
    /// None of these ends before the drain.
    vital: JoinSet<()>,
}

impl Proxy {
    pub fn new(settings: &Settings, observer: Option<EventObserver>) -> Result<Self, Error> {
        let tls = TlsClient::new(settings.upstream_ca.as_deref()).map_err(Error::Setup)?;
        let metrics = Metrics::new().map_err(io::Error::other)?;
        let resolver = Resolver::new(&settings.resolvers, metrics.dns_duration.clone());
        let resolver = resolver.map_err(io::Error::other)?;
        let path = settings.audit_log.as_deref();
        let audit = AuditLog::open(path, observer, &metrics.audit_dropped)
            .map_err(|error| Error::unwritable_log(path.unwrap_or(Path::new("-")), &error))?;
        let gate = Arc::new(Gate::new(audit, metrics, resolver, settings.gate.clone()));
        let pipes =
            Pipes::new(if settings.may_splice { DescriptorBudget::available().pipes() } else { 0 });
        let (ca, secrets) = (settings.ca.clone(), settings.secrets.clone());
        let host = SharedState {
            context: Arc::new(ProxyContext { gate, tls, ca, secrets, pipes }),
            connections: TaskTracker::new(),
        };
        Ok(Self { host, endpoints: Vec::new(), vital: JoinSet::new() })
    }

    pub fn gate(&self) -> &Arc<Gate> {
        &self.host.context.gate
    }

    pub fn endpoints(&self) -> &[ProbeEndpoint] {
        &self.endpoints
    }

    pub fn host(&self) -> &SharedState {
        &self.host
    }

    /// Serves an outpost's listeners until the drain, and has the self-test probe them.
    pub fn keep(&mut self, listener_set: ListenerSet) {
        let (endpoints, serving) = listener_set.open();
        self.endpoints.extend(endpoints);
        self.vital.spawn(serving);
    }

    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        self.vital.spawn(task);
    }

    /// For a task that needs the listeners, which close when the drain begins.
    pub fn spawn_until_drain(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        let mut watcher = self.gate().watch();
        self.spawn(async move {
            tokio::select! {
                biased;
                () = watcher.until_draining() => {}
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
        self.wind_down(DrainState::Draining, patience).await
    }

    /// Cuts what is still open, and writes out the log.
    pub async fn stop(self, is_hurried: bool) {
        self.cut().await;
        self.gate().audit.flush(if is_hurried { STOP_TIMEOUT } else { FLUSH_TIMEOUT });
    }

    pub async fn cut(&self) {
        self.wind_down(DrainState::Stopping, STOP_TIMEOUT).await;
    }

    async fn wind_down(&self, drain_state: DrainState, patience: Duration) -> bool {
        self.gate().set_drain_state(drain_state);
        self.host.connections.close();
        timeout(patience, self.host.connections.wait()).await.is_ok()
    }
}
