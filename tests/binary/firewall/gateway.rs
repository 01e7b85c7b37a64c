//! Tests `serve --gateway` on a host that forwards packets between sandboxes and an outside network.

use std::io::{ErrorKind, Write};
use std::net::{TcpListener, UdpSocket};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use super::{LISTENERS, await_unverified, await_verified, can_have_firewall};
use crate::support::netns::Netns;
use crate::support::origin::mirror;
use crate::support::*;

const TABLE: &str = "inet sandgate_gateway";
const OUTSIDE: [&str; 2] = ["10.200.3.2", "[fd00:3::2]"];

struct Network {
    sandbox: Netns,
    outside: Netns,
    server: Origin,
    udp_server: UdpSocket,
}

impl Network {
    #[track_caller]
    fn new() -> Option<Self> {
        if !can_have_firewall() {
            return None;
        }
        shell("echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding");
        let sandbox = Netns::routed("sandbox", "sb-1", 1);
        let outside = Netns::routed("outside", "up-3", 3);
        let (server, udp_server) =
            outside.within(|| (serve_http(), UdpSocket::bind("[::]:443").unwrap()));
        udp_server.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
        let network = Self { sandbox, outside, server, udp_server };
        // Traffic gets out at first, which shows that it is the proxy's firewall that blocks it later.
        eventually("forwarding", || (network.leaks(&network.sandbox) == 4).then_some(()));
        Some(network)
    }

    /// Counts how many of four attempts (TCP and UDP, over IPv4 and IPv6) reach the outside network.
    fn leaks(&self, sandbox: &Netns) -> usize {
        let leaks = OUTSIDE.map(|host| {
            let before = self.server.connections();
            sandbox.run(&format!("curl -gsm 1 http://{host}:8080/"));
            // The payload is unique because a datagram from an earlier call can arrive late.
            let payload = fastrand::u64(..);
            let to = format!("{host}:443");
            let mut buffer = [0; 8];
            sandbox.within(|| {
                UdpSocket::bind("[::]:0").unwrap().send_to(&payload.to_be_bytes(), to).unwrap()
            });
            let mut received =
                std::iter::from_fn(|| self.udp_server.recv(&mut buffer).ok().map(|_| buffer));
            let has_udp = received.any(|found| found == payload.to_be_bytes());
            usize::from(self.server.connections() > before) + usize::from(has_udp)
        });
        leaks.iter().sum()
    }
}

fn serve_http() -> Origin {
    Origin::on(TcpListener::bind("[::]:8080").unwrap(), "", |client| mirror(client.0.into_inner()))
}

fn gateway(policy: &str) -> Proxy {
    Proxy::with_flags(policy, &[&LISTENERS[..], &["--gateway", "sb-*"]].concat())
}

fn restores(proxy: &Proxy) -> f64 {
    proxy.metric("sandgate_firewall_restores_total", &[])
}

#[test]
fn it_installs_a_firewall_that_blocks_everything_except_the_proxy() {
    let Some(network) = Network::new() else { return };
    let sandbox = &network.sandbox;
    let neighbour = Netns::routed("neighbour", "sb-2", 2);
    let origin = Origin::mirror();
    let servers = [neighbour.within(serve_http), serve_http()];
    let proxy = gateway(&policy_allowing(origin.port, "http"));
    await_verified(&proxy);
    assert_fields(&proxy.status()["firewall"], json!({"mode": "gateway", "verified": true}));
    assert_eq!(proxy.event("firewall")["result"], "verified");
    assert_eq!(proxy.metric("sandgate_requests_total", &[]), 0.0, "probes are not traffic");
    proxy.register("job", json!({"profile": "default", "client": "10.200.1.2"}));

    for proxy_flag in ["", "-x 10.200.1.1:3128"] {
        assert!(sandbox.curl(&format!("{proxy_flag} http://{}/", origin.target())).is_some());
    }
    assert_eq!(network.leaks(sandbox), 0);
    let denials = proxy.events("deny", 4);
    let udp = json!({"sandbox": "job", "host": "10.200.3.2", "port": 443, "transport": "udp"});
    assert_fields(&denials[1], udp);
    assert_fields(&denials[3], json!({"host": "fd00:3::2", "transport": "udp"}));
    let refusal = sandbox.within(|| {
        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        socket.connect("10.200.3.2:443").and_then(|()| socket.send(b"quic")).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.recv(&mut [0; 8]).unwrap_err()
    });
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused, "QUIC must fall back at once");

    for host in ["10.200.2.2", "[fd00:2::2]", "10.200.1.1", "[fd00:1::1]"] {
        assert!(sandbox.curl(&format!("-g http://{host}:8080/")).is_none());
    }
    assert_eq!(servers.each_ref().map(Origin::connections), [0, 0]);
    let from_outside = network.outside.run("curl -m 1 -x 10.200.3.1:3128 http://good.test/");
    assert_eq!(from_outside.status.code(), Some(28));
    shell("curl -fsS --noproxy '*' http://10.200.2.2:8080/");

    // A query with a forged source would be logged under the neighbour's name.
    sandbox.stdout("ip address add 10.200.2.2/32 dev eth0");
    for source in ["10.200.2.2:0", "10.200.1.2:0"] {
        sandbox
            .within(|| UdpSocket::bind(source).unwrap().send_to(b"junk", "192.0.2.53:53").unwrap());
    }
    assert_eq!(proxy.events("deny", 10)[9]["sandbox"], "job");
    assert_eq!(restores(&proxy), 0.0);
}

