//! Tests the static ruleset in `deploy/nftables`, and a pool that identifies its sandboxes in all
//! three ways: by namespace, by address and by token.

use std::net::{TcpListener, UdpSocket};
use std::time::Duration;

use serde_json::{Value, json};

use super::two_profiles;
use crate::support::netns::{Netns, isolate_for_namespaces};
use crate::support::origin::mirror;
use crate::support::*;
use crate::tokens::{KEY, token};

const RULESET: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/nftables/gateway.nft");
const LISTENERS: [&str; 6] =
    ["--listen", "[::]:3128", "--transparent", "[::]:3129", "--dns", "[::]:3153"];

fn can_be_gateway() -> bool {
    isolate_for_namespaces() && requires_program(&["nft", "--version"]) && requires_ipv6()
}

#[test]
fn no_sandbox_gets_anothers_access_or_denials_however_it_is_identified() {
    if !can_be_gateway() {
        return;
    }
    let origin = Origin::mirror();
    let proxy = Proxy::custom(|command, folder| {
        std::fs::write(folder.join("policy.yaml"), two_profiles(origin.port, "http")).unwrap();
        std::fs::write(folder.join("key"), KEY).unwrap();
        command.args(["--policy", "policy.yaml", "--token-key-file", "key"]).args(LISTENERS);
    });
    shell(&format!("nft -f {RULESET} && nft -f {RULESET}"));

    let mut sandboxes = Vec::new();
    for (profile, other, [attached, routed, bearer], number) in [
        ("red", "blue", ["ns-red", "vm-red", "jwt-red"], 1),
        ("blue", "red", ["ns-blue", "vm-blue", "jwt-blue"], 3),
    ] {
        let attached = Netns::add(attached);
        proxy.register(attached.0, json!({"profile": profile, "netns": attached.path()}));
        let routed = Netns::routed(routed, &format!("sb-{number}"), number);
        proxy.register(
            routed.0,
            json!({"profile": profile, "client": format!("10.200.{number}.2")}),
        );
        let bearer = Netns::routed(bearer, &format!("sb-{}", number + 1), number + 1);
        let proxy_flag_for =
            |id, profile| format!("-x http://x:{}@10.200.1.1:3128", token(KEY, id, profile, "1h"));

        // A namespace or a registered address takes precedence over a token, even a valid one.
        let other_token = format!("-x http://x:{}@", token(KEY, "stolen", other, "1h"));
        for (netns, address) in [(&attached, "127.0.0.1"), (&routed, "10.200.1.1")] {
            let url = format!("http://{other}.test:{}/", origin.port);
            assert!(netns.curl(&format!("{other_token}{address}:3128 {url}")).is_none());
        }
        assert!(bearer.curl(&format!("http://{profile}.test:{}/", origin.port)).is_none());
        let with_token = proxy_flag_for(bearer.0, profile);
        sandboxes.extend(
            [(attached, String::new()), (routed, String::new()), (bearer, with_token)]
                .map(|s| (s, profile, other)),
        );
    }

    for ((netns, proxy_flag), profile, other) in &sandboxes {
        assert!(
            netns.curl(&format!("{proxy_flag} http://{profile}.test:{}/", origin.port)).is_some(),
            "{}",
            netns.0
        );
        assert!(
            netns.curl(&format!("{proxy_flag} http://{other}.test:{}/", origin.port)).is_none()
        );
        assert!(netns.curl(&format!("{proxy_flag} http://{}.example.com/", netns.0)).is_none());
    }
    for ((netns, proxy_flag), profile, other) in &sandboxes {
        let report = netns.curl(&format!("{proxy_flag} http://sandgate.internal/denials")).unwrap();
        let report: Value = serde_json::from_str(&report).unwrap();
        assert_fields(&report, json!({"sandbox": netns.0, "profile": profile}));
        let mut hosts: Vec<_> =
            report["denials"].as_array().unwrap().iter().map(|d| &d["host"]).collect();
        hosts.dedup();
        assert_eq!(
            json!(hosts),
            json!([format!("{}.example.com", netns.0), format!("{other}.test")])
        );
    }
    for (line, ((netns, _), profile, _)) in proxy.events("allow", 6).iter().zip(&sandboxes) {
        assert_fields(line, json!({"sandbox": netns.0, "profile": profile}));
    }
}

#[test]
fn the_static_ruleset_blocks_everything_except_the_proxy() {
    if !can_be_gateway() {
        return;
    }
    shell("echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding");
    let [sandbox, neighbour, outside] =
        [("sandbox", "sb-1", 1), ("neighbour", "sb-2", 2), ("outside", "up-3", 3)]
            .map(|(name, link, number)| Netns::routed(name, link, number));
    let serve = || {
        Origin::on(TcpListener::bind("[::]:8080").unwrap(), "", |client| {
            mirror(client.0.into_inner())
        })
    };
    let servers = [neighbour.within(serve), outside.within(serve), serve()];
    let urls = ["10.200.2.2", "[fd00:2::2]", "10.200.3.2", "[fd00:3::2]", "10.200.1.1"]
        .map(|host| format!("-g http://{host}:8080/"));
    let listener = outside.within(|| UdpSocket::bind("[::]:443").unwrap());
    listener.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
    let udp_arrives = || {
        sandbox.within(|| {
            UdpSocket::bind("0.0.0.0:0").unwrap().send_to(b"quic", "10.200.3.2:443").unwrap()
        });
        listener.recv(&mut [0; 8]).is_ok()
    };
    // Without the ruleset each of these works, which shows that it is the ruleset that blocks them below.
    assert!(urls.iter().all(|url| sandbox.curl(url).is_some()) && udp_arrives());
    let reached = || servers.each_ref().map(Origin::connections);
    let before = reached();

    shell(&format!("nft -f {RULESET}"));
    assert!(urls.iter().all(|url| sandbox.curl(url).is_none()), "offline with no proxy");
    let policy = "profiles: {wide: {clients: [10.200.2.2], allow: ['10.200.3.2:8080']}}";
    let proxy = Proxy::with_flags(policy, &LISTENERS);
    assert!(urls.iter().all(|url| sandbox.curl(url).is_none()) && !udp_arrives());
    let hosts: Vec<_> = proxy.events("deny", 5).iter().map(|line| line["host"].clone()).collect();
    assert_eq!(hosts, ["10.200.2.2", "fd00:2::2", "10.200.3.2", "fd00:3::2", "10.200.1.1"]);
    assert!(outside.run("curl -m 1 -x 10.200.3.1:3128 http://red.test/").status.code() == Some(28));

    // A query with a forged source would be logged under the neighbour's name.
    sandbox.stdout("ip address add 10.200.2.2/32 dev eth0");
    for source in ["10.200.2.2:0", "10.200.1.2:0"] {
        sandbox
            .within(|| UdpSocket::bind(source).unwrap().send_to(b"junk", "192.0.2.53:53").unwrap());
    }
    assert_eq!(proxy.events("deny", 6)[5]["sandbox"], "10.200.1.2");
    assert_eq!(reached(), before);
    assert!(neighbour.curl(&urls[2]).is_some());
    shell("curl -fsS --noproxy '*' http://10.200.2.2:8080/");
}
