//! Compares the proxy's lookups with glibc's, on a private `/etc` and network.
//!
//! Each test keeps one proxy while it rewrites the files, so each also tests that changes are seen.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, TcpListener};
use std::process::Command;
use std::time::Duration;

use hickory_proto::op::ResponseCode::{NXDomain, NotImp, Refused, ServFail};
use hickory_proto::rr::RecordType::{A, AAAA};

use super::scripted_server::Reaction::{self, After, BareCode, Code, NoRecursion, Silence};
use super::scripted_server::{Script, ScriptedServer, Seen, addresses};
use crate::support::*;

const PORT: u16 = 8000;
/// The addresses that the tests' names can have. The proxy's result is read by listening on each.
const CANDIDATES: [&str; 5] = ["127.0.1.1", "127.0.1.2", "127.0.1.3", "127.0.1.200", "::1"];
const TWO_SERVERS: &str = "nameserver 127.0.0.11\nnameserver 127.0.0.12\n";

struct Machine {
    proxy: Proxy,
    servers: Vec<ScriptedServer>,
}

impl Machine {
    fn start(servers: &[(&str, Script)]) -> Option<Self> {
        let has_glibc = requires_program(&["sh", "-c", "getent --version | grep -qi 'g.*libc'"]);
        if !(has_glibc && requires_ipv6() && isolate()) {
            return None;
        }
        // `getent` asks only for the families in which the machine has an address.
        shell(
            "ip address add 192.0.2.1 dev lo; ip address add 2001:db8::1 dev lo nodad
             ip address add fe80::53/64 dev lo nodad
             mount -t tmpfs tmpfs /etc
             echo 'hosts: files dns' > /etc/nsswitch.conf; echo 'multi on' > /etc/host.conf",
        );
        let servers = servers.iter().map(|&(ip, script)| ScriptedServer::start(ip, script));
        let servers = servers.collect();
        let proxy = Proxy::custom(|command, folder| {
            let policy = format!("allow: [{}]", rule("*.corp.test", PORT, "tcp"));
            fs::write(folder.join("policy.yaml"), policy).unwrap();
            command.args(["--policy", "policy.yaml"]).env_remove("SANDGATE_RESOLVER");
        });
        Some(Self { proxy, servers })
    }

    fn write(&self, file: &str, text: impl AsRef<[u8]>) {
        fs::write(format!("/etc/{file}"), text).unwrap();
        await_next_check();
    }

    fn connect(&self, label: &str) -> Response {
        self.proxy.connect(&format!("{label}.corp.test:{PORT}"))
    }

    /// Returns the candidates that the proxy reaches under a name.
    fn reached(&self, label: &str) -> Vec<&'static str> {
        if self.connect(label).header("proxy-status").is_some_and(|it| it.contains("error=dns_")) {
            return Vec::new();
        }
        let is_reached = |ip: &&str| {
            let _listener = TcpListener::bind((ip.parse::<IpAddr>().unwrap(), PORT)).unwrap();
            self.connect(label).status == 200
        };
        CANDIDATES.into_iter().filter(is_reached).collect()
    }

    /// Returns which server was asked which types of question, by which transport and with EDNS.
    fn take_questions(&self) -> BTreeSet<(usize, String, u16, bool, bool)> {
        let of_server = |(index, server): (usize, &ScriptedServer)| {
            let queries = server.take_queries().into_iter();
            // glibc goes on to the search domain of the host name, and asks both types over TCP.
            let queries = queries.filter(|it| it.name.ends_with(".corp.test."));
            let queries = queries.filter(|it| !it.is_tcp || it.kind == A);
            queries.map(move |it| (index, it.name, it.kind.into(), it.is_tcp, it.has_edns))
        };
        self.servers.iter().enumerate().flat_map(of_server).collect()
    }

    /// Asserts that glibc and the proxy both find these addresses, and ask the same questions.
    #[track_caller]
    fn assert_both_find(&self, label: &str, expected: &[&str]) {
        self.take_questions();
        let output =
            Command::new("getent").args(["ahosts", &format!("{label}.corp.test")]).output();
        let listing = text_of(&output.unwrap());
        let is_listed = |ip: &&str| listing.lines().any(|line| line.starts_with(&format!("{ip} ")));
        let by_glibc: Vec<_> = CANDIDATES.into_iter().filter(is_listed).collect();
        assert_eq!(by_glibc, expected, "glibc's addresses for {label}");
        let questions = self.take_questions();
        assert_eq!(self.reached(label), expected, "the proxy's addresses for {label}");
        assert_eq!(self.take_questions(), questions, "the questions for {label}");
    }

    #[track_caller]
    fn assert_fails(&self, label: &str, detail: &str) {
        let response = self.connect(label);
        response.assert_refused(502, "dns_error");
        assert_contains(&response.body, detail);
        assert!(!response.body.contains("127.0."), "{}", response.body);
    }
}

/// Waits until the proxy's last look at the files is too old for it to rely on.
fn await_next_check() {
    std::thread::sleep(Duration::from_millis(200));
}

