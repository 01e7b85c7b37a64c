//! Tells whether probes that fail in a namespace say anything about that namespace.
//!
//! Probes also fail when the proxy is paused, or short of CPU time, threads or descriptors. So while
//! they run, the proxy keeps probing one of its own listeners, which no sandbox's rules can affect.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::fcntl_dupfd_cloexec;
use tokio::time::{Instant, sleep};

use crate::control::blocking;
use crate::control::selftest::{Grade, Plan, ProbeEndpoint, SelfTester};
use crate::inbound::descriptors::DescriptorBudget;
use crate::netns::{Namespace, SocketFactory, SocketKind};
use crate::telemetry::Stage;

const SAMPLE_PAUSE: Duration = Duration::from_millis(100);
/// This is half of the time that a single probe gets, and a sample consists of several.
const MAX_SAMPLE_TIME: Duration = Duration::from_secs(1);
/// A probe takes four descriptors, and the samples run beside the namespace's probes.
const DESCRIPTORS_PER_PROBE: usize = 2 * 4;

pub struct HealthCheck<'a> {
    pub tester: &'a SelfTester,
    /// A listener in the proxy's own namespace.
    pub reference: &'a [ProbeEndpoint],
    pub plan: &'a Plan,
    pub namespace: &'a Arc<Namespace>,
}

impl HealthCheck<'_> {
    /// Runs `work`. Also returns whether the proxy was healthy from before its start to after its end.
    pub async fn during<T>(&self, work: impl Future<Output = T>) -> (T, bool) {
        let mut sample_started = Instant::now();
        let mut is_healthy = self.sample().await;
        let sample_repeatedly = async {
            loop {
                // The samples' periods have no gaps, so a pause falls into one of them.
                let now = Instant::now();
                is_healthy &= now - std::mem::replace(&mut sample_started, now) < MAX_SAMPLE_TIME;
                sleep(SAMPLE_PAUSE).await;
                is_healthy = is_healthy && self.sample().await;
            }
        };
        let output = tokio::select! {
            output = work => output,
            never = sample_repeatedly => never,
        };
        let is_healthy = is_healthy && self.sample().await;
        (output, is_healthy && sample_started.elapsed() < MAX_SAMPLE_TIME)
    }

    async fn sample(&self) -> bool {
        let namespace = self.namespace.clone();
        blocking(move || require_resources(&namespace)).await.is_ok()
            && self.tester.run(self.reference, self.plan, Stage::Candidate).await.grade
                == Grade::Pass
    }
}

/// Fails unless a socket can be created in the namespace, and enough descriptors are free for probes.
fn require_resources(namespace: &Namespace) -> io::Result<()> {
    let socket = namespace.socket(SocketKind::Udp { is_v6: false })?;
    let mut lowest = 0;
    // Each copy is closed at once, so that counting the free descriptors does not use them up.
    for _ in 0..DescriptorBudget::available().concurrent_probes() * DESCRIPTORS_PER_PROBE {
        lowest = fcntl_dupfd_cloexec(&socket, lowest)?.as_raw_fd() + 1;
    }
    Ok(())
}
