//! The proxy of `sandgate run`: the same gate and self-test, for one sandbox.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use tokio::net::unix::pipe;

use super::Access;
use super::link::MonitorClient;
use super::notices::Notices;
use crate::authz::Sandbox;
use crate::control::source::FileWatcher;
use crate::control::{Error, ListenerSet, Proxy, SelfTester, Settings, Supervisor, runtime};
use crate::netns::NetnsListeners;
use crate::policy::{FlagOverrides, Policy};
use crate::review::Learner;
use crate::secrets::CertificateAuthority;
use crate::telemetry::{Event, console};

/// After the command has ended, what it sent still goes out, until a pause or the limit.
const UPLOAD_PAUSE: Duration = Duration::from_millis(300);
const UPLOAD_LIMIT: Duration = Duration::from_secs(30);

/// The command chooses the hosts, and must not fill the memory with them.
const MAX_LEARNED: usize = 10_000;

pub struct RunProxy {
    /// Whether it needs a CA, now or after a reload.
    pub is_inspected: bool,
    pub settings: Settings,
    pub sandbox: Arc<Sandbox>,
    pub policy: Arc<Policy>,
    pub watcher: Option<FileWatcher>,
    /// Applied to each policy that the watcher finds.
    pub overrides: FlagOverrides,
}

impl RunProxy {
    /// Lets the command start once the self-test has passed, and serves it to its end.
    pub fn serve(mut self, link: MonitorClient) -> Result<(), Error> {
        // Made only now, so that no process inside the sandbox has ever held its key.
        if self.is_inspected {
            self.settings.ca =
                Some(Arc::new(CertificateAuthority::generate().map_err(std::io::Error::other)?));
        }
        console::detach();

        let notices = Arc::new(Notices::default());
        let learner = Learner::new(Some(self.policy.clone()), SystemTime::now());
        let learner = self.overrides.is_observing.then(|| Arc::new(Mutex::new(learner)));
        let observer = {
            let (notices, learner) = (notices.clone(), learner.clone());
            move |event: &Event<'_>| {
                notices.take(event);
                if let Some(mut learner) = learner.as_deref().map(Mutex::lock)
                    && learner.destinations() < MAX_LEARNED
                {
                    event.audit_record().iter().for_each(|audit_record| learner.take(audit_record));
                }
            }
        };
        let runtime = runtime(2)?;
        let outcome = runtime.block_on(async {
            let mut proxy = Proxy::new(&self.settings, Some(Arc::new(observer)))?;
            let outcome = self.run(&mut proxy, Arc::new(link)).await;
            proxy.stop(false).await;
            outcome
        });
        runtime.shutdown_background();
        notices.release();
        match learner.filter(|_| outcome.is_ok()).map(|learner| learner.lock().propose()) {
            Some((_, 0)) => console::note("the command wanted no host that a new rule could allow"),
            Some((policy, _)) => console::print(policy.trim_end()),
            None => {}
        }
        outcome
    }

    async fn run(self, proxy: &mut Proxy, link: Arc<MonitorClient>) -> Result<(), Error> {
        let lifeline = pipe::Receiver::from_owned_fd(link.lifeline.try_clone()?)?;
        // If the keeper has gone, it has said why, and there is nothing to add.
        let netns_listeners = match NetnsListeners::install(&*link, 0) {
            Err(_) if link.is_broken() => return Ok(()),
            netns_listeners => netns_listeners?,
        };
        if let Err(why) = &netns_listeners.packet_log {
            console::warn(format_args!(
                "this kernel cannot redirect traffic ({why}). The command is confined, but only \
                 clients that honour proxy variables will work, and direct attempts go unrecorded"
            ));
        }
        let access = Access {
            proxy_port: netns_listeners.proxy_port()?,
            is_redirected: netns_listeners.packet_log.is_ok(),
            ca: self.settings.ca.as_ref().map(|own| own.certificate().to_vec()),
        };
        let mut listener_set =
            ListenerSet::new(proxy.host().clone(), Some(self.sandbox), link.clone());
        listener_set.add_netns_listeners(netns_listeners)?;
        proxy.keep(listener_set);

        let tester = SelfTester::new(proxy)?;
        let mut supervisor = Supervisor::new(proxy, tester, self.settings.selftest_interval);
        match supervisor.start(self.policy).await.and_then(|()| Ok(link.start(access)?)) {
            Err(_) if link.is_broken() => return Ok(()),
            started => started?,
        }
        let watch = self.watcher.map(|watcher| watcher.spawn(self.overrides)).transpose()?;
        let (updates, _reload_handle) = watch.unzip();
        proxy.spawn(supervisor.run(updates));

        tokio::select! {
            _ = lifeline.readable() => {}
            error = proxy.broken() => return Err(error.into()),
        }
        let (gate, deadline) = (proxy.gate(), Instant::now() + UPLOAD_LIMIT);
        let uploaded = || gate.metrics.bytes_up(&gate.policy());
        loop {
            let before = uploaded();
            if proxy.drain(UPLOAD_PAUSE).await || uploaded() == before || Instant::now() > deadline
            {
                return Ok(());
            }
        }
    }
}