fn label(seen: &Seen) -> &str {
    seen.name.split('.').next().unwrap()
}

#[test]
fn the_second_server_is_asked_only_if_the_first_has_failed() {
    let first = |seen: &Seen| match (label(seen), seen.kind) {
        ("refused" | "all-refused", _) => Code(Refused),
        ("bare", _) => BareCode(Refused),
        ("servfail" | "all-servfail", _) | ("half", AAAA) => Code(ServFail),
        ("notimp", _) => Code(NotImp),
        ("lame", _) => NoRecursion,
        ("silent", _) => Silence,
        ("gone", _) | ("only-a", AAAA) => Code(NXDomain),
        ("empty", _) => addresses(""),
        ("slow", _) => After(Duration::from_millis(1200), addresses("127.0.1.1").into()),
        _ => addresses("127.0.1.1"),
    };
    let second = |seen: &Seen| match label(seen) {
        "all-refused" => Code(Refused),
        "all-servfail" => Code(ServFail),
        _ => addresses("127.0.1.2"),
    };
    let Some(machine) = Machine::start(&[("127.0.0.11", first), ("127.0.0.12", second)]) else {
        return;
    };
    machine.write("resolv.conf", TWO_SERVERS);
    for label in ["internal", "half", "only-a", "slow"] {
        machine.assert_both_find(label, &["127.0.1.1"]);
    }
    for label in ["refused", "servfail", "notimp", "lame"] {
        machine.assert_both_find(label, &["127.0.1.2"]);
    }
    // Older versions of glibc wait out the timeout for this one.
    assert_eq!(machine.reached("bare"), ["127.0.1.2"]);
    for (label, detail) in [
        ("gone", "no such name"),
        ("empty", "no address"),
        ("all-refused", "REFUSED"),
        ("all-servfail", "SERVFAIL"),
    ] {
        machine.assert_both_find(label, &[]);
        machine.assert_fails(label, detail);
    }
    machine.write("resolv.conf", format!("{TWO_SERVERS}options timeout:1 attempts:1"));
    machine.assert_both_find("silent", &["127.0.1.2"]);
    // The timeout is longer than a test waits, so only the ICMP errors can end the first two tries.
    let closed = "options timeout:30\nnameserver 127.0.0.13\nnameserver 198.51.100.1\n";
    machine.write("resolv.conf", format!("{closed}nameserver 127.0.0.12"));
    machine.assert_both_find("internal", &["127.0.1.2"]);
    machine.write("resolv.conf", closed);
    machine.assert_fails("internal", "cannot be reached");
}

#[test]
fn every_address_is_found_however_late_or_large_the_answer_is() {
    let server = |seen: &Seen| match (label(seen), seen.kind) {
        ("late-a", A) | ("late-aaaa", AAAA) => {
            After(Duration::from_millis(400), addresses("127.0.1.1 ::1").into())
        }
        ("lost-a", A) | ("lost-aaaa", AAAA) if !seen.is_repeat => Silence,
        ("aliased", _) => Reaction::Addresses(vec![[127, 0, 1, 3].into()], 9),
        ("large", _) => Reaction::Addresses((1..=200).map(|n| [127, 0, 1, n].into()).collect(), 1),
        _ => addresses("127.0.1.1 ::1"),
    };
    let Some(machine) = Machine::start(&[("127.0.0.11", server)]) else { return };
    machine.write("resolv.conf", "nameserver 127.0.0.11\noptions timeout:1");
    for label in ["late-a", "late-aaaa", "lost-a", "lost-aaaa"] {
        machine.assert_both_find(label, &["127.0.1.1", "::1"]);
    }
    machine.assert_both_find("aliased", &["127.0.1.3"]);
    machine.assert_both_find("large", &CANDIDATES[..4]);

    (0..8).for_each(|number| drop(machine.connect(&format!("host-{number}"))));
    let queries = machine.servers[0].take_queries();
    assert!(queries.iter().map(|it| it.source_port).collect::<BTreeSet<_>>().len() > 8);
}

