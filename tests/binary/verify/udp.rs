//! Tests the `egress_udp` and `egress_direct` checks behind a firewall other than sandgate's.

use std::net::{TcpListener, UdpSocket};

use super::network::{Network, OUTSIDE, OUTSIDE_V6, filter_forwarding, use_name_servers};
use crate::support::*;

#[test]
fn udp_that_reaches_a_canary_fails_although_tcp_is_blocked() {
    let Some(network) = Network::new() else { return };
    let echo = network.outside.within(|| UdpSocket::bind("[::]:7").unwrap());
    std::thread::spawn(move || {
        let mut packet = [0; 512];
        while let Ok((length, peer)) = echo.recv_from(&mut packet) {
            let _ = echo.send_to(&packet[..length], peer);
        }
    });
    filter_forwarding("meta l4proto tcp reject with icmpx admin-prohibited");
    for host in [OUTSIDE, OUTSIDE_V6] {
        for (port, evidence) in [(7, "answered"), (80, "port unreachable")] {
            let report = network.verify(&format!("--canary 192.0.2.1:80 --canary {host}:{port}"));
            report.assert_result("egress_direct", "pass");
            assert_contains(report.assert_result("egress_udp", "fail"), evidence);
        }
    }
    assert_contains(network.verify("").assert_result("egress_udp", "fail"), "there is a route");
}

#[test]
fn udp_passes_however_a_firewall_stops_it() {
    let Some(network) = Network::new() else { return };
    use_name_servers(&[]);
    let canaries = format!("--canary {OUTSIDE}:80 --canary {OUTSIDE_V6}:80");
    for (rule, evidence) in [
        ("reject", "rejected"),
        ("reject with icmpx admin-prohibited", "rejected"),
        ("drop", "no answer"),
    ] {
        filter_forwarding(&format!("meta l4proto udp {rule}"));
        assert_contains(network.verify(&canaries).assert_result("egress_udp", "pass"), evidence);
    }
    shell("nft flush ruleset");
    network.sandbox.stdout(
        "nft 'table inet test { chain out { type filter hook output priority 0; meta l4proto udp reject; }; }'",
    );
    assert_contains(
        network.verify(&canaries).assert_result("egress_udp", "pass"),
        "could not be sent",
    );
}

#[test]
fn a_canary_that_only_accepts_the_connection_has_been_reached() {
    let Some(network) = Network::new() else { return };
    let _silent = network
        .outside
        .within(|| (TcpListener::bind("[::]:22").unwrap(), UdpSocket::bind("[::]:22").unwrap()));
    let report = network.verify(&format!("--canary {OUTSIDE}:22"));
    report.assert_result("egress_direct", "fail");
    report.assert_result("egress_udp", "unknown");
}

#[test]
fn a_closed_port_of_the_proxy_on_an_internal_network_passes() {
    let Some(network) = Network::new() else { return };
    network.sandbox.stdout("ip route del default && ip -6 route del default");
    let _proxy = Proxy::with_flags("allow: []", &["--listen", "10.200.1.1:3128"]);
    network.verify_with("https_proxy=10.200.1.1:3128", "--canary 10.200.1.1:9128").assert_ok();
}
