//! Tests files that hang or cannot be read for a while: secrets, token keys and the policy.

use std::fs::{self, File};
use std::io::BufReader;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit};

use crate::support::origin::mirror;
use crate::support::tls::{self, TestCa};
use crate::support::*;

const LAST_CHECK: &str = "sandgate_policy_last_check_timestamp_seconds";
/// The proxy tries a rejected policy again at least twice in this time.
const RETRIES: Duration = Duration::from_millis(2500);

/// A write lease on a file. While it is held, opening the file blocks, as on a mount that hangs.
/// The kernel ends it after 45 seconds, which is longer than `TIMEOUT`.
struct Hang(File);

impl Hang {
    #[track_caller]
    fn on(path: &Path) -> Option<Self> {
        const F_SETSIG: libc::c_int = 10;
        let hang = Self(File::open(path).unwrap());
        // The default signal for a blocked open is SIGIO, which would kill the tests.
        hang.fcntl(F_SETSIG, libc::SIGURG);
        // The lease is refused at a moment when the proxy has the file open.
        let is_held = (0..200).any(|_| {
            sleep(Duration::from_millis(5));
            hang.fcntl(libc::F_SETLEASE, libc::F_WRLCK)
        });
        requires("file leases", is_held).then_some(hang)
    }

    #[expect(unsafe_code, reason = "neither std nor rustix wraps file leases")]
    fn fcntl(&self, command: libc::c_int, argument: libc::c_int) -> bool {
        // SAFETY: the descriptor is open, and both commands take an integer and touch no memory.
        unsafe { libc::fcntl(self.0.as_raw_fd(), command, argument) != -1 }
    }
}

fn reader_threads(proxy: &Proxy) -> usize {
    let threads = fs::read_dir(format!("/proc/{}/task", proxy.id())).unwrap().flatten();
    let names = threads.filter_map(|thread| fs::read_to_string(thread.path().join("comm")).ok());
    names.filter(|name| name.trim() == "file-reader").count()
}

fn now() -> f64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

#[track_caller]
fn await_check(proxy: &Proxy) {
    let start = now();
    eventually("a check of the source", || (proxy.metric(LAST_CHECK, &[]) > start).then_some(()));
}

#[test]
fn a_secret_that_hangs_fails_only_its_own_requests() {
    let ca = TestCa::new();
    let origins = [(); 2].map(|()| ca.origin(&["good.test"], |stream| mirror(stream)));
    let mut policy = "secrets: {a: {file: a}, b: {file: b}}\nallow:\n".to_owned();
    for (origin, name) in origins.iter().zip(["a", "b"]) {
        let inject = format!(", inject: {{header: X-Key, secret: {name}}}}}");
        policy += &format!("  - {}\n", rule("good.test", origin.port, "tls").replace('}', &inject));
    }
    let mut proxy = Proxy::inspecting(&ca, |_, folder| {
        fs::write(folder.join("a"), "the-first-secret").unwrap();
        fs::write(folder.join("b"), "the-second-secret").unwrap();
        policy.clone()
    });
    let get = |origin: &Origin| {
        let stream =
            tls::client(&proxy.path("ca/ca.pem"), proxy.tunnel(&origin.target()), "good.test");
        Client(BufReader::new(stream)).send("GET / HTTP/1.1\r\nHost: good.test\r\n\r\n").response()
    };

    let Some(hang) = Hang::on(&proxy.path("a")) else { return };
    eventually("a refusal", || (get(&origins[0]).status == 502).then_some(()));
    for _ in 0..20 {
        get(&origins[0]).assert_refused(502, "secret_unavailable");
    }
    assert_eq!(reader_threads(&proxy), 1);
    assert_eq!(get(&origins[1]).status, 200);
    assert_eq!(proxy.admin_get("/healthz").status, 200);
    proxy.apply(&format!("{policy}deny: ['{}']", origins[1].target()));
    proxy.connect(&origins[1].target()).assert_refused(403, "deny_rule");
    assert_eq!(proxy.stderr().matches("requests that need a secret are failing").count(), 1);

    drop(hang);
    eventually("the secret to be back", || (get(&origins[0]).status == 200).then_some(()));
    let _hang = Hang::on(&proxy.path("a"));
    eventually("a refusal", || (get(&origins[0]).status == 502).then_some(()));
    proxy.signal(Signal::TERM);
    assert!(proxy.exit_status().success());
}