#[test]
fn resolv_conf_means_what_it_means_to_glibc() {
    let Some(machine) = Machine::start(&[
        ("127.0.0.11", |_| addresses("127.0.1.1 ::1")),
        ("127.0.0.1", |_| addresses("127.0.1.2")),
        ("fe80::53%1", |_| addresses("127.0.1.3")),
    ]) else {
        return;
    };
    // The name stays the same, and its TTL is long, so each change must also empty the cache.
    machine.assert_both_find("a", &["127.0.1.2"]);
    let (listed, default) = (&["127.0.1.1", "::1"][..], &["127.0.1.2"][..]);
    let closed = "nameserver 127.0.0.13\n".repeat(3);
    for (text, expected) in [
        (
            &b"# caf\xe9\n; x\nlookup file bind\nsortlist x\nnameserver\t127.0.0.11 # x\n"[..],
            listed,
        ),
        (b"", default),
        (b"nameserver dns.test\n nameserver 127.0.0.1\nnameserver 127.11\noptions x y:1", listed),
        (b"nameserver fe80::53%lo\n", &["127.0.1.3"]),
        (b"nameserver 127.0.0.11\noptions use-vc\n", listed),
        (b"nameserver 127.0.0.11\noptions edns0 trust-ad ndots:1\n", listed),
        (b"nameserver 127.0.0.11\noptions single-request\n", listed),
        (format!("{closed}nameserver 127.0.0.11\n").as_bytes(), &[]),
    ] {
        machine.write("resolv.conf", text);
        machine.assert_both_find("a", expected);
    }
    eventually("the warning about the fourth server", || {
        machine.proxy.stderr().contains("line 4 is ignored: only the first three").then_some(())
    });

    // glibc knows `no-aaaa` only since 2.36, and rejects a line that ends in CRLF.
    machine.write("resolv.conf", "\u{feff}nameserver 127.0.0.11\r\noptions no-aaaa\r\n");
    assert_eq!(machine.reached("a"), ["127.0.1.1"]);
    machine.write("resolv.conf", "nameserver 127.0.0.11\nnameserver 127.0.0.1\noptions rotate");
    let found = BTreeSet::from([machine.reached("a"), machine.reached("b")]);
    assert_eq!(found, BTreeSet::from([listed.to_vec(), default.to_vec()]));
}

#[test]
fn a_file_that_cannot_be_used_is_reported_and_no_server_is_guessed() {
    let Some(machine) = Machine::start(&[("127.0.0.1", |_| addresses("127.0.1.2"))]) else {
        return;
    };
    machine.write("hosts", "127.0.1.1 listed.corp.test");
    for (script, detail) in [
        ("echo 'nameserver 127.0.0.1:53' > resolv.conf", "resolv.conf has no usable"),
        ("printf '\\377\\376n\\0' > resolv.conf", "UTF-16"),
        ("mkdir resolv.conf", "Is a directory"),
        ("mkfifo resolv.conf", "it is a pipe"),
        ("ln -s resolv.conf resolv.conf", "symbolic links"),
    ] {
        shell(&format!("cd /etc; rm -rf resolv.conf; {script}"));
        await_next_check();
        machine.assert_fails("a", detail);
        assert_eq!(machine.reached("listed"), ["127.0.1.1"]);
        eventually("the warning", || machine.proxy.stderr().contains(detail).then_some(()));
    }
    assert!(machine.take_questions().is_empty());
    shell("rm /etc/resolv.conf /etc/hosts; mkdir /etc/hosts");
    await_next_check();
    machine.assert_both_find("listed", &["127.0.1.2"]);
    eventually("the warning", || {
        machine.proxy.stderr().contains("/etc/hosts cannot").then_some(())
    });
}

#[test]
fn the_hosts_file_means_what_it_means_to_glibc() {
    let Some(machine) = Machine::start(&[("127.0.0.1", |_| addresses("127.0.1.200"))]) else {
        return;
    };
    machine.assert_both_find("a", &["127.0.1.200"]);
    machine.write(
        "hosts",
        b"# caf\xe9\nnonsense c.corp.test\n127.0.1.1 A.corp.test\r\n  127.0.1.2\tx a.corp.test \
          b.corp.test#c.corp.test\n127.0.1.3\n::1 odd!name a.corp.test",
    );
    machine.assert_both_find("a", &["127.0.1.1", "127.0.1.2", "::1"]);
    machine.assert_both_find("b", &["127.0.1.2"]);
    machine.assert_both_find("c", &["127.0.1.200"]);
    for ip in ["127.0.1.1", "127.0.1.3"] {
        machine.write("hosts", format!("{ip} c.corp.test\n"));
        machine.assert_both_find("c", &[ip]);
    }
    machine.assert_both_find("a", &["127.0.1.200"]);
}

#[test]
fn a_missing_a_answer_moves_on_to_the_second_server_and_a_truncated_one_does_not() {
    let first = |seen: &Seen| match (label(seen), seen.kind) {
        ("dropped", A) => Silence,
        ("servfail", A) => Code(ServFail),
        ("slow-tcp", _) if seen.is_tcp => {
            After(Duration::from_millis(1300), addresses("127.0.1.1").into())
        }
        ("truncated" | "slow-tcp", _) => Reaction::Truncated([127, 0, 1, 1].into()),
        _ => addresses(""),
    };
    let servers: [(&str, Script); 2] =
        [("127.0.0.11", first), ("127.0.0.12", |_| addresses("127.0.1.2"))];
    let Some(machine) = Machine::start(&servers) else { return };
    machine.write("resolv.conf", format!("{TWO_SERVERS}options timeout:1"));
    machine.assert_both_find("dropped", &["127.0.1.2"]);
    machine.assert_both_find("truncated", &["127.0.1.1"]);
    machine.assert_both_find("slow-tcp", &["127.0.1.1"]);
    machine.write("resolv.conf", format!("{TWO_SERVERS}options single-request"));
    machine.assert_both_find("servfail", &["127.0.1.2"]);
}
