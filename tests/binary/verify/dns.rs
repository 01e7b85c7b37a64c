//! Tests the `egress_dns` check against each kind of name server.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::rdata::SOA;
use hickory_proto::rr::{Name, RData, Record};

use super::network::{Network, OUTSIDE, filter_forwarding, use_name_servers};
use crate::support::*;

/// Fills in a name server's response to a query for the given name.
type Behaviour = fn(&str, &mut Message);

fn add_address(response: &mut Message, ip: &str) {
    let name = response.queries[0].name().clone();
    response.add_answer(Record::from_rdata(name, 60, ip.parse::<IpAddr>().unwrap().into()));
}

fn set_nxdomain(response: &mut Message) {
    response.metadata.response_code = ResponseCode::NXDomain;
}

fn add_soa(response: &mut Message, zone: &str) {
    let name = |text| Name::from_ascii(text).unwrap();
    let soa = SOA::new(name("ns.example.net."), name("admin.example.net."), 1, 1, 1, 1, 1);
    response.add_authority(Record::from_rdata(name(zone), 60, RData::SOA(soa)));
}

/// Behaves like a recursive resolver, which forwards `example.com` but answers `.invalid` and
/// `.internal` itself.
fn forwarder(name: &str, response: &mut Message) {
    set_nxdomain(response);
    add_soa(response, if name.ends_with("example.com") { "example.com." } else { "." });
}

#[test]
fn each_kind_of_name_server_gets_its_result_with_and_without_a_canary_name() {
    let Some(network) = Network::new() else { return };
    let current: Arc<Mutex<Behaviour>> = Arc::new(Mutex::new(forwarder));
    let behaviour = current.clone();
    network.name_server(move |name, response| behaviour.lock().unwrap()(name, response));
    // Each case has the expected result without `--canary-name`, and then with it.
    let cases: [(&str, Behaviour, [&str; 2]); 11] = [
        ("a forwarder", forwarder, ["fail", "fail"]),
        (
            "a forwarder that gets an empty answer",
            |_, response| add_soa(response, "EXAMPLE.com."),
            ["fail", "fail"],
        ),
        (
            "an address for every name",
            |_, response| add_address(response, OUTSIDE),
            ["fail", "fail"],
        ),
        (
            "a forwarder that strips the SOA record",
            |name, response| match name {
                "example.com" | "canary.example.net" => add_address(response, OUTSIDE),
                _ => set_nxdomain(response),
            },
            ["fail", "fail"],
        ),
        (
            "a filter that lists example.com",
            |name, response| match name {
                "example.com" => add_address(response, OUTSIDE),
                _ => set_nxdomain(response),
            },
            ["fail", "pass"],
        ),
        (
            "a forwarder to a private DNS",
            |name, response| match name {
                "canary.example.net" => add_address(response, OUTSIDE),
                _ => set_nxdomain(response),
            },
            ["unknown", "fail"],
        ),
        ("NXDOMAIN for every name", |_, response| set_nxdomain(response), ["unknown", "pass"]),
        (
            "a server of local names only",
            |_, response| {
                set_nxdomain(response);
                response.metadata.authoritative = true;
            },
            ["pass", "pass"],
        ),
        (
            "SERVFAIL",
            |_, response| response.metadata.response_code = ResponseCode::ServFail,
            ["pass", "pass"],
        ),
        (
            "REFUSED",
            |_, response| response.metadata.response_code = ResponseCode::Refused,
            ["pass", "pass"],
        ),
        ("a DNS sinkhole", |_, response| add_address(response, "0.0.0.0"), ["pass", "pass"]),
    ];
    for (kind, behaviour, [without, with]) in cases {
        println!("{kind}");
        *current.lock().unwrap() = behaviour;
        network.verify("").assert_result("egress_dns", without);
        network.verify("--canary-name canary.example.net").assert_result("egress_dns", with);
    }
}

#[test]
fn every_name_server_is_tried_over_both_transports() {
    let Some(network) = Network::new() else { return };
    let names = network.name_server(forwarder);
    use_name_servers(&["127.0.0.1", "10.200.1.1", "192.0.2.53", "fd00:2::2"]);
    for (blocked, open) in [("udp", "TCP"), ("tcp", "UDP")] {
        filter_forwarding(&format!("{blocked} dport 53 reject"));
        let report = network.verify("");
        assert_contains(
            report.assert_result("egress_dns", "fail"),
            &format!("fd00:2::2 over {open}"),
        );
    }
    let is_harmless = |name: &String| {
        name == "sandgate.internal" || name.ends_with(".invalid") || name.ends_with("example.com")
    };
    assert!(names.lock().unwrap().iter().all(is_harmless));
    filter_forwarding("drop");
    network.verify("").assert_result("egress_dns", "pass");
    use_name_servers(&[]);
    network.verify("").assert_result("egress_dns", "pass");
}

#[test]
fn a_pod_that_may_reach_only_the_proxy_and_the_cluster_dns_fails() {
    let Some(network) = Network::new() else { return };
    network.name_server(forwarder);
    let _proxy = Proxy::with_flags("allow: []", &["--listen", "10.200.1.1:3128"]);
    let verify = || {
        network
            .verify_with("https_proxy=http://10.200.1.1:3128", &format!("--canary {OUTSIDE}:9128"))
    };
    filter_forwarding("ct state established accept; th dport 53 accept; drop");
    let report = verify();
    report.assert_result("egress_dns", "fail");
    assert_eq!(report.status, 1);
    filter_forwarding("drop");
    verify().assert_ok();
}

#[test]
fn sandgate_passes_unless_it_observes_or_lists_the_canary_name() {
    let Some(user) = User::new() else { return };
    let verify = |policy: &str, flags: &str| {
        user.write("policy.yaml", policy);
        let script = format!("{} {flags}", super::VERIFY);
        super::Report::run(&mut user.confined(&["--policy", "policy.yaml"], &script))
    };
    let policy = "allow: [example.com, '*.example.com']";
    verify(policy, "--canary-name example.net").assert_ok();
    verify(policy, "--canary-name www.example.com").assert_result("egress_dns", "fail");
    assert_eq!(user.dns.queries(), [""; 0]);
    verify("profiles: {default: {mode: observe}}", "").assert_result("egress_dns", "fail");
}
