//! Tests the verdicts on inspected requests, and the choice of the secret to inject.

use super::*;

/// Returns the reason for the denial, or `allow`.
fn verdict(policy: &Policy, request: &str) -> String {
    let TestRequest { target, request } = parse_test_request(request).unwrap();
    let facts = Facts { request: request.as_ref(), ..Facts::of(&target) };
    policy.profiles()[0]
        .decide(facts, now())
        .reason()
        .map_or("allow".into(), |reason| reason.to_string())
}

#[test]
fn no_spelling_turns_a_denied_path_into_an_allowed_one() {
    let policy = compile(
        "{allow: [{host: a.test, paths: [/v1/**, '/*.tgz']}], deny: [{host: a.test, paths: /v1/admin/**}]}",
    );
    let verdict = |path: &str| verdict(&policy, &format!("GET https://a.test{path}"));
    for path in [
        "/v1/x",
        "/v1/@scope%2fpkg",
        "/v1/a/../b",
        "/v1//x",
        "/v1/a%20b;v=1",
        "/v1/x?to=/../../y",
        "/v1/administer",
    ] {
        assert_eq!(verdict(path), "allow", "{path}");
    }
    let encoded_100_times = format!("/v1/%{}2f", "25".repeat(100));
    for path in [
        "/v2",
        "/V1/x",
        "/v1/../x",
        "/v1/%2e%2E/x",
        "/v1/..%2fx",
        "/v1/%252e%252e/x",
        "/v1/..;/x",
        r"/v1/..\x",
        "/v1//../x",
        "/a%2fb.tgz",
        "/x%3f.tgz",
        "/x%00.tgz",
        &encoded_100_times,
    ] {
        assert_ne!(verdict(path), "allow", "{path}");
    }
    for path in [
        "/v1/admin",
        "/v1/admin/x",
        "/v1//admin/x",
        "/v1/%61dmin/x",
        "/v1/./admin/x",
        "/v1/x/../admin/",
        "/v1/ADMIN/x",
        "/v1/admin;a/x",
        "/v1/admin%2fx",
        "/v1/a%2fb/%2e%2e/admin/x",
    ] {
        assert_eq!(verdict(path), "deny_rule", "{path}");
    }
}

#[test]
fn a_wider_rule_never_overrides_an_inspecting_rule_even_an_expired_one() {
    let policy = compile(
        "allow:
  - '*.a.test'
  - {host: api.a.test, methods: get, paths: /read/**}
  - {host: api.a.test, methods: POST, paths: /write}
  - {host: old.a.test, methods: GET, expires: 2020-01-01}
deny: [{host: '*', ports: 443, methods: DELETE}]",
    );
    for (request, expected) in [
        ("api.a.test", "allow"),
        ("https://api.a.test/read/1", "allow"),
        ("POST https://api.a.test/write", "allow"),
        ("POST https://api.a.test/read/1", "method_not_allowed"),
        ("PUT https://api.a.test/other", "method_not_allowed"),
        ("POST http://api.a.test/other", "path_not_allowed"),
        ("PUT https://www.a.test/other", "allow"),
        ("DELETE https://www.a.test/", "deny_rule"),
        ("GET https://old.a.test/", "expired"),
    ] {
        assert_eq!(verdict(&policy, request), expected, "{request}");
    }
}

#[test]
fn the_most_specific_rule_supplies_a_header_whatever_the_order() {
    let mut rules = [
        "{host: '*.a.test', inject: {header: K, secret: wide}}",
        "{host: b.a.test, paths: /**, inject: {header: K, secret: exact}}",
        "{host: b.a.test, paths: /deep/**, inject: {header: K, secret: deep}}",
    ];
    for _ in 0..3 {
        rules.rotate_left(1);
        let policy = compile(&format!(
            "allow: [{}]\nsecrets: {{wide: {{env: W}}, exact: {{env: E}}, deep: {{env: D}}}}",
            rules.join(", ")
        ));
        for (url, secret) in [
            ("c.a.test/x", "wide"),
            ("b.a.test/x", "exact"),
            ("b.a.test/deep/x", "deep"),
            ("b.a.test/deep/../x", "exact"),
        ] {
            let TestRequest { target, request } =
                parse_test_request(&format!("https://{url}")).unwrap();
            let added = policy.profiles()[0].injections(&target, &request.unwrap(), now()).added;
            assert_eq!(
                added.iter().map(|inject| &*inject.secret).collect::<Vec<_>>(),
                [secret],
                "{url}"
            );
        }
    }
}
