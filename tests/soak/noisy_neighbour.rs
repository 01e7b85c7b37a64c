//! A noisy sandbox runs each flood in turn, beside a quiet one that must lose nothing.
//!
//! Both are behind one gateway, so they share its listeners, its DNS socket and its packet log. The
//! audit log is required, and its collector is slow.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{JoinHandle, scope, sleep};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use serde_json::json;

use crate::floods::{FLOODS, Flood, OUTSIDE, Targets};
use crate::support::netns::{Netns, isolate_for_namespaces};
use crate::support::tls::TestCa;
use crate::support::{Client, Origin, Proxy, audit_lines_of, rule, shell};
use crate::traffic::look_up_at;

const QUIET_GATEWAY: &str = "10.200.2.1";
const MAX_REVOCATION: Duration = Duration::from_secs(1);
/// The collector reads this much, and then pauses, which makes about 1 MB a second.
const COLLECTOR_READ_LEN: u64 = 50_000;
const COLLECTOR_PAUSE: Duration = Duration::from_millis(50);

struct Pool {
    proxy: Proxy,
    noisy: Netns,
    quiet: Netns,
    targets: Targets,
    echo: Origin,
    rules: String,
}

#[test]
fn a_quiet_sandbox_loses_nothing_to_any_flood() {
    let _machine = crate::MACHINE.lock();
    if !isolate_for_namespaces() {
        return;
    }
    let (mut pool, collector) = Pool::start();
    let mut rounds = 0;
    for flood in &FLOODS {
        rounds += pool.run_beside(flood, crate::duration() / FLOODS.len() as u32);
    }
    // Kernel drops are collected a moment after they happen.
    sleep(Duration::from_secs(3));
    let denied = pool.proxy.metric("sandgate_denied_total", &[]);
    pool.proxy.signal(Signal::TERM);
    assert!(pool.proxy.exit_status().success());

    let log = collector.join().unwrap();
    let [allows, denials, summaries] =
        ["allow", "deny", "deny_summary"].map(|it| audit_lines_of(&log, it));
    let of_quiet =
        |lines: &[serde_json::Value]| lines.iter().filter(|it| it["sandbox"] == "quiet").count();
    assert_eq!(of_quiet(&allows), rounds + FLOODS.len());
    assert_eq!(of_quiet(&denials), 3 * rounds + FLOODS.len());
    assert_eq!(of_quiet(&summaries), 0);
    let summarized: u64 = summaries.iter().map(|line| line["count"].as_u64().unwrap()).sum();
    println!("{} denials had lines, and {summarized} were in summaries", denials.len());
    assert!(summarized > 0, "no flood was large enough to be summarized");
    assert_eq!((denials.len() as u64 + summarized) as f64, denied);
}

