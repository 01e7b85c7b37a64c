//! The proxy process of `sandgate run`.
//!
//! It runs the same gate and self-test as `serve`, for one sandbox. It stays in the host's
//! namespaces, and gets its listening sockets from the monitor.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use tokio::net::UnixListener;
use tokio::net::unix::pipe;

use super::channel::ProxyInfo;
use super::monitor_client::MonitorClient;
use super::notices::Notices;
use super::ports::{PublishedPort, Publisher, listen_on_localhost};
use crate::authz::Sandbox;
use crate::control::source::FileWatcher;
use crate::control::{
    Error, ListenerSet, Proxy, RunAdmin, RunSocket, SelfTester, Settings, Stopped, Supervisor,
    runtime,
};
use crate::inbound::Listener;
use crate::netns::{NetnsListeners, Routes};
use crate::policy::{FlagOverrides, Policy};
use crate::review::Learner;
use crate::secrets::CertificateAuthority;
use crate::telemetry::{Event, console};

/// After the command has exited, the proxy stops once no upload has moved or waited for this long.
const UPLOAD_IDLE_TIMEOUT: Duration = Duration::from_millis(300);
/// How often the proxy looks at the last bytes of uploads whose connections have ended.
const UPLOAD_POLL_DELAY: Duration = Duration::from_millis(10);
/// The longest time for which uploads may continue after the command has exited.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(30);

/// The most destinations that `--observe` records. The command chooses them, so without a limit
/// it could exhaust the proxy's memory.
const MAX_LEARNED_DESTINATIONS: usize = 10_000;

/// The configuration of the proxy process.
pub struct ProxyProcess {
    /// Whether the proxy needs a CA, now or after a reload.
    pub is_inspected: bool,
    pub settings: Settings,
    pub sandbox: Arc<Sandbox>,
    pub policy: Arc<Policy>,
    pub watcher: Option<FileWatcher>,
    /// The command-line flags that are applied to each reloaded policy.
    pub overrides: FlagOverrides,
    pub published_ports: Vec<PublishedPort>,
}

impl ProxyProcess {
    /// Lets the command start once the self-test has passed, and serves it until it exits.
    pub fn serve(mut self, monitor: MonitorClient) -> Result<(), Error> {
        // The CA is generated after the fork, so no process in the sandbox has ever held its key.
        if self.is_inspected {
            self.settings.ca =
                Some(Arc::new(CertificateAuthority::generate().map_err(io::Error::other)?));
        }
        console::write_in_background();

        let notices = Arc::new(Notices::new(self.settings.gate.idle_timeout));
        let learner = self.overrides.is_observing.then(|| {
            let base = Some(self.policy.clone());
            Arc::new(Mutex::new(Learner::with_capacity(
                MAX_LEARNED_DESTINATIONS,
                base,
                SystemTime::now(),
            )))
        });
        let observer = {
            let notices = notices.clone();
            let learner = learner.clone();
            move |event: &Event<'_>| {
                notices.record(event);
                if let Some(mut learner) = learner.as_deref().map(Mutex::lock)
                    && let Some(record) = event.audit_record()
                {
                    learner.add_record(&record);
                }
            }
        };
        let runtime = runtime(2)?;
        let mut stopped = Stopped::default();
        let outcome = runtime.block_on(async {
            let mut proxy = Proxy::new(&self.settings, Some(Arc::new(observer)))?;
            let outcome = self.run(&mut proxy, Arc::new(monitor), notices.clone()).await;
            stopped = proxy.stop(false).await;
            outcome
        });
        stopped.shut_down(runtime);
        notices.flush();
        outcome?;
        if let Some(learner) = learner {
            print_proposed_rules(&learner.lock());
        }
        Ok(())
    }

    async fn run(
        self,
        proxy: &mut Proxy,
        monitor: Arc<MonitorClient>,
        notices: Arc<Notices>,
    ) -> Result<(), Error> {
        let shutdown_pipe = pipe::Receiver::from_owned_fd(monitor.shutdown_pipe.try_clone()?)?;
        let admin_listener = bind_run_socket(&self.sandbox.id)?;
        // A monitor that has disconnected reports its own error, so the proxy stays silent.
        let (host_ports, netns_listeners) =
            match listen_inside(&monitor, &self.overrides.host_ports) {
                Err(_) if monitor.is_disconnected() => return Ok(()),
                listeners => listeners?,
            };
        if let Err(error) = &netns_listeners.packet_log {
            console::warn(format_args!(
                "this kernel cannot redirect traffic to the proxy ({error}). The command is still \
                 confined, but only clients that honour proxy variables will work, and direct \
                 connections will fail without being logged"
            ));
        }
        let proxy_info = ProxyInfo {
            port: netns_listeners.proxy_port()?,
            is_transparent: netns_listeners.packet_log.is_ok(),
            ca_certificate: self.settings.ca.as_ref().map(|ca| ca.certificate().to_vec()),
        };
        let mut listener_set =
            ListenerSet::new(proxy.shared().clone(), Some(self.sandbox.clone()), monitor.clone());
        listener_set.add_run_listeners(netns_listeners)?;
        host_ports.into_iter().for_each(|listener| listener_set.add_host_port(listener));
        proxy.add_listeners(listener_set);
        let publisher =
            Publisher::new(proxy, self.sandbox.clone(), monitor.clone(), notices.clone());
        self.published_ports.iter().try_for_each(|&port| publisher.publish(proxy, port))?;
        proxy.spawn(notices.print_when_possible());

        let tester = SelfTester::new(proxy)?;
        let mut supervisor =
            Supervisor::new(proxy, tester.clone(), self.settings.selftest_interval);
        supervisor.starts_before_clients = true;
        let admin = admin_listener
            .map(|listener| {
                let admin = RunAdmin::new(proxy, tester, &mut supervisor, self.sandbox.clone())?;
                Ok::<_, Error>(admin.serve(listener))
            })
            .transpose()?;
        match supervisor
            .start(self.policy)
            .await
            .and_then(|()| Ok(monitor.start_command(proxy_info)?))
        {
            Err(_) if monitor.is_disconnected() => return Ok(()),
            started => started?,
        }
        let watch = self.watcher.map(|watcher| watcher.spawn(self.overrides)).transpose()?;
        let (updates, _reload_handle) = watch.unzip();
        proxy.spawn(supervisor.run(updates));
        if let Some(admin) = admin {
            proxy.spawn(admin);
        }

        tokio::select! {
            _ = shutdown_pipe.readable() => {}
            error = proxy.task_failure() => return Err(error.into()),
        }
        finish_uploads(proxy, &self.sandbox).await;
        Ok(())
    }
}

