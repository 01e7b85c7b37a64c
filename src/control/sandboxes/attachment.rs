//! The gate's listeners inside one registered namespace.

use std::io;
use std::sync::Arc;

use tokio_util::task::TaskTracker;

use super::{SandboxManager, Seat};
use crate::authz::Sandbox;
use crate::control::blocking;
use crate::control::listener_set::ListenerSet;
use crate::control::selftest::{Grade, Plan, ProbeEndpoint};
use crate::netns::{Namespace, NetnsListeners};
use crate::telemetry::Stage;

/// The same in every namespace, so that a sandbox's variables can be set before it is attached.
const PROXY_PORT: u16 = 3128;

#[derive(Clone)]
pub struct Attachment {
    sandbox: Arc<Sandbox>,
    namespace: Arc<Namespace>,
    endpoints: Arc<[ProbeEndpoint]>,
    serving: TaskTracker,
}

impl SandboxManager {
    /// Wires the namespace, and tests it from inside.
    pub(super) async fn attach(
        &self,
        seat: &Seat,
        namespace: &Arc<Namespace>,
    ) -> Result<Attachment, String> {
        let attachment = self.wire(seat, namespace).await.map_err(|error| error.to_string())?;
        match self.probe(seat, &attachment).await {
            Ok(()) => Ok(attachment),
            Err(why) => {
                attachment.detach().await;
                Err(why)
            }
        }
    }

    pub(super) async fn probe(&self, seat: &Seat, attachment: &Attachment) -> Result<(), String> {
        let (endpoints, namespace) = (&attachment.endpoints, attachment.namespace.clone());
        blocking(move || namespace.require_no_way_out())
            .await
            .map_err(|error| error.to_string())?;
        let (policy, profile) = (self.gate().policy(), &seat.registration.profile);
        let plan = Plan::for_profile(policy, profile, ProbeEndpoint::ways(endpoints)).await;
        // As a candidate, the plan brings its own policy, which a reload cannot pull away.
        let report = self.tester.run(endpoints, &plan, Stage::Candidate).await;
        match report.grade {
            Grade::Pass => Ok(()),
            _ => Err(format!("the self-test failed inside the namespace: {}", report.summary())),
        }
    }

    async fn wire(&self, seat: &Seat, namespace: &Arc<Namespace>) -> io::Result<Attachment> {
        let inside = namespace.clone();
        let netns_listeners = blocking(move || {
            inside.require_no_way_out()?;
            NetnsListeners::install(&*inside, PROXY_PORT)
        });
        let netns_listeners = netns_listeners.await?;
        if let Err(why) = &netns_listeners.packet_log {
            return Err(io::Error::other(format!(
                "{why}: the kernel needs nftables with NAT, and nfnetlink_log"
            )));
        }
        let (sandbox, namespace) = (seat.sandbox.clone(), namespace.clone());
        let mut listener_set =
            ListenerSet::new(self.host.clone(), Some(sandbox.clone()), namespace.clone());
        listener_set.add_netns_listeners(netns_listeners)?;
        let ((endpoints, work), serving) = (listener_set.open(), TaskTracker::new());
        serving.spawn(work);
        serving.close();
        Ok(Attachment { sandbox, namespace, endpoints: endpoints.into(), serving })
    }
}

impl Attachment {
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{PROXY_PORT}")
    }

    /// Ends the sandbox, and returns once its listeners are closed.
    pub async fn detach(&self) {
        self.sandbox.end();
        self.serving.wait().await;
        let namespace = self.namespace.clone();
        // If it has gained a link, our rules are all that keeps it from using that.
        let _ = blocking(move || {
            namespace.require_no_way_out().and_then(|()| NetnsListeners::remove(&*namespace))
        })
        .await;
    }
}