#[test]
fn a_policy_that_adds_an_unusable_secret_is_applied_when_the_secret_is_there() {
    let proxy = Proxy::start("allow: []");
    let naming = |file| format!("secrets: {{key: {{file: {file}}}}}");
    let rejected = proxy.policy_event_after(|| proxy.replace_policy(&naming("late")));
    assert_contains(rejected["error"].as_str().unwrap(), "secret `key`: cannot read file:late");
    sleep(RETRIES);
    proxy.events("policy", 2);
    assert_eq!(proxy.stderr().matches("was rejected").count(), 1);
    let applied = proxy.policy_event_after(|| fs::write(proxy.path("late"), "secret").unwrap());
    assert_eq!(applied["in_force"], rejected["revision"]);

    // A newer policy replaces one that is waiting.
    fs::write(proxy.path("slow"), "secret").unwrap();
    let Some(hang) = Hang::on(&proxy.path("slow")) else { return };
    let rejected = proxy.policy_event_after(|| proxy.replace_policy(&naming("slow")));
    assert_contains(rejected["error"].as_str().unwrap(), "did not finish");
    proxy.apply("deny: [a.test]");
    drop(hang);
    sleep(RETRIES);
    proxy.events("policy", 5);
}

#[test]
fn a_token_key_that_hangs_does_not_keep_another_from_being_revoked() {
    let keys = ["a", "b"].map(|name| name.repeat(32));
    let proxy = Proxy::custom(|command, folder| {
        for (name, key) in ["a", "b"].iter().zip(&keys) {
            fs::write(folder.join(name), key).unwrap();
            command.args(["--token-key-file", name]);
        }
    });
    let tokens = keys.map(|key| crate::tokens::token(&key, "one", "default", "1h"));
    let is_accepted = |token: &str| {
        let header = format!(
            "Proxy-Authorization: Basic {}",
            BASE64_STANDARD.encode(format!("any:{token}"))
        );
        let reply = proxy.request(&format!("CONNECT a.test:443 HTTP/1.1\r\n{header}\r\n\r\n"));
        format!("{reply:?}").contains("not_listed")
    };
    let Some(hang) = Hang::on(&proxy.path("a")) else { return };
    sleep(Duration::from_millis(600));
    assert!(is_accepted(&tokens[1]));
    fs::remove_file(proxy.path("b")).unwrap();
    eventually("the key to be revoked", || (!is_accepted(&tokens[1])).then_some(()));
    assert!(is_accepted(&tokens[0]));

    fs::remove_file(proxy.path("a")).unwrap();
    drop(hang);
    eventually("the other key to be revoked", || (!is_accepted(&tokens[0])).then_some(()));
}

#[test]
fn a_policy_that_could_not_be_read_is_read_again_although_it_has_not_changed() {
    let proxy = Proxy::start("allow: []");
    let limit_descriptors = |current| {
        let limit = Rlimit { current, ..getrlimit(Resource::Nofile) };
        prlimit(Pid::from_raw(proxy.id() as i32), Resource::Nofile, limit).unwrap();
    };
    let rejected = proxy.policy_event_after(|| {
        limit_descriptors(Some(0));
        proxy.replace_policy("deny: [a.test]");
    });
    assert_contains(rejected["error"].as_str().unwrap(), "Too many open files");
    sleep(RETRIES);
    proxy.events("policy", 2);
    let applied = proxy.policy_event_after(|| limit_descriptors(Some(1024)));
    assert_eq!(applied["result"], "applied");
    proxy.connect("a.test:443").assert_refused(403, "deny_rule");
}

#[test]
fn the_time_of_the_last_check_stops_while_the_policy_hangs_or_is_missing() {
    assert_eq!(Proxy::custom(|_, _| {}).metric(LAST_CHECK, &[]), 0.0);
    let proxy = Proxy::start("allow: []");
    let assert_stopped = || {
        sleep(Duration::from_millis(500));
        let start = now();
        sleep(Duration::from_millis(700));
        assert!(proxy.metric(LAST_CHECK, &[]) < start);
    };
    await_check(&proxy);
    fs::write(proxy.path("next"), "deny: [a.test]").unwrap();
    let Some(hang) = Hang::on(&proxy.path("next")) else { return };
    fs::rename(proxy.path("next"), proxy.path("policy.yaml")).unwrap();
    assert_stopped();
    assert_eq!(proxy.policy_event_after(|| drop(hang))["result"], "applied");
    await_check(&proxy);

    // Opening a pipe would block until somebody wrote to it.
    let rejected = proxy.policy_event_after(|| {
        shell(&format!("cd {}; mkfifo next; mv next policy.yaml", proxy.path("").display()));
    });
    assert_contains(rejected["error"].as_str().unwrap(), "not a regular file");
    proxy.policy_event_after(|| fs::remove_file(proxy.path("policy.yaml")).unwrap());
    assert_stopped();
    proxy.apply("allow: []");
    await_check(&proxy);
}