/// Returns the socket for the `sandbox` commands. An id that the user chose must be free. The
/// default one can be taken from another PID namespace, and that must not keep the command from running.
fn bind_run_socket(id: &str) -> Result<Option<UnixListener>, Error> {
    let is_default_id = rustix::process::getppid()
        .is_some_and(|monitor| id == format!("run-{}", monitor.as_raw_pid()));
    match RunSocket::of(id).bind() {
        Ok(listener) => Ok(Some(listener)),
        Err(error) if error.kind() == io::ErrorKind::AddrInUse && !is_default_id => Err(
            Error::Setup(format!("another run has the name {id}: give this one another --name")),
        ),
        Err(error) => {
            console::warn(format_args!(
                "`sandgate sandbox` cannot reach this run as {id} ({error}): try another --name"
            ));
            Ok(None)
        }
    }
}

/// Sets up the sandbox's network. Returns the listeners of the host ports, and the proxy's own.
fn listen_inside(
    monitor: &MonitorClient,
    host_ports: &[u16],
) -> io::Result<(Vec<Listener>, NetnsListeners)> {
    let routes = Routes::of(monitor)?;
    routes.set_loopback_up()?;
    // Without this link, browsers only report that they are offline.
    let _ = routes.add_idle_link();
    // These come first, so that the proxy does not pick one of their ports for itself.
    let mut listeners = Vec::new();
    for &port in host_ports {
        listeners.extend(listen_on_localhost(monitor, port)?);
    }
    Ok((listeners, NetnsListeners::install(monitor, 0)?))
}

/// Waits for the proxy to forward the data that the command sent just before it exited.
async fn finish_uploads(proxy: &Proxy, sandbox: &Sandbox) {
    let gate = proxy.gate();
    let deadline = Instant::now() + UPLOAD_TIMEOUT;
    let bytes_uploaded = || gate.metrics.bytes_up();
    while Instant::now() < deadline {
        let (before, was_waiting) = (bytes_uploaded(), sandbox.has_waiting_uploads());
        let is_drained = proxy.drain(UPLOAD_IDLE_TIMEOUT).await;
        if sandbox.has_waiting_uploads() {
            tokio::time::sleep(UPLOAD_POLL_DELAY).await;
        } else if is_drained || (!was_waiting && bytes_uploaded() == before) {
            return;
        }
    }
    console::warn(format_args!(
        "reset the uploads that were unfinished {} seconds after the command exited. To give them \
         longer, make the command wait for the server's answer",
        UPLOAD_TIMEOUT.as_secs()
    ));
    sandbox.discard_waiting_uploads();
}

/// Prints the rules that would allow what the command did under `--observe`.
fn print_proposed_rules(learner: &Learner) {
    let (policy, rule_count) = learner.propose();
    if rule_count == 0 {
        console::note("no rules to propose: the command tried no host that a new rule could allow");
    } else {
        console::print(policy.trim_end());
    }
}
