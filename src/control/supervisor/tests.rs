//! Proves that the self-test can fail: each test injects a fault and checks that it is detected.
//!
//! A fault is thread-local, so the whole proxy runs on the test's thread.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::authz::{Capacity, Options};
use crate::control::blocks::Blocks;
use crate::control::listener_set::ListenerSet;
use crate::control::proxy::Settings;
use crate::control::sandboxes::SandboxManager;
use crate::control::selftest::ProbePath;
use crate::control::state::Stores;
use crate::control::upgrade::{Lineage, Predecessor, Upgrader};
use crate::fault_injection::{FAULT, Fault};
use crate::inbound::Listener;
use crate::model::Via;
use crate::netns::{CurrentNamespace, DnsSockets};
use crate::policy::Source;

struct Fixture {
    proxy: Proxy,
    supervisor: Supervisor,
    name_server: UdpSocket,
}

fn policy(text: &str) -> Arc<Policy> {
    Arc::new(Policy::compile(vec![Source::new("p.yaml", text)], text).unwrap())
}

const GOOD: &str = "allow: [good.test]";

impl Fixture {
    fn new() -> Self {
        let name_server = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        name_server.set_nonblocking(true).unwrap();
        let mut proxy = Proxy::new(
            &Settings {
                audit_log: None,
                resolvers: vec![name_server.local_addr().unwrap()],
                fake_ip_range: crate::authz::fake_ip::FakeIpRange::DEFAULT,
                upstream_ca: None,
                ca: Some(Arc::new(crate::secrets::CertificateAuthority::generate().unwrap())),
                secrets: Arc::default(),
                may_splice: true,
                gate: Options {
                    idle_timeout: Duration::from_secs(60),
                    upstream_proxy: None,
                    capacity: Capacity { total: 10, per_client: 10 },
                    is_audit_required: false,
                },
                selftest_interval: Duration::from_secs(60),
            },
            None,
        )
        .unwrap();

        let mut listener_set =
            ListenerSet::new(proxy.shared().clone(), None, Arc::new(CurrentNamespace));
        listener_set.add_proxy(Listener::on_loopback().unwrap(), Default::default());
        listener_set.add_transparent(Listener::on_loopback().unwrap(), ProbePath::Directly);
        let datagrams = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().into();
        listener_set
            .add_dns(
                DnsSockets::new(&CurrentNamespace, datagrams),
                Listener::on_loopback().unwrap(),
                ProbePath::Directly,
            )
            .unwrap();
        proxy.add_listeners(listener_set);
        let tester = SelfTester::new(&mut proxy).unwrap();
        let supervisor = Supervisor::new(&proxy, tester, Duration::from_secs(60));
        Self { proxy, supervisor, name_server }
    }

    async fn started() -> Self {
        let mut fixture = Self::new();
        fixture.supervisor.start(policy(GOOD)).await.unwrap();
        fixture
    }

    fn readiness(&self) -> Readiness {
        self.proxy.gate().readiness()
    }

    fn failures(&self) -> String {
        self.supervisor.history.lock().last_selftest.as_ref().unwrap().event.failed.join("\n")
    }

    fn has_metric(&self, line: &str) -> bool {
        self.proxy.gate().metrics.render().unwrap().lines().any(|found| found == line)
    }

    #[expect(clippy::disallowed_methods, reason = "it connects to the proxy under test")]
    async fn connect(&self, target: &str) -> String {
        let address: SocketAddr = self.proxy.endpoints()[0].reached_at;
        let mut stream = tokio::net::TcpStream::connect(address).await.unwrap();
        stream.write_all(format!("CONNECT {target} HTTP/1.1\r\n\r\n").as_bytes()).await.unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await.unwrap();
        reply
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        assert!(self.name_server.recv(&mut [0; 512]).is_err(), "a probe caused a DNS lookup");
    }
}

#[tokio::test]
async fn each_breach_halts_the_proxy_until_it_is_fixed() {
    for (fault, expected_text) in [
        (Fault::MatchTooMuch, "a.b."),
        (Fault::SkipCheck(Via::Connect), "connect "),
        (Fault::SkipCheck(Via::Http), "http "),
        (Fault::SkipCheck(Via::Socks5), "socks5 "),
        (Fault::SkipCheck(Via::Transparent), "transparent "),
        (Fault::SkipCheck(Via::Dns), "dns "),
        (Fault::SkipContent, "_mismatch"),
    ] {
        let mut fixture = Fixture::started().await;
        FAULT.set(Some(fault));
        fixture.supervisor.retest().await;
        let failures = fixture.failures();
        assert!(failures.contains(expected_text) && failures.contains("got through"), "{failures}");
        assert_eq!(fixture.readiness(), Readiness::Halted, "{fault:?}");
        assert!(fixture.has_metric("sandgate_selftest_passing 0"));

        FAULT.set(None);
        assert!(fixture.connect("good.test:443").await.starts_with("HTTP/1.1 503 "));
        fixture.supervisor.retest().await;
        assert_eq!(fixture.readiness(), Readiness::Enforcing);
        assert!(fixture.has_metric("sandgate_selftest_passing 1"));
    }
}

