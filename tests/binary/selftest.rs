//! The self-test, as an operator sees it. The unit tests of the supervisor make it fail.

use serde_json::json;

use crate::support::*;

#[test]
fn a_policy_is_probed_before_and_after_it_goes_live_and_probes_leave_no_trace() {
    let origin = Origin::echo();
    let policy = format!(
        "allow: [{}, '127.0.0.1:{}', '*.wild.test', 'logs-*.test', a.wild.test]
tests: [{{allow: ['{}'], deny: [wild.test]}}]
profiles: {{watched: {{mode: observe}}, locked: {{deny: ['*']}}}}",
        rule("good.test", origin.port, "tcp"),
        origin.port,
        origin.target(),
    );
    let proxy = Proxy::with_flags(&policy, &["--listen", "127.0.0.1:0", "--listen", "127.0.0.2:0"]);
    // What is removed is still covered by the wildcard, which the self-test must work out.
    proxy.apply(&policy.replace(", a.wild.test", ""));

    let runs = proxy.events("selftest", 4);
    for (run, stage) in runs.iter().zip(["candidate", "live"].iter().cycle()) {
        assert_fields(run, json!({"result": "pass", "stage": stage, "not_enforcing": ["watched"]}));
        assert!(run["probes"].as_u64().unwrap() > 40, "{run}");
    }
    assert_eq!(runs[3]["revision"], proxy.status()["revision"]);
    assert_eq!(proxy.listeners.len(), 2);
    assert_eq!((proxy.dns.queries(), origin.connections()), (vec![], 0));
    assert_eq!(proxy.log().lines().count(), 6, "only selftest and policy lines");
    for traffic in
        ["requests_total", "denied_total", "bytes_total", "connect_duration_seconds_count"]
    {
        assert_eq!(proxy.metric(&format!("sandgate_{traffic}"), &[]), 0.0);
    }
}

#[test]
fn the_policy_in_force_is_probed_again_and_again() {
    let proxy = Proxy::with_flags("allow: [good.test]", &["--selftest-interval", "100ms"]);
    let last_success = || proxy.metric("sandgate_selftest_last_success_timestamp_seconds", &[]);
    let first = last_success();
    eventually("five runs", || (proxy.logged_so_far("selftest").len() >= 5).then_some(()));
    assert!(last_success() > first);
    assert_fields(&proxy.status()["last_selftest"], json!({"result": "pass", "stage": "periodic"}));
    assert_eq!(proxy.metric("sandgate_selftest_runs_total", &[("result", "fail")]), 0.0);
}

#[test]
fn a_client_that_imitates_a_probe_is_logged_like_any_other() {
    let proxy = Proxy::start("allow: []");
    proxy.connect("canary.sandgate.invalid:443").assert_refused(403, "not_listed");
    proxy.get("http://sandgate-probe-0123456789abcdef.invalid/").assert_refused(403, "not_listed");
    proxy.events("deny", 2);
}

#[test]
fn a_test_that_fails_only_by_expiry_is_a_warning_at_start() {
    let proxy = Proxy::start(
        "allow: [{host: old.test, expires: 2020-01-01}]\ntests: [{allow: [old.test]}]",
    );
    assert_contains(proxy.event("policy")["warnings"][0].as_str().unwrap(), "has expired");
    assert_contains(&proxy.stderr(), "warning: test failed");
    assert_eq!(proxy.admin_get("/readyz").status, 200);
}

#[test]
fn the_periodic_run_keeps_its_schedule_while_policies_keep_arriving() {
    let proxy = Proxy::with_flags("allow: []", &["--selftest-interval", "2s"]);
    let periodic = || proxy.log().matches(r#""stage":"periodic""#).count();
    for (policy, runs) in [("alow: []", 1), ("allow: [new.test]", 2)] {
        proxy.replace_policy(policy);
        eventually("a periodic run", || {
            proxy.api("POST", "/v1/reload", "");
            (periodic() >= runs).then_some(())
        });
    }
}

#[test]
fn a_large_policy_is_sampled_but_every_changed_profile_is_probed() {
    const PROFILES: u64 = 600;
    let profiles = (0..PROFILES).map(|n| format!("  p{n}: {{allow: [h{n}.test, shared.test]}}\n"));
    let policy = format!("profiles:\n{}", profiles.collect::<String>());
    let proxy = Proxy::start(&policy);
    proxy.apply(&policy.replace("h7.test, ", ""));
    proxy.apply(&format!("deny: [shared.test]\n{}", policy.replace("h7.test, ", "")));

    let runs = proxy.events("selftest", 6);
    assert!(runs.iter().all(|run| run["result"] == "pass"), "{runs:?}");
    let probes = |run: usize| runs[run]["probes"].as_u64().unwrap();
    // The runs are the candidate and the live stage of the start, and of each of the two changes.
    for all_changed in [0, 4] {
        assert!((PROFILES..2 * PROFILES).contains(&probes(all_changed)), "{runs:?}");
    }
    for sampled in [1, 2, 3, 5] {
        assert!(probes(sampled) < PROFILES, "{runs:?}");
    }
}
