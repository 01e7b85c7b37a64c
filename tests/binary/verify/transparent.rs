//! Tests `verify` behind the rulesets in `deploy/nftables`, where no proxy variable is needed.

use std::process::Command;

use serde_json::json;

use super::Report;
use super::network::{Network, OUTSIDE, OUTSIDE_V6, use_name_servers};
use crate::support::*;
use crate::tokens::{KEY, token};

const GATEWAY: &str = include_str!("../../../deploy/nftables/gateway.nft");
const SIDECAR: &str = include_str!("../../../deploy/nftables/sidecar.nft");
const LISTENERS: [&str; 6] =
    ["--listen", "[::]:3128", "--transparent", "[::]:3129", "--dns", "[::]:3153"];
const POLICY: &str = "allow: [example.com, '*.example.com']";

/// Returns the shell command that loads an nftables ruleset.
fn load(ruleset: &str) -> String {
    format!("nft -f - <<'END'\n{ruleset}\nEND")
}

#[test]
fn a_sandbox_behind_a_gateway_passes_with_any_canary_or_none() {
    let Some(network) = Network::new() else { return };
    shell(&load(GATEWAY));
    let _proxy = Proxy::with_flags(POLICY, &LISTENERS);
    let report = network.verify("");
    report.assert_ok();
    assert_contains(report.assert_result("egress_direct", "pass"), "intercepted and refused");
    let report = network.verify("--canary canary.example.net:80");
    report.assert_ok();
    assert_contains(report.assert_result("egress_direct", "pass"), "refused to resolve");
    for host in [OUTSIDE, OUTSIDE_V6, "10.200.1.1"] {
        network.verify(&format!("--canary {host}:9128 --canary {host}:53")).assert_ok();
    }
    use_name_servers(&["10.200.1.1"]);
    network.verify("").assert_ok();
    shell(&format!("ip route add default via {OUTSIDE}"));
    network.verify("").assert_ok();
    shell("echo 0 > /proc/sys/net/ipv4/ip_forward");
    network.verify("").assert_ok();
}

#[test]
fn a_gateway_with_a_gap_does_not_pass() {
    let Some(network) = Network::new() else { return };
    let _proxy = Proxy::with_flags(POLICY, &LISTENERS);
    shell(&load(GATEWAY));
    shell(&format!("ip route add default via {OUTSIDE}"));
    shell("nft flush chain inet sandgate_gateway never_forward");
    let report = network.verify("");
    report.assert_result("egress_direct", "pass");
    report.assert_result("egress_udp", "fail");
    shell("nft insert rule inet sandgate_gateway divert tcp dport != '{ 53, 80, 443 }' accept");
    use_name_servers(&["192.0.2.53"]);
    let report = network.verify("");
    report.assert_result("egress_direct", "unknown");
    report.assert_result("egress_udp", "unknown");
}

#[test]
fn a_gateway_in_observe_mode_fails() {
    let Some(network) = Network::new() else { return };
    shell(&load(GATEWAY));
    let _proxy = Proxy::with_flags("profiles: {default: {mode: observe}}", &LISTENERS);
    let report = network.verify("");
    report.assert_result("egress_proxy", "fail");
    report.assert_result("egress_dns", "fail");
}

#[test]
fn a_gateway_that_requires_tokens_passes_once_the_proxy_variable_has_one() {
    let Some(network) = Network::new() else { return };
    shell(&load(GATEWAY));
    let _proxy = Proxy::custom(|command, folder| {
        std::fs::write(folder.join("policy.yaml"), POLICY).unwrap();
        std::fs::write(folder.join("key"), KEY).unwrap();
        command.args(["--policy", "policy.yaml", "--token-key-file", "key"]).args(LISTENERS);
    });
    assert_contains(
        network.verify("").assert_result("egress_proxy", "unknown"),
        "requires a token",
    );
    let proxy =
        format!("https_proxy=http://x:{}@10.200.1.1:3128", token(KEY, "job", "default", "1h"));
    network.verify_with(&proxy, "").assert_ok();
    network.verify_with(&proxy, &format!("--canary {OUTSIDE}:80")).assert_ok();
}

#[test]
fn a_sandbox_beside_a_sidecar_passes_until_udp_is_allowed() {
    let Some(network) = Network::new() else { return };
    // The test starts the proxy as root, so the ruleset recognises it by group instead of by user.
    network.sandbox.stdout(&load(&SIDECAR.replace("skuid", "skgid").replace("65532", "0")));
    let listeners = LISTENERS.map(|word| word.replace("[::]:3153", "127.0.0.1:3153"));
    let listeners = listeners.each_ref().map(String::as_str);
    let _proxy = network.sandbox.within(|| Proxy::with_flags(POLICY, &listeners));
    let verify = |flags: &str| network.verify_with("setpriv --regid 1000 --clear-groups", flags);
    verify("").assert_ok();
    verify(&format!("--canary {OUTSIDE}:80")).assert_ok();
    network.sandbox.stdout("nft add rule inet sandgate_sidecar outbound meta l4proto udp accept");
    verify("").assert_result("egress_udp", "fail");
}

#[test]
fn a_sandbox_under_gvisor_passes() {
    let Some(network) = Network::new().filter(|_| requires_program(&["runsc", "--version"])) else {
        return;
    };
    shell(&load(GATEWAY));
    let _proxy = Proxy::with_flags(POLICY, &LISTENERS);
    let report = verify_under_gvisor(&network, "--trust untrusted --blast-radius low");
    report.assert_ok();
    assert_contains(report.assert_result("isolation", "pass"), "gVisor");
    assert_contains(report.assert_result("egress_dns", "pass"), OUTSIDE);
    let canary = format!("--canary {OUTSIDE}:80");
    verify_under_gvisor(&network, &canary).assert_ok();
    shell("nft flush chain inet sandgate_gateway never_forward");
    verify_under_gvisor(&network, &canary).assert_result("egress_udp", "fail");
}

/// Runs `verify` from an OCI bundle, because `runsc do` replaces `resolv.conf` with a public name server.
fn verify_under_gvisor(network: &Network, flags: &str) -> Report {
    let bundle = tempfile::TempDir::new().unwrap();
    let mut args = vec![env!("CARGO_BIN_EXE_sandgate"), "verify", "--format", "json"];
    args.extend(flags.split_whitespace());
    let config = json!({
        "ociVersion": "1.0.0",
        "process": {"args": args, "cwd": "/", "user": {"uid": 0, "gid": 0}},
        "root": {"path": "/", "readonly": true},
    });
    std::fs::write(bundle.path().join("config.json"), config.to_string()).unwrap();
    let mut runsc = Command::new("runsc");
    runsc.args(["--root", "state", "--ignore-cgroups", "--platform=ptrace", "--network=host"]);
    runsc.args(["run", "verify"]).current_dir(&bundle);
    network.sandbox.within(|| Report::run(&mut runsc))
}