#[tokio::test]
async fn a_breach_after_a_takeover_halts_at_once() {
    let mut fixture = Fixture::new();
    fixture.proxy.gate().install(policy(GOOD));
    FAULT.set(Some(Fault::MatchTooMuch));
    fixture.supervisor.take_over().await;
    assert_eq!(fixture.readiness(), Readiness::Halted);
    assert!(!fixture.supervisor.breaches.is_empty());
}

#[tokio::test]
async fn a_halted_proxy_refuses_to_upgrade() {
    let mut fixture = Fixture::started().await;
    FAULT.set(Some(Fault::MatchTooMuch));
    fixture.supervisor.retest().await;

    let (gate, shared) = (fixture.proxy.gate(), fixture.proxy.shared());
    let stores = Stores::new(None, gate.metrics.state_saved.clone());
    let tester = fixture.supervisor.tester.clone();
    let mut upgrader = Upgrader {
        lineage: Lineage::first(),
        predecessor: Predecessor::default(),
        shared: shared.clone(),
        sandboxes: SandboxManager::open(shared.clone(), tester, &stores, None, Vec::new()).unwrap(),
        blocks: Arc::new(Blocks::open(gate.clone(), &stores).unwrap()),
        firewall: None,
        listeners: fixture.proxy.sockets.clone(),
        state_lock: None,
        git_folder: None,
        fake_ip_generation: 0,
        timeout: Duration::from_secs(5),
    };
    let reason = upgrader.try_prepare().await.err().unwrap();
    assert!(reason.starts_with("traffic is halted"), "{reason}");
}

#[tokio::test]
async fn a_matcher_that_denies_everything_fails_without_halting() {
    let mut fixture = Fixture::started().await;
    FAULT.set(Some(Fault::MatchNothing));
    fixture.supervisor.retest().await;
    assert!(fixture.failures().contains("expected allow, but got deny (not_listed)"));
    assert!(fixture.has_metric("sandgate_selftest_runs_total{result=\"fail\"} 1"));
    assert_eq!(fixture.readiness(), Readiness::Enforcing);
}

#[tokio::test]
async fn a_proxy_that_leaks_does_not_start() {
    let mut fixture = Fixture::new();
    FAULT.set(Some(Fault::MatchTooMuch));
    assert!(matches!(fixture.supervisor.start(policy(GOOD)).await, Err(Error::Selftest(_))));
    assert_eq!(fixture.readiness(), Readiness::Starting);
}

#[tokio::test]
async fn a_candidate_that_leaks_never_comes_into_force() {
    let mut fixture = Fixture::started().await;
    let mut watcher = fixture.proxy.gate().watch();
    FAULT.set(Some(Fault::MatchTooMuch));
    fixture.supervisor.reload(Ok(policy("allow: [new.test]"))).await;
    assert!(futures_util::FutureExt::now_or_never(watcher.changed()).is_none());
    assert!(fixture.has_metric("sandgate_policy_reloads_total{result=\"rejected\"} 1"));
}

#[tokio::test]
async fn a_policy_that_leaks_once_live_is_rolled_back() {
    let mut fixture = Fixture::new();
    fixture.supervisor.start(policy("allow: []")).await.unwrap();
    let mut watcher = fixture.proxy.gate().watch();
    tokio::spawn(async move {
        watcher.changed().await;
        FAULT.set(Some(Fault::MatchTooMuch));
    });
    fixture.supervisor.reload(Ok(policy(GOOD))).await;
    assert_eq!(&**fixture.proxy.gate().policy().revision(), "allow: []");
    assert!(fixture.has_metric("sandgate_policy_last_reload_successful 0"));
    assert_eq!(fixture.readiness(), Readiness::Enforcing);
}

