//! One sample: a new process in a new network, on a core of its own.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::net::TcpStream;
use tokio::task::{JoinSet, LocalSet};
use tokio::time::sleep;

use crate::contender::{Contender, Program, policy};
use crate::load::{Fleet, Load};
use crate::origin::{self, HOST};
use crate::support::tls::{TestCa, trusting};
use crate::support::{TIMEOUT, isolate, shell};
use crate::workloads::{Entry, Trial};

const WARM_UP: Duration = Duration::from_millis(300);
const SPAN: Duration = Duration::from_secs(1);
const IDLE_TUNNELS: usize = 5000;

/// The workload's `Columns` say what the figures are.
pub type Sample = [f64; 2];

pub fn run(entry: &'static Entry) -> Sample {
    // The namespaces and the choice of core end with the thread.
    std::thread::spawn(|| {
        assert!(isolate());
        shell(&format!(
            "hosts=$(mktemp) && echo '127.0.0.1 {HOST}' > $hosts && chmod 644 $hosts
             mount --bind $hosts /etc/hosts && rm $hosts
             mount -t tmpfs tmpfs /dev/shm
             echo 4000 65000 > /proc/sys/net/ipv4/ip_local_port_range"
        ));
        let (allowed, authority) = (sched_getaffinity(None).unwrap(), TestCa::new());
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        pin_to(cores.next().unwrap());
        let contender = Contender::start(entry, &authority);
        pin_to(cores.next_back().unwrap());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        LocalSet::new().block_on(&runtime, sample(entry, &contender, &authority))
    })
    .join()
    .unwrap()
}

/// A process that this thread starts inherits the choice.
fn pin_to(core: usize) {
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).unwrap();
}

async fn sample(entry: &Entry, contender: &Contender, authority: &TestCa) -> Sample {
    let load = if let Trial::Rate(load) = entry.trial { load } else { Load::Tunnels };
    origin::start(load, authority.server(&[HOST], &[]));
    let roots = contender.roots().filter(|_| entry.is_inspected).unwrap_or(authority.file());
    let is_relay = entry.program == Program::Relay;
    let fleet = Arc::new(Fleet::new(contender.address(), is_relay, trusting(&roots, &[])));
    let _bystanders = open_tunnels(&fleet, entry.bystanders).await;
    match entry.trial {
        Trial::Rate(load) => rate(contender, &fleet, load).await,
        Trial::IdleTunnels => idle_tunnels(contender, &fleet).await,
        Trial::Reload => reload(entry, contender, &fleet).await,
        Trial::Rest => rest(contender).await,
    }
}

async fn rate(contender: &Contender, fleet: &Arc<Fleet>, load: Load) -> Sample {
    let mut clients = JoinSet::new();
    for _ in 0..load.clients() {
        clients.spawn_local(fleet.clone().client(load));
    }
    sleep(WARM_UP).await;
    let (start, cpu_before, before) =
        (Instant::now(), contender.cpu_time(), fleet.work.load(Relaxed));
    sleep(SPAN).await;
    let work = (fleet.work.load(Relaxed) - before) as f64 / load.unit();
    let spans = [contender.cpu_time() - cpu_before, start.elapsed()];
    if let Some(failure) = clients.try_join_next() {
        panic!("a client failed: {failure:?}");
    }
    spans.map(|span| work / span.as_secs_f64())
}

async fn idle_tunnels(contender: &Contender, fleet: &Fleet) -> Sample {
    sleep(WARM_UP).await;
    let before = contender.resident_kib();
    let _open = open_tunnels(fleet, IDLE_TUNNELS).await;
    sleep(WARM_UP).await;
    let after = contender.resident_kib();
    [(after - before) / IDLE_TUNNELS as f64, after / 1024.0]
}

/// From the rename to the end of the live self-test, while a client opens tunnel after tunnel.
async fn reload(entry: &Entry, contender: &Contender, fleet: &Fleet) -> Sample {
    let Contender::Sandgate(proxy) = contender else { panic!("only sandgate tests itself") };
    sleep(WARM_UP).await;
    fleet.tunnel().await.unwrap();
    let before = proxy.status()["revision"].clone();
    proxy.replace_policy(&(policy(entry) + "  - new.test\n"));
    let (start, mut slowest) = (Instant::now(), Duration::ZERO);
    loop {
        let asked = Instant::now();
        fleet.tunnel().await.unwrap();
        let test = &proxy.status()["last_selftest"];
        slowest = slowest.max(asked.elapsed());
        if test["revision"] != before && test["stage"] == "live" && test["result"] == "pass" {
            return [start.elapsed(), slowest].map(|span| span.as_secs_f64() * 1000.0);
        }
        assert!(start.elapsed() < TIMEOUT, "the change did not go live");
        sleep(Duration::from_millis(2)).await;
    }
}

async fn rest(contender: &Contender) -> Sample {
    sleep(SPAN).await;
    let before = contender.cpu_time();
    sleep(SPAN).await;
    [
        contender.resident_kib() / 1024.0,
        (contender.cpu_time() - before).div_duration_f64(SPAN) * 1000.0,
    ]
}

async fn open_tunnels(fleet: &Fleet, count: usize) -> Vec<TcpStream> {
    let tunnels = stream::iter(0..count).map(|_| fleet.tunnel());
    tunnels.buffer_unordered(Load::Tunnels.clients()).try_collect().await.unwrap()
}