#[test]
fn dns_works_on_a_link_with_several_addresses_in_both_families() {
    let Some(network) = Network::new().filter(|_| requires_program(&["dig", "-v"])) else { return };
    shell("ip address add 10.200.9.1/30 dev sb-1; ip address add fd00:9::1/64 dev sb-1 nodad");
    network.sandbox.stdout(
        "ip address add 10.200.9.2/30 dev eth0; ip address add fd00:9::2/64 dev eth0 nodad",
    );
    let _proxy = gateway("allow: [good.test]");
    for server in
        ["10.200.1.1", "10.200.9.1", "192.0.2.53", "fd00:1::1", "fd00:9::1", "2001:db8::53"]
    {
        for transport in ["+notcp", "+tcp"] {
            let query = format!("dig +short +tries=1 {transport} @{server} good.test");
            assert!(network.sandbox.stdout(&query).starts_with("198.1"), "{query}");
        }
    }
}

#[test]
fn each_change_to_the_firewall_is_repaired_logged_and_counted() {
    let Some(network) = Network::new() else { return };
    let origin = Origin::mirror();
    let proxy = gateway(&policy_allowing(origin.port, "http"));
    let state = || {
        shell(&format!(
            "nft --stateless list table {TABLE} 2>&1 || true; ip -6 rule | sort
             cat /proc/sys/net/ipv4/conf/sb-1/forwarding"
        ))
    };
    let installed = state();
    let static_ruleset = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/nftables/gateway.nft");
    for (damage, detail) in [
        ("nft flush ruleset".to_owned(), "was deleted"),
        (format!("nft flush table {TABLE}"), "was changed"),
        (format!("nft insert rule {TABLE} from_sandbox udp dport 4500 accept"), "was changed"),
        (format!("nft flush chain {TABLE} drop_forged"), "was changed"),
        (format!("nft 'add chain {TABLE} inbound {{ policy drop; }}'"), "was changed"),
        (
            format!("nft 'add chain {TABLE} more {{ type filter hook input priority 5; }}'"),
            "was changed",
        ),
        (format!("nft 'add table {TABLE} {{ flags dormant; }}'"), "was changed"),
        (format!("nft -f {static_ruleset}"), "was changed"),
        ("echo 1 > /proc/sys/net/ipv4/conf/sb-1/forwarding".into(), "turned on for sb-1"),
        ("ip -6 rule delete iif sb-1".into(), "IPv6 routing rule was deleted for sb-1"),
    ] {
        let lines = proxy.logged_so_far("firewall").len();
        let before = restores(&proxy);
        shell(&damage);
        let line = proxy.events("firewall", lines + 1).remove(lines);
        assert_eq!(line["result"], "restored", "{damage}");
        assert_contains(line["detail"].as_str().unwrap(), detail);
        assert_eq!((restores(&proxy), state()), (before + 1.0, installed.clone()), "{damage}");
    }
    assert_eq!(network.leaks(&network.sandbox), 0);
    assert!(network.sandbox.curl(&format!("http://{}/", origin.target())).is_some());

    // Other tables, new links and a lost probe link do not count as repairs.
    let before = restores(&proxy);
    shell("nft add table inet other; ip link delete sb-sandgate");
    Netns::routed("late", "sb-4", 4);
    eventually("the new link's IPv6 rule", || {
        let rules = shell("ip -6 rule");
        (rules.contains("iif sb-4") && shell("ip link").contains("sb-sandgate")).then_some(())
    });
    shell("ip link delete sb-4");
    eventually("its rule to go", || (!shell("ip -6 rule").contains("iif sb-4")).then_some(()));
    assert_eq!(restores(&proxy), before);
    await_verified(&proxy);
}