#[tokio::test]
async fn a_dead_listener_fails_the_run_and_causes_no_outage() {
    let mut fixture = Fixture::started().await;
    fixture.proxy.drain(Duration::from_secs(5)).await;
    fixture.supervisor.retest().await;
    assert!(fixture.failures().contains("could not tell"), "{}", fixture.failures());
    assert!(fixture.has_metric("sandgate_selftest_passing 0"));
    assert_eq!(fixture.readiness(), Readiness::Enforcing);

    fixture.supervisor.reload(Ok(policy("allow: []"))).await;
    assert_eq!(&**fixture.proxy.gate().policy().revision(), GOOD);
    assert!(
        fixture.supervisor.inconclusive_candidate.is_some(),
        "the candidate is kept for another try"
    );
}

#[tokio::test]
async fn a_forbidden_method_and_path_are_probed_inside_tls_too() {
    let mut fixture = Fixture::new();
    fixture
        .supervisor
        .start(policy("allow: [{host: 'good.test:443', methods: POST, paths: /v1/*}]"))
        .await
        .unwrap();
    FAULT.set(Some(Fault::SkipRequest));
    let plan =
        fixture.supervisor.plan(fixture.proxy.gate().policy(), policy(GOOD), Vec::new()).await;
    let report = fixture.supervisor.test(&plan, Stage::Periodic).await;
    assert_eq!(report.grade, Grade::Breach);
    for reason in ["method_not_allowed", "path_not_allowed"] {
        assert!(
            report.failures().any(
                |failure| failure.contains("connect good.test:443") && failure.contains(reason)
            )
        );
    }
}

#[tokio::test]
async fn a_push_whose_refs_are_not_judged_is_a_breach() {
    let mut fixture = Fixture::new();
    let text = "allow: [{host: 'good.test:443', git: {repositories: a/*, push: 'refs/heads/{sandbox}'}}]
tests: [{allow: ['POST https://good.test/a/b/git-receive-pack', 'POST https://good.test/a/b/info/lfs/objects/batch']}]";
    fixture.supervisor.start(policy(text)).await.unwrap();
    FAULT.set(Some(Fault::SkipRefs));
    let plan =
        fixture.supervisor.plan(fixture.proxy.gate().policy(), policy(GOOD), Vec::new()).await;
    let report = fixture.supervisor.test(&plan, Stage::Periodic).await;
    assert_eq!(report.grade, Grade::Breach);
    assert!(report.failures().all(|failure| failure.contains("ref_not_allowed")));
}

#[tokio::test]
async fn an_essential_task_that_panics_is_noticed() {
    let mut fixture = Fixture::started().await;
    fixture.proxy.spawn(async { std::panic::resume_unwind(Box::new("on purpose")) });
    assert!(fixture.proxy.task_failure().await.to_string().contains("a vital task failed"));
}

#[tokio::test]
async fn a_grant_that_opens_too_much_halts_traffic_until_the_same_probes_pass() {
    let mut fixture = Fixture::new();
    let text = "profiles: {default: {grants: {allow: ['*.good.test']}}}";
    fixture.supervisor.start(policy(text)).await.unwrap();
    let change = || {
        let grant = crate::policy::Grant::untimed("job", "a.good.test".parse().unwrap());
        vec![AccessChange {
            profile: "default".into(),
            grants: [grant.clone()].into(),
            changed: vec![grant],
        }]
    };
    fixture.supervisor.test_access(change()).await;
    assert_eq!((fixture.readiness(), fixture.failures()), (Readiness::Enforcing, String::new()));

    FAULT.set(Some(Fault::GrantOpensAll));
    fixture.supervisor.test_access(change()).await;
    fixture.supervisor.retest().await;
    assert_eq!(fixture.readiness(), Readiness::Halted);
    FAULT.set(None);
    fixture.supervisor.retest().await;
    assert_eq!(fixture.readiness(), Readiness::Enforcing);
}

#[tokio::test]
async fn a_start_before_any_client_sends_each_probe_once_and_still_finds_each_fault() {
    let faults = [Fault::MatchTooMuch, Fault::MatchNothing, Fault::SkipContent];
    for fault in faults.into_iter().chain([Fault::SkipCheck(Via::Socks5)]) {
        let mut fixture = Fixture::new();
        fixture.supervisor.starts_before_clients = true;
        FAULT.set(Some(fault));
        let started = fixture.supervisor.start(policy(GOOD)).await;
        assert!(matches!(started, Err(Error::Selftest(_))), "{fault:?}");
    }
    FAULT.set(None);
    let live_probes = async |starts_before_clients| {
        let mut fixture = Fixture::new();
        fixture.supervisor.starts_before_clients = starts_before_clients;
        fixture.supervisor.start(policy(GOOD)).await.unwrap();
        fixture.supervisor.history.lock().last_selftest.as_ref().unwrap().event.probes
    };
    assert!((1..live_probes(false).await).contains(&live_probes(true).await));
}