impl Pool {
    /// Also returns the collector, whose result is the whole audit log.
    fn start() -> (Self, JoinHandle<String>) {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        shell("echo 1 > /proc/sys/net/ipv4/ip_forward");
        let noisy = Netns::routed("noisy", "sb-1", 1);
        let quiet = Netns::routed("quiet", "sb-2", 2);
        Netns::routed("outside", "up-3", 3);

        let repeating = |bytes: &'static [u8]| {
            Origin::start(move |mut client| {
                let _ = (0..1 << 20).try_for_each(|_| client.0.get_mut().write_all(bytes));
            })
        };
        let web = Origin::mirror().port;
        let download = repeating(&[0; 1 << 16]).port;
        let interim = repeating(b"HTTP/1.1 103 Early Hints\r\n\r\n".repeat(100).leak()).port;
        let silent = Origin::start(|mut client| {
            let _ = std::io::copy(&mut client.0, &mut std::io::sink());
        });
        let rules = [
            rule("good.test", web, "http"),
            rule("good.test", download, "tcp"),
            rule("good.test", interim, "http"),
            rule("good.test", silent.port, "tls").replace('}', ", methods: GET}"),
        ]
        .join(", ");
        let mut collector = None;
        let proxy = Proxy::inspecting(&TestCa::new(), |command, folder| {
            collector = Some(start_collector(folder.join("pipe")));
            command.args("--listen [::]:3128 --transparent [::]:3129 --dns [::]:3153".split(' '));
            command.args("--gateway sb-* --max-connections 1000".split(' '));
            command.args("--audit-log pipe --audit-required".split(' '));
            format!("allow: [{rules}]")
        });
        proxy.register("noisy", json!({"profile": "default", "client": "10.200.1.2"}));
        proxy.register("quiet", json!({"profile": "default", "client": "10.200.2.2"}));
        let ca_certificate = proxy.path("ca/ca.pem");
        let targets = Targets { web, download, interim, silent: silent.port, ca_certificate };
        (Self { proxy, noisy, quiet, targets, echo: Origin::echo(), rules }, collector.unwrap())
    }

    /// Returns how many rounds the quiet sandbox made during the flood.
    fn run_beside(&self, flood: &Flood, duration: Duration) -> usize {
        let revocable = rule("revoked.test", self.echo.port, "tcp");
        self.proxy.replace_policy(&format!("allow: [{}, {revocable}]", self.rules));
        assert_eq!(self.proxy.api("POST", "/v1/reload", "").status, 200);
        let has_revoked = AtomicBool::new(false);
        let start = Instant::now();
        // The last condition ends the flood if the revocation fails.
        let is_on = || {
            start.elapsed() < duration
                || (!has_revoked.load(SeqCst) && start.elapsed() < 10 * duration)
        };
        scope(|scope| {
            for _ in 0..flood.threads {
                scope.spawn(|| self.noisy.within(|| (flood.run)(&self.targets, &is_on)));
            }
            let quiet = scope.spawn(|| {
                self.quiet.within(|| {
                    (0..).take_while(|_| is_on()).map(|_| self.quiet_round()).collect::<Vec<_>>()
                })
            });
            sleep(duration / 2);
            let revocation = self.quiet.within(|| self.revoke());
            has_revoked.store(true, SeqCst);
            let rounds = quiet.join().unwrap();
            println!(
                "{}: {} quiet rounds, the slowest in {:.0?}; revoked in {revocation:.0?}",
                flood.name,
                rounds.len(),
                rounds.iter().max().unwrap(),
            );
            assert!(revocation < MAX_REVOCATION);
            rounds.len()
        })
    }

    /// Makes one allowed request and three denied attempts, with no retries. Returns the time taken.
    fn quiet_round(&self) -> Duration {
        let start = Instant::now();
        let name_server = (QUIET_GATEWAY, 53);
        let address = look_up_at(name_server, "good.test").unwrap();
        let mut client = Client::over(TcpStream::connect((address, self.targets.web)).unwrap());
        let response = client.send("GET / HTTP/1.1\r\nHost: good.test\r\n\r\n").response();
        assert_eq!(response.status, 200, "{}", response.head);

        assert_eq!(look_up_at(name_server, &format!("q{}.test", fastrand::u64(..))), None);
        quiet_client().connect("unlisted.test:443").assert_refused(403, "not_listed");
        UdpSocket::bind("0.0.0.0:0").unwrap().send_to(b"quic", (OUTSIDE, 443)).unwrap();
        let elapsed = start.elapsed();
        sleep(Duration::from_millis(20));
        elapsed
    }

    /// Removes a rule from the policy file, and returns how long a tunnel that needs it stays open.
    fn revoke(&self) -> Duration {
        let target = format!("revoked.test:{}", self.echo.port);
        let mut tunnel = quiet_client().tunnel(&target);
        tunnel.assert_echoes();
        let start = Instant::now();
        self.proxy.replace_policy(&format!("allow: [{}]", self.rules));
        tunnel.read_rest();
        let elapsed = start.elapsed();
        quiet_client().connect(&target).assert_refused(403, "not_listed");
        elapsed
    }
}

fn quiet_client() -> Client {
    Client::over(TcpStream::connect((QUIET_GATEWAY, 3128)).unwrap())
}

fn start_collector(path: PathBuf) -> JoinHandle<String> {
    shell(&format!("mkfifo {}", path.display()));
    std::thread::spawn(move || {
        let (mut pipe, mut log) = (File::open(path).unwrap(), Vec::new());
        while (&mut pipe).take(COLLECTOR_READ_LEN).read_to_end(&mut log).unwrap() > 0 {
            sleep(COLLECTOR_PAUSE);
        }
        String::from_utf8(log).unwrap()
    })
}
