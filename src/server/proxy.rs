//! The gate with its listeners, its connections and the tasks that it cannot do without.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::selftest::Door;
use super::{Error, Listener};
use crate::gate::{Gate, Life, Resolver};
use crate::ingress;
use crate::observe::{Audit, Metrics};
use crate::session::Context;
use crate::upstream::Tls;

/// How long connections that were cut get to write their last line.
const STOP_TIMEOUT: Duration = Duration::from_millis(250);

pub struct Settings {
    pub audit_log: PathBuf,
    pub resolvers: Vec<SocketAddr>,
    pub upstream_ca: Option<PathBuf>,
    pub idle_timeout: Duration,
    pub selftest_interval: Duration,
}

pub struct Proxy {
    context: Arc<Context>,
    doors: Vec<Door>,
    connections: TaskTracker,
    /// None of these ends before the drain.
    vital: JoinSet<()>,
}

impl Proxy {
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        let tls = Tls::new(settings.upstream_ca.as_deref()).map_err(Error::Setup)?;
        let metrics = Metrics::new().map_err(io::Error::other)?;
        let resolver = Resolver::new(&settings.resolvers, metrics.dns_duration.clone());
        let resolver = resolver.map_err(io::Error::other)?;
        let audit =
            Audit::open(&settings.audit_log, metrics.audit_dropped.clone()).map_err(|error| {
                let path = settings.audit_log.display();
                Error::Setup(format!(
                    "cannot open {path}: {error}: give --audit-log a writable file"
                ))
            })?;
        let gate = Arc::new(Gate::new(audit, metrics, resolver, settings.idle_timeout));
        let (doors, connections, vital) = Default::default();
        Ok(Self { context: Arc::new(Context { gate, tls }), doors, connections, vital })
    }

    pub fn gate(&self) -> &Arc<Gate> {
        &self.context.gate
    }

    pub fn doors(&self) -> &[Door] {
        &self.doors
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.doors.iter().map(|door| door.listener).collect()
    }

    /// Serves the proxy protocol on a listener until the drain.
    pub fn listen(&mut self, listener: Listener) {
        let address = listener.address;
        self.gate().guard_listener(address);
        self.doors.push(Door { listener: address, reached_at: listener.local_address });
        let mut bulletin = self.gate().bulletin();
        let (context, connections) = (self.context.clone(), self.connections.clone());
        let serve = move |(stream, peer)| {
            let (caller, context) = (context.gate.welcome(address, peer), context.clone());
            connections.spawn(async move { ingress::http::serve(&context, stream, caller).await });
        };
        self.vital.spawn(self.connections.track_future(async move {
            let accept_all = async {
                loop {
                    serve(listener.accept().await);
                }
            };
            tokio::select! {
                biased;
                () = bulletin.until_draining() => {}
                () = accept_all => {}
            }
            listener.into_backlog().for_each(serve);
        }));
    }

    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        self.vital.spawn(task);
    }

    /// Waits for a vital task to die. Half a proxy is worse than a restart.
    pub async fn broken(&mut self) -> io::Error {
        match self.vital.join_next().await {
            Some(Err(panic)) => io::Error::other(format!("a vital task failed: {panic}")),
            _ => io::Error::other("a vital task ended"),
        }
    }

    /// Stops listening, and waits for the open connections to end.
    pub async fn drain(&self, patience: Duration) {
        self.wind_down(Life::Draining, patience).await;
    }

    /// Cuts what is still open, and writes out the log.
    pub async fn stop(self) {
        self.wind_down(Life::Stopping, STOP_TIMEOUT).await;
        self.gate().audit.flush();
    }

    async fn wind_down(&self, life: Life, patience: Duration) {
        self.gate().set_life(life);
        self.connections.close();
        let _ = timeout(patience, self.connections.wait()).await;
    }
}
