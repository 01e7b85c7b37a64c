//! The gate's listeners inside one registered namespace.

use std::io;
use std::sync::Arc;

use tokio_util::task::TaskTracker;

use super::{Pool, Seat};
use crate::authz::Sandbox;
use crate::control::blocking;
use crate::control::listener_set::Outpost;
use crate::control::selftest::{Door, Grade, Plan};
use crate::netns::{Namespace, Wiring};
use crate::telemetry::Stage;

/// The same in every namespace, so that a sandbox's variables can be set before it is attached.
const PROXY_PORT: u16 = 3128;

#[derive(Clone)]
pub struct Attachment {
    sandbox: Arc<Sandbox>,
    namespace: Arc<Namespace>,
    doors: Arc<[Door]>,
    serving: TaskTracker,
}

impl Pool {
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
        let (doors, namespace) = (&attachment.doors, attachment.namespace.clone());
        blocking(move || namespace.require_no_way_out())
            .await
            .map_err(|error| error.to_string())?;
        let (policy, profile) = (self.gate().policy(), &seat.registration.profile);
        let plan = Plan::for_profile(policy, profile, Door::ways(doors)).await;
        // As a candidate, the plan brings its own policy, which a reload cannot pull away.
        let report = self.tester.run(doors, &plan, Stage::Candidate).await;
        match report.grade {
            Grade::Pass => Ok(()),
            _ => Err(format!("the self-test failed inside the namespace: {}", report.summary())),
        }
    }

    async fn wire(&self, seat: &Seat, namespace: &Arc<Namespace>) -> io::Result<Attachment> {
        let inside = namespace.clone();
        let wiring = blocking(move || {
            inside.require_no_way_out()?;
            Wiring::install(&*inside, PROXY_PORT)
        });
        let wiring = wiring.await?;
        if let Err(why) = &wiring.packet_log {
            return Err(io::Error::other(format!(
                "{why}: the kernel needs nftables with NAT, and nfnetlink_log"
            )));
        }
        let (sandbox, namespace) = (seat.sandbox.clone(), namespace.clone());
        let mut outpost = Outpost::new(self.host.clone(), Some(sandbox.clone()), namespace.clone());
        outpost.add_wiring(wiring)?;
        let ((doors, work), serving) = (outpost.open(), TaskTracker::new());
        serving.spawn(work);
        serving.close();
        Ok(Attachment { sandbox, namespace, doors: doors.into(), serving })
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
            namespace.require_no_way_out().and_then(|()| Wiring::remove(&*namespace))
        })
        .await;
    }
}
