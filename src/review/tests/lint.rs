//! Tests the warnings of `Policy::review`.

use super::*;

fn findings(text: &str) -> Vec<String> {
    let (_, findings) = Policy::review(vec![Source::new("p.yaml", text)], "test", now());
    findings.0.iter().map(|finding| format!("{} {finding}", finding.severity)).collect()
}

#[test]
fn each_lint_points_at_its_rule() {
    for (text, expected) in [
        ("deny: ['*.a.test']\nallow: ['x*.a.test']", "2:9: `x*.a.test` allows nothing"),
        (
            "deny: [10.0.0.0/25, 10.0.0.128/25]\nallow: [10.0.0.0/24]",
            "2:9: `10.0.0.0/24` allows nothing",
        ),
        (
            "allow:\n- b.a.test:443\n- .a.test",
            "2:3: `b.a.test:443` adds nothing, since `.a.test` at p.yaml:3",
        ),
        ("allow:\n- a.test\n- A.test", "3:3: `a.test` adds nothing"),
        ("deny:\n- .a.test\n- b.a.test:22", "3:3: `b.a.test:22` adds nothing"),
        (
            "profiles:\n  p: {extends: default, allow: [a.test]}\nallow: [a.test]",
            "2:33: `a.test` adds nothing",
        ),
        ("allow: [{host: a.test, expires: 2026-12-31}]", "has expired"),
        ("allow: [{host: a.test, expires: 2027-01-10}]", "expires soon"),
        ("allow: ['*.github.io']", "anyone can get a name"),
        ("allow: [10.0.0.0/8]", "very wide"),
        ("allow: [{host: a.test, networks: 0.0.0.0/0}]", "very wide"),
        ("profiles: {p: {mode: observe}}", "1:22: profile `p` lets every unlisted host through"),
    ] {
        let found = findings(text);
        assert!(
            matches!(&found[..], [one] if one.starts_with("warning") && one.contains(expected)),
            "{text}: {found:?}"
        );
    }
}

#[test]
fn rules_that_have_an_effect_get_no_warning() {
    for text in [
        "{deny: [a.test:80], allow: [a.test]}",
        "{deny: ['*.a.test'], allow: [.a.test]}",
        "allow: ['*.a.test', a.test, b.a.test:22, {host: c.a.test, protocol: tcp}, {host: d.a.test, networks: 10.0.0.1}]",
        "allow: [{host: .a.test, expires: 2028-01-01}, b.a.test]",
        "allow: [169.254.0.0/16, 169.254.169.254]",
        "{allow: [a.test], profiles: {p: {extends: default, deny: [a.test]}}}",
        "{deny: [b.a.test], profiles: {default: {deny: [.a.test]}}}",
    ] {
        assert_eq!(findings(text), [""; 0], "{text}");
    }
}

#[test]
fn errors_and_warnings_come_in_one_run() {
    let found = findings("allow:\n- a..test\n- 10.0.0.0/8\n- b.test:0\ntests: [{allow: [b.test]}]");
    let kinds: Vec<_> =
        found.iter().map(|finding| &finding[..finding.find(": ").unwrap()]).collect();
    assert_eq!(kinds, ["error p.yaml:2:3", "warning p.yaml:3:3", "error p.yaml:4:3"]);
}
