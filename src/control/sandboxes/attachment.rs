//! Attaches a sandbox's network namespace to the proxy: opens listeners inside it, redirects its
//! traffic to them, and runs the self-test through them.

use std::io;
use std::sync::Arc;

use tokio_util::task::TaskTracker;

use crate::authz::Sandbox;
use crate::control::blocking;
use crate::control::listener_set::{ListenerSet, SharedState};
use crate::control::selftest::{Grade, Plan, ProbeEndpoint, SelfTester};
use crate::netns::{Namespace, NamespaceError, NetnsListeners};
use crate::telemetry::Stage;

/// The port is the same in every namespace, so that a sandbox's proxy variables can be set before
/// it is attached.
const PROXY_PORT: u16 = 3128;

pub struct Attacher {
    shared: SharedState,
    tester: SelfTester,
}

/// The proxy's listeners inside one namespace.
#[derive(Clone)]
pub struct Attachment {
    sandbox: Arc<Sandbox>,
    profile: Arc<str>,
    namespace: Arc<Namespace>,
    endpoints: Arc<[ProbeEndpoint]>,
    listener_task: TaskTracker,
}

#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    #[error(transparent)]
    Namespace(#[from] NamespaceError),
    #[error(transparent)]
    Listen(#[from] io::Error),
    #[error("{0}: the kernel needs nftables with NAT, and nfnetlink_log")]
    Redirect(io::Error),
    #[error("the self-test failed inside the namespace: {0}")]
    Selftest(String),
}

impl Attacher {
    pub fn new(shared: SharedState, tester: SelfTester) -> Self {
        Self { shared, tester }
    }

    /// Opens the listeners and probes them. They are closed again if the probes fail.
    pub async fn attach(
        &self,
        sandbox: &Arc<Sandbox>,
        profile: &Arc<str>,
        namespace: &Arc<Namespace>,
    ) -> Result<Attachment, AttachError> {
        let listeners = install_listeners(namespace.clone()).await?;
        let mut listener_set =
            ListenerSet::new(self.shared.clone(), Some(sandbox.clone()), namespace.clone());
        listener_set.add_netns_listeners(listeners)?;
        let (endpoints, serve) = listener_set.start();
        let listener_task = TaskTracker::new();
        listener_task.spawn(serve);
        listener_task.close();
        let attachment = Attachment {
            sandbox: sandbox.clone(),
            profile: profile.clone(),
            namespace: namespace.clone(),
            endpoints: endpoints.into(),
            listener_task,
        };
        self.probe_or_detach(&attachment).await?;
        Ok(attachment)
    }

    /// Checks that the namespace is still isolated and passes the self-test, and detaches it if not.
    pub async fn probe_or_detach(&self, attachment: &Attachment) -> Result<(), AttachError> {
        let result = self.probe(attachment).await;
        if result.is_err() {
            attachment.detach().await;
        }
        result
    }

    async fn probe(&self, attachment: &Attachment) -> Result<(), AttachError> {
        let namespace = attachment.namespace.clone();
        blocking(move || namespace.require_isolated()).await?;
        let endpoints = &attachment.endpoints;
        let policy = self.shared.context.gate.policy();
        let plan =
            Plan::for_profile(policy, &attachment.profile, ProbeEndpoint::protocols(endpoints))
                .await;
        // In the candidate stage, probes are judged by the plan's own copy of the policy, so a
        // reload during the test cannot make them fail.
        let report = self.tester.run(endpoints, &plan, Stage::Candidate).await;
        if report.grade != Grade::Pass {
            return Err(AttachError::Selftest(report.summary()));
        }
        Ok(())
    }
}

async fn install_listeners(namespace: Arc<Namespace>) -> Result<NetnsListeners, AttachError> {
    blocking(move || {
        namespace.require_isolated()?;
        let listeners = NetnsListeners::install(&*namespace, PROXY_PORT)?;
        match listeners.packet_log {
            Ok(_) => Ok(listeners),
            Err(error) => Err(AttachError::Redirect(error)),
        }
    })
    .await
}

impl Attachment {
    pub fn proxy_url(&self) -> String {
        format!("http://127.0.0.1:{PROXY_PORT}")
    }

    /// Closes the sandbox's connections and listeners, and removes the proxy's rules and routes.
    pub async fn detach(&self) {
        self.sandbox.end();
        self.listener_task.wait().await;
        let namespace = self.namespace.clone();
        blocking(move || {
            // If the namespace has gained a link, only the rules keep the sandbox from using it.
            if namespace.require_isolated().is_ok() {
                let _ = NetnsListeners::remove(&*namespace);
            }
        })
        .await;
    }
}
