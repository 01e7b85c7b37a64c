//! Tests the self-test through a real firewall: `serve --gateway` and `serve --sidecar`.

mod gateway;
mod rulesets;
mod sidecar;

use serde_json::json;

use crate::support::netns::isolate_for_namespaces;
use crate::support::*;

const LISTENERS: [&str; 6] =
    ["--listen", "[::]:3128", "--transparent", "[::]:3129", "--dns", "[::]:3153"];

fn can_have_firewall() -> bool {
    isolate_for_namespaces() && requires_program(&["nft", "--version"]) && requires_ipv6()
}

/// Waits for a failed self-test, checks that `/readyz` and the metrics show it, and returns the
/// firewall's `detail` from `/v1/status`.
#[track_caller]
fn await_unverified(proxy: &Proxy) -> String {
    eventually("a failed self-test", || {
        (proxy.status()["last_selftest"]["result"] == "fail").then_some(())
    });
    let (status, readiness) = (proxy.status(), proxy.admin_get("/readyz"));
    assert_eq!((readiness.status, readiness.body.trim()), (503, "firewall_unverified"));
    assert_eq!(status["firewall"]["verified"], false);
    assert_eq!(proxy.metric("sandgate_firewall_verified", &[]), 0.0);
    assert_eq!(proxy.metric("sandgate_selftest_passing", &[]), 0.0);
    status["firewall"]["detail"].as_str().unwrap().into()
}

#[track_caller]
fn await_verified(proxy: &Proxy) {
    eventually("a passed self-test", || {
        (proxy.status()["last_selftest"]["result"] == "pass").then_some(())
    });
    assert_eq!(proxy.admin_get("/readyz").status, 200);
    assert_eq!(proxy.metric("sandgate_firewall_verified", &[]), 1.0);
}

#[test]
fn a_proxy_that_tests_no_firewall_reports_that_in_its_status() {
    let proxy = Proxy::start("allow: []");
    let firewall = proxy.status()["firewall"].take();
    assert_fields(&firewall, json!({"mode": "none", "verified": null}));
    assert_contains(firewall["detail"].as_str().unwrap(), "only the proxy's own listeners");
    assert!(!proxy.admin_get("/metrics").body.contains("sandgate_firewall"));
}

#[test]
fn flags_that_cannot_work_are_refused_with_the_fix() {
    let loopback = "--listen 127.0.0.1:0 --admin 127.0.0.1:0";
    let redirected = "--transparent 127.0.0.1:0 --dns 127.0.0.1:0";
    for (flags, fix) in [
        ("--sidecar".to_owned(), "--transparent"),
        ("--gateway sb-* --transparent 127.0.0.1:0".to_owned(), "--dns"),
        (format!("--gateway sb-* --sidecar {redirected}"), "cannot be used with"),
        (format!("--gateway sb-1 {redirected}"), "such as 'sb-*'"),
        (format!("--gateway sb-*-* {redirected}"), "such as 'sb-*'"),
        (format!("--gateway a-very-long-prefix* {redirected}"), "up to 12"),
        (format!("--gateway * {redirected}"), "the loopback"),
        (format!("--gateway sb-* {redirected}"), "write --transparent '[::]:"),
    ] {
        let words = format!("serve {loopback} {flags}");
        let output = sandgate().args(words.split(' ')).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{flags}");
        assert_contains(&text_of(&output), fix);
    }
}