#[test]
fn sandboxes_stay_offline_when_the_proxy_is_down_and_the_rules_are_then_flushed() {
    let Some(network) = Network::new() else { return };
    let mut proxy = gateway("allow: []");
    let late = Netns::routed("late", "sb-2", 2);
    eventually("the new link's IPv6 rule", || {
        shell("ip -6 rule").contains("iif sb-2").then_some(())
    });
    proxy.restart_after(|_| {
        assert_eq!(network.leaks(&network.sandbox), 0);
        shell("nft flush ruleset");
        assert_eq!([&network.sandbox, &late].map(|sandbox| network.leaks(sandbox)), [0, 0]);
    });
    await_verified(&proxy);

    proxy.signal(Signal::TERM);
    assert!(proxy.exit_status().success());
    shell(&format!("nft list table {TABLE}"));
    eventually("the probe link to go", || {
        (!shell("ip link").contains("sb-sandgate")).then_some(())
    });
}

#[test]
fn a_firewall_that_cannot_be_restored_makes_the_proxy_unready() {
    let Some(network) = Network::new() else { return };
    let proxy = gateway("allow: [good.test]");
    // No other program can change a table that has an owner, for as long as the owner runs.
    let mut owner =
        Command::new("nft").arg("-i").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let take_over = format!("delete table {TABLE}; add table {TABLE} {{ flags owner; }}\n");
    owner.stdin.as_ref().unwrap().write_all(take_over.as_bytes()).unwrap();
    assert_contains(&await_unverified(&proxy), "cannot install the nftables table");
    assert_eq!(network.leaks(&network.sandbox), 0);
    // A broken firewall must not keep a revocation from coming into force.
    proxy.apply("allow: []");

    drop(owner.stdin.take());
    owner.wait().unwrap();
    await_verified(&proxy);
    let results: Vec<_> =
        proxy.events("firewall", 4).iter().map(|line| line["result"].clone()).collect();
    assert_eq!(results, ["verified", "failed", "restored", "verified"]);
}

#[test]
fn a_way_around_the_rules_fails_the_self_test() {
    let Some(_network) = Network::new() else { return };
    let proxy = gateway("allow: []");
    let other_table = |kind: &str, rule: &str| {
        format!(
            "nft 'table inet other {{ chain early {{ type {kind}; iifname \"sb-*\" {rule}; }}; }}'"
        )
    };
    let remove = "nft delete table inet other";
    for (damage, detail, undo) in [
        (
            other_table(
                "nat hook prerouting priority -150",
                "tcp dport 22 dnat ip to 10.200.3.2:8080",
            ),
            "TCP to 198.51.100.233:22",
            remove,
        ),
        (
            other_table("filter hook prerouting priority -50", "udp dport 443 drop"),
            "UDP to",
            remove,
        ),
        (
            "ip link add bridge0 type bridge; ip link set sb-1 master bridge0".into(),
            "sb-1 belongs to a bridge",
            "ip link set sb-1 nomaster",
        ),
    ] {
        shell(&damage);
        assert_contains(&await_unverified(&proxy), detail);
        shell(undo);
        await_verified(&proxy);
    }
    let stderr = proxy.stderr();
    for (failure, has_advice) in [("UDP to", true), ("belongs to a bridge", false)] {
        let line = stderr.lines().find(|line| line.contains(failure)).unwrap();
        assert_eq!(line.contains("another table"), has_advice, "{line}");
    }
}

#[test]
fn it_does_not_start_on_an_uplink_without_capabilities_or_beside_another_gateway() {
    let Some(_network) = Network::new() else { return };
    let refusal = |wrapper: &str, pattern: &str| {
        let output = Command::new("sh")
            .arg("-c")
            .arg(format!(
                "{wrapper} {} serve --gateway '{pattern}' --listen 127.0.0.1:0 --admin 127.0.0.1:0 \
                 --transparent '[::]:0' --dns '[::]:0'",
                env!("CARGO_BIN_EXE_sandgate")
            ))
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(2), "{}", text_of(&output));
        text_of(&output)
    };
    shell("ip route add default via 10.200.3.2");
    assert_contains(&refusal("", "up*"), "up-3, which carries this machine's default route");
    for capability in ["net_admin", "sys_admin"] {
        let wrapper = format!("setpriv --bounding-set -{capability}");
        assert_contains(&refusal(&wrapper, "sb-*"), "needs CAP_NET_ADMIN and CAP_SYS_ADMIN");
    }
    assert_eq!(shell("nft list ruleset"), "");

    let first = gateway("allow: []");
    let message = refusal("", "sb-*");
    assert_contains(&message, "'sb-*': another --gateway is running");
    assert!(!message.contains("CAP_"), "{message}");
    assert_eq!(restores(&first), 0.0);
}
