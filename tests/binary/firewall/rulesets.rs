//! Tests what the installed and the static gateway ruleset must both do, and saving the installed one.

use std::io::{Read, Write};
use std::net::{SocketAddrV6, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use serde_json::json;

use super::{LISTENERS, can_have_firewall};
use crate::support::netns::Netns;
use crate::support::*;

const STATIC_RULESET: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/nftables/gateway.nft");
/// How long a test waits for something that must not arrive.
const SILENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
enum Ruleset {
    Installed,
    Static,
}

impl Ruleset {
    fn start(self, policy: &str) -> Proxy {
        match self {
            Self::Installed => {
                Proxy::with_flags(policy, &[&LISTENERS[..], &["--gateway", "sb-*"]].concat())
            }
            Self::Static => {
                shell(&format!("nft -f {STATIC_RULESET}"));
                Proxy::with_flags(policy, &LISTENERS)
            }
        }
    }

    fn flush_and_restore(self, proxy: &Proxy) {
        shell("nft flush ruleset");
        match self {
            Self::Installed => eventually("the repair", || {
                (proxy.metric("sandgate_firewall_restores_total", &[]) > 0.0).then_some(())
            }),
            Self::Static => drop(shell(&format!("nft -f {STATIC_RULESET}"))),
        }
    }
}

/// Runs `test` once for each ruleset, on a host of its own with a sandbox behind `sb-1`.
fn with_each_ruleset(test: fn(Ruleset, &Netns)) {
    std::thread::scope(|scope| {
        for ruleset in [Ruleset::Installed, Ruleset::Static] {
            let host = std::thread::Builder::new().name(format!("{ruleset:?} ruleset"));
            let run = move || {
                if can_have_firewall() {
                    test(ruleset, &Netns::routed("sandbox", "sb-1", 1));
                }
            };
            host.spawn_scoped(scope, run).unwrap();
        }
    });
}

fn arrives(from: &mut TcpStream, to: &mut TcpStream, wait: Duration) -> bool {
    to.set_read_timeout(Some(wait)).unwrap();
    from.write_all(b"x").is_ok() && to.read_exact(&mut [0]).is_ok()
}

/// Returns the packet count of the first rule in `chain` that contains `part`.
fn counter(chain: &str, part: &str) -> u64 {
    let rules = shell(&format!("nft list chain inet sandgate_gateway {chain}"));
    let rule = rules.lines().find(|rule| rule.contains(part)).unwrap();
    rule.split_once("counter packets ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_sandbox_cannot_use_the_proxy_from_a_link_local_address() {
    with_each_ruleset(|ruleset, sandbox| {
        shell("ip address add fe80::1/64 dev sb-1 nodad");
        sandbox.stdout("ip address add fe80::1234/64 dev eth0 nodad");
        let proxy = ruleset.start("allow: []");
        let index = sandbox.stdout("cat /sys/class/net/eth0/ifindex").trim().parse().unwrap();
        let address = |ip: &str, port| SocketAddrV6::new(ip.parse().unwrap(), port, 0, index);
        sandbox.within(|| {
            for port in [3128, 3129, 3153, 53, 80] {
                let to = address("fe80::1", port).into();
                assert!(TcpStream::connect_timeout(&to, SILENCE).is_err(), "{to}");
            }
            for host in ["fe80::1", "fd00:1::1"] {
                for port in [53, 3153, 443] {
                    let socket = UdpSocket::bind(address("fe80::1234", 0)).unwrap();
                    socket.send_to(b"junk", address(host, port)).unwrap();
                }
            }
        });

        // Neighbour discovery still works, and so does the sandbox's routed address.
        shell("ip neighbour flush dev sb-1");
        sandbox
            .stdout("ip neighbour flush dev eth0; ip route replace default via fe80::1 dev eth0");
        assert!(sandbox.curl("-g http://[2001:db8::1]/").is_none());
        assert_eq!(proxy.event("deny")["sandbox"], "fd00:1::2");
        assert!(!proxy.log().contains("fe80"), "{}", proxy.log());

        let _server = sandbox.within(|| TcpListener::bind("[::]:7000").unwrap());
        let index = shell("ip -o link show sb-1").split(':').next().unwrap().parse().unwrap();
        let to = SocketAddrV6::new("fe80::1234".parse().unwrap(), 7000, 0, index);
        TcpStream::connect_timeout(&to.into(), TIMEOUT).unwrap();
    });
}

#[test]
fn a_connection_to_the_host_that_is_older_than_the_rules_is_cut_off() {
    with_each_ruleset(|ruleset, sandbox| {
        let service = TcpListener::bind("[::]:7000").unwrap();
        let mut connections = ["10.200.1.1:7000", "[fd00:1::1]:7000"].map(|address| {
            let mut inside = sandbox.within(|| TcpStream::connect(address).unwrap());
            let mut host = service.accept().unwrap().0;
            assert!(arrives(&mut inside, &mut host, TIMEOUT));
            (inside, host)
        });
        let _proxy = ruleset.start("allow: []");
        for (inside, host) in &mut connections {
            // The host sends first, so connection tracking takes the sandbox for the replying side.
            arrives(host, inside, SILENCE);
            assert!(!arrives(inside, host, SILENCE));
        }
    });
}

#[test]
fn what_the_host_opens_to_a_sandbox_works_across_a_flush() {
    with_each_ruleset(|ruleset, sandbox| {
        let proxy = ruleset.start("allow: []");
        let (agent, udp_agent) = sandbox.within(|| {
            (TcpListener::bind("[::]:7000").unwrap(), UdpSocket::bind("[::]:7000").unwrap())
        });
        let mut connections = ["10.200.1.2:7000", "[fd00:1::2]:7000"].map(|address| {
            let host = TcpStream::connect_timeout(&address.parse().unwrap(), TIMEOUT).unwrap();
            (agent.accept().unwrap().0, host)
        });
        ruleset.flush_and_restore(&proxy);
        for (inside, host) in &mut connections {
            assert!(arrives(inside, host, TIMEOUT) && arrives(host, inside, TIMEOUT));
        }

        let host = UdpSocket::bind("0.0.0.0:0").unwrap();
        [&host, &udp_agent].iter().for_each(|end| end.set_read_timeout(Some(TIMEOUT)).unwrap());
        host.send_to(b"x", "10.200.1.2:7000").unwrap();
        udp_agent.send_to(b"x", udp_agent.recv_from(&mut [0]).unwrap().1).unwrap();
        host.recv(&mut [0]).unwrap();
    });
}

#[test]
fn forged_packets_are_counted_and_counting_is_not_a_change_to_repair() {
    with_each_ruleset(|ruleset, sandbox| {
        let proxy = ruleset.start("allow: []");
        sandbox.stdout("ip address add 10.200.2.2/32 dev eth0");
        let socket = sandbox.within(|| UdpSocket::bind("10.200.2.2:0").unwrap());
        for _ in 0..3 {
            socket.send_to(b"junk", "10.200.1.1:53").unwrap();
        }
        eventually("the count", || (counter("drop_forged", "fib saddr") >= 3).then_some(()));
        if let Ruleset::Installed = ruleset {
            // This makes the proxy compare the table too.
            shell("echo 1 > /proc/sys/net/ipv4/conf/sb-1/forwarding");
            assert_contains(
                proxy.events("firewall", 2)[1]["detail"].as_str().unwrap(),
                "forwarding",
            );
            assert!(counter("drop_forged", "fib saddr") >= 3);
        }
    });
}

/// Sends more datagrams than the limits allow, from a sandbox behind `sb-1`.
fn flood(sandbox: &Netns, port: u16, count: usize) {
    // This resolves the gateway's link-layer address, before which packets could be lost.
    sandbox.within(|| TcpStream::connect("10.200.1.1:3128").unwrap());
    let socket = sandbox.within(|| UdpSocket::bind("0.0.0.0:0").unwrap());
    for _ in 0..count {
        socket.send_to(b"junk", ("10.200.1.1", port)).unwrap();
    }
}

#[test]
fn a_saved_ruleset_can_be_loaded_even_where_the_interfaces_do_not_exist() {
    if !can_have_firewall() {
        return;
    }
    let sandbox = Netns::routed("sandbox", "sb-1", 1);
    let proxy = Ruleset::Installed.start("allow: []");
    flood(&sandbox, 443, 10);
    flood(&sandbox, 53, 20_000);
    let saved = proxy.path("saved.nft").display().to_string();
    assert_contains(&shell(&format!("nft list ruleset | tee {saved}")), "\"sb-1\"");
    shell(&format!("nft -c -f {saved}"));
    // `nft` spells out the default kind of rejection in the rules that it has loaded itself.
    let rules = "nft --stateless --terse list ruleset | sed 's/ with icmpv6 port-unreachable//'";
    assert_eq!(Netns::add("rebooted").stdout(&format!("nft -f {saved}; {rules}")), shell(rules));
}

#[test]
fn an_interface_does_not_inherit_the_denials_of_an_earlier_one_with_its_name() {
    if !can_have_firewall() {
        return;
    }
    let proxy = Ruleset::Installed.start("allow: []");
    proxy.register("job", json!({"profile": "default", "client": "10.200.1.2"}));
    let denied = || proxy.metric("sandgate_denied_total", &[]);
    for (name, count, total) in [("first", 3000, 3000.0), ("second", 2000, 5000.0)] {
        flood(&Netns::routed(name, "sb-1", 1), 443, count);
        eventually("the counters to be read", || (denied() >= total).then_some(()));
        assert_eq!(denied(), total);
        shell("ip link delete sb-1");
    }
}
