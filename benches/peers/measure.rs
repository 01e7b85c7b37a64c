//! Takes one sample of one entry.
//!
//! The proxy is a new process in a new network namespace. It is pinned to one core, and the clients
//! and the origin to another.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::net::TcpStream;
use tokio::task::{JoinSet, LocalSet};
use tokio::time::sleep;

use crate::load::{Clients, Load};
use crate::origin::{self, HOST};
use crate::proxies::{Program, RunningProxy, policy};
use crate::support::tls::{TestCa, trusting};
use crate::support::{TIMEOUT, isolate, shell};
use crate::workloads::{Entry, Measurement};

const WARM_UP: Duration = Duration::from_millis(300);
const MEASURED_TIME: Duration = Duration::from_secs(1);
const IDLE_TUNNELS: usize = 5000;

/// The two figures of one measurement. The workload's `columns` say what they mean.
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
        let allowed = sched_getaffinity(None).unwrap();
        let origin_ca = TestCa::new();
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        pin_to(cores.next().unwrap());
        let running = RunningProxy::start(entry, &origin_ca);
        pin_to(cores.next_back().unwrap());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        LocalSet::new().block_on(&runtime, sample(entry, &running, &origin_ca))
    })
    .join()
    .unwrap()
}

/// Pins this thread to a core. A process that it starts afterwards inherits that.
fn pin_to(core: usize) {
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).unwrap();
}

async fn sample(entry: &Entry, running: &RunningProxy, origin_ca: &TestCa) -> Sample {
    let load = if let Measurement::Rate(load) = entry.measurement { load } else { Load::Tunnels };
    origin::start(load, origin_ca.server(&[HOST], &[]));
    let roots = running.ca_certificate().filter(|_| entry.is_inspected).unwrap_or(origin_ca.file());
    let is_relay = entry.program == Program::Relay;
    let clients = Arc::new(Clients::new(running.address(), is_relay, trusting(&roots, &[])));
    let _idle_tunnels = open_tunnels(&clients, entry.idle_tunnels).await;
    match entry.measurement {
        Measurement::Rate(load) => rate(running, &clients, load).await,
        Measurement::IdleTunnels => idle_tunnels(running, &clients).await,
        Measurement::Reload => reload(entry, running, &clients).await,
        Measurement::AtRest => at_rest(running).await,
    }
}

async fn rate(running: &RunningProxy, clients: &Arc<Clients>, load: Load) -> Sample {
    let mut tasks = JoinSet::new();
    for _ in 0..load.clients() {
        tasks.spawn_local(clients.clone().run_one(load));
    }
    sleep(WARM_UP).await;
    let start = Instant::now();
    let cpu_before = running.cpu_time();
    let before = clients.work.load(Relaxed);
    sleep(MEASURED_TIME).await;
    let work = (clients.work.load(Relaxed) - before) as f64 / load.unit();
    let spans = [running.cpu_time() - cpu_before, start.elapsed()];
    if let Some(failure) = tasks.try_join_next() {
        panic!("a client failed: {failure:?}");
    }
    spans.map(|span| work / span.as_secs_f64())
}

async fn idle_tunnels(running: &RunningProxy, clients: &Clients) -> Sample {
    sleep(WARM_UP).await;
    let before = running.resident_kib();
    let _open = open_tunnels(clients, IDLE_TUNNELS).await;
    sleep(WARM_UP).await;
    let after = running.resident_kib();
    [(after - before) / IDLE_TUNNELS as f64, after / 1024.0]
}

/// Times a policy change from the file's rename to the end of the live self-test. A client keeps
/// opening tunnels meanwhile, and the slowest of them is the second figure.
async fn reload(entry: &Entry, running: &RunningProxy, clients: &Clients) -> Sample {
    let RunningProxy::Sandgate(proxy) = running else { panic!("only sandgate is reloaded") };
    sleep(WARM_UP).await;
    clients.tunnel().await.unwrap();
    let before = proxy.status()["revision"].clone();
    proxy.replace_policy(&(policy(entry) + "  - new.test\n"));
    let start = Instant::now();
    let mut slowest = Duration::ZERO;
    loop {
        let tunnel_start = Instant::now();
        clients.tunnel().await.unwrap();
        let test = &proxy.status()["last_selftest"];
        slowest = slowest.max(tunnel_start.elapsed());
        if test["revision"] != before && test["stage"] == "live" && test["result"] == "pass" {
            return [start.elapsed(), slowest].map(|span| span.as_secs_f64() * 1000.0);
        }
        assert!(start.elapsed() < TIMEOUT, "the change did not go live");
        sleep(Duration::from_millis(2)).await;
    }
}

async fn at_rest(running: &RunningProxy) -> Sample {
    sleep(MEASURED_TIME).await;
    let before = running.cpu_time();
    sleep(MEASURED_TIME).await;
    [
        running.resident_kib() / 1024.0,
        (running.cpu_time() - before).div_duration_f64(MEASURED_TIME) * 1000.0,
    ]
}

async fn open_tunnels(clients: &Clients, count: usize) -> Vec<TcpStream> {
    let tunnels = stream::iter(0..count).map(|_| clients.tunnel());
    tunnels.buffer_unordered(Load::Tunnels.clients()).try_collect().await.unwrap()
}
