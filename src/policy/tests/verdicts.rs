//! Tests the verdicts on connections, with tables of examples.

use super::*;
use crate::model::{Address, Content};
use crate::policy::pattern::parse_destination;

/// Each case reads `[PROFILE/]TARGET [@ADDRESS] [tls=NAME | http=HOST | opaque] -> VERDICT`.
#[track_caller]
fn assert_verdicts(policy: &str, cases: &str) {
    let policy = compile(policy);
    for case in cases.lines().map(str::trim) {
        let (attempt, expected) = case.split_once(" -> ").unwrap();
        let mut words = attempt.split_whitespace();
        let first = words.next().unwrap();
        let (profile, target) = first.split_once('/').unwrap_or((DEFAULT_PROFILE, first));
        let target = parse_destination(target).unwrap();
        let mut address = None;
        let mut content = None;
        for word in words {
            match word.split_once('=') {
                Some(("tls", name)) => content = Some(Content::Tls(name.parse().ok())),
                Some(("http", name)) => content = Some(Content::Http(name.parse().ok())),
                None if word == "opaque" => content = Some(Content::Opaque),
                _ => address = Some(Address::new(word[1..].parse().unwrap())),
            }
        }
        let facts = Facts { target: &target, address, content: content.as_ref(), request: None };
        let verdict = match policy.profile_named(profile).unwrap().decide(facts, now()) {
            Verdict::Allow(_) => "allow".into(),
            Verdict::Observe(reason) => format!("observe {reason}"),
            Verdict::Deny(reason, _) => reason.to_string(),
        };
        assert_eq!(verdict, expected, "{case}");
    }
}

#[test]
fn each_kind_of_host_pattern_matches() {
    assert_verdicts(
        r#"allow: [good.test, "*.below.test", .all.test, "logs-*.glob.test", "s3.*.glob.test",
                   "*.eu-*.deep.test", bücher.example, "https://pasted.test/"]"#,
        "good.test -> allow
         good.test:80 -> allow
         good.test:22 -> port_not_allowed
         www.good.test -> not_listed
         notgood.test -> not_listed
         good.test.other.test -> not_listed
         a.b.below.test -> allow
         below.test -> not_listed
         badbelow.test -> not_listed
         all.test -> allow
         a.b.all.test -> allow
         ball.test -> not_listed
         logs-eu.glob.test -> allow
         logs-a.b.glob.test -> not_listed
         x.logs-eu.glob.test -> not_listed
         s3.eu.glob.test -> allow
         s3.a.b.glob.test -> not_listed
         a.b.eu-1.deep.test -> allow
         eu-1.deep.test -> not_listed
         xn--bcher-kva.example -> allow
         pasted.test -> allow
         pasted.test:80 -> port_not_allowed",
    );
}

#[test]
fn matching_rules_are_ordered_by_suffix_and_then_as_written() {
    let policy = compile(
        "deny: ['ab.*', 'z*.z.test', '*b.x.test', .x.test, 'c*.x.test', 'a*.x.test', ab.x.test,
                'a*.*.test', '*b.x.te*']",
    );
    let host = "ab.x.test".parse().unwrap();
    let rules: Vec<_> = policy.profiles()[0].deny[0].matching(&host).map(Rule::to_string).collect();
    assert_eq!(rules, ["ab.x.test", "*b.x.test", ".x.test", "a*.x.test", "a*.*.test", "*b.x.te*"]);
}

#[test]
fn deny_wins() {
    assert_verdicts(
        r#"{allow: ["*.example.com", "*.example.com:22", 10.1.0.0/16],
            deny: [bad.example.com, bücher.example.com, "*:22", 10.1.0.5, 11.0.0.0/8, "x.*"]}"#,
        "BAD.Example.com.:443 -> deny_rule
         bad.example.com:9 -> deny_rule
         xn--bcher-kva.example.com -> deny_rule
         a.example.com:22 -> deny_rule
         x.anything -> deny_rule
         10.1.0.5 -> deny_rule
         [::ffff:10.1.0.5] -> deny_rule
         10.1.0.6 -> allow
         a.example.com @11.0.0.1 -> deny_rule
         a.example.com @64:ff9b::11.0.0.1 -> deny_rule
         a.example.com @12.0.0.1 -> allow",
    );
}

#[test]
fn a_non_public_address_must_be_listed() {
    assert_verdicts(
        "allow:
           - plain.test
           - {host: db.test, networks: [10.1.0.0/24, 169.254.0.0/16]}
           - {host: meta.test, networks: 169.254.169.254}
           - 172.0.0.0/8
           - 192.168.0.0/24
           - 168.63.0.0/16
           - 169.254.0.0/16
           - 169.254.170.2",
        "plain.test @10.1.0.1 -> private_address
         plain.test @192.168.0.1 -> private_address
         db.test @10.1.0.1 -> allow
         db.test @11.0.0.1 -> allow
         db.test @10.2.0.1 -> private_address
         db.test @169.254.169.254 -> private_address
         meta.test @169.254.169.254 -> allow
         172.1.0.1 -> allow
         172.16.0.1 -> private_address
         192.168.0.1 -> allow
         168.63.129.16 -> private_address
         169.254.169.254 -> private_address
         169.254.170.2 -> allow
         unlisted.test @192.168.0.1 -> not_listed
         10.1.0.1 -> not_listed",
    );
}

#[test]
fn a_single_rule_must_meet_every_condition() {
    assert_verdicts(
        "allow:
           - {host: a.test, ports: 1, networks: 10.0.0.0/8, protocol: tls}
           - {host: a.test, ports: [1, 2]}
           - {host: a.test, ports: [2, 3], networks: 10.0.0.0/8, expires: 2026-12-31}",
        "a.test:1 @10.0.0.1 tls=a.test -> allow
         a.test:1 @11.0.0.1 opaque -> allow
         a.test:1 @10.0.0.1 opaque -> protocol_mismatch
         a.test:2 @10.0.0.1 -> private_address
         a.test:3 @10.0.0.1 -> expired
         a.test:4 -> port_not_allowed",
    );
}

#[test]
fn content_must_fit_the_protocol() {
    assert_verdicts(
        "allow: [a.test, a.test:22, 11.0.0.1]",
        "a.test tls=A.test -> allow
         a.test tls=b.test -> sni_mismatch
         a.test tls= -> sni_mismatch
         a.test http=a.test -> protocol_mismatch
         a.test opaque -> protocol_mismatch
         a.test:80 http=a.test -> allow
         a.test:80 http=b.test -> host_mismatch
         a.test:80 http= -> host_mismatch
         a.test:80 tls=a.test -> protocol_mismatch
         a.test:22 opaque -> allow
         a.test:22 tls= -> allow
         a.test:22 tls=b.test -> sni_mismatch
         11.0.0.1 tls=b.test -> allow
         11.0.0.1 tls= -> allow
         11.0.0.1 opaque -> protocol_mismatch",
    );
}

#[test]
fn observe_mode_relaxes_only_the_allowlist() {
    assert_verdicts(
        "deny: [bad.test]
profiles:
  default:
    mode: observe
    allow: [{host: a.test, networks: 10.0.0.0/8}, {host: old.test, expires: 2020-01-01}]",
        "new.test @11.0.0.1 -> observe not_listed
         a.test:22 -> observe port_not_allowed
         old.test -> observe expired
         a.test @10.0.0.1 -> allow
         bad.test -> deny_rule
         new.test @10.0.0.1 -> private_address
         a.test:22 @10.0.0.1 -> private_address
         169.254.169.254 -> private_address
         new.test tls=bad.test -> sni_mismatch",
    );
}

#[test]
fn profiles_inherit_rules_and_nothing_else() {
    assert_verdicts(
        "allow: [top.test, all.test]
deny: [all.test]
profiles:
  default: {allow: [joined.test], deny: [own.test]}
  base: {extends: default, mode: observe, allow: [base.test, own.test]}
  build: {extends: [base]}
  alone: {allow: [own.test, all.test]}",
        "joined.test -> allow
         base.test -> not_listed
         build/top.test -> allow
         build/joined.test -> allow
         build/base.test -> allow
         build/own.test -> deny_rule
         build/other.test -> not_listed
         alone/own.test -> allow
         alone/top.test -> not_listed
         alone/all.test -> deny_rule",
    );
}

#[test]
fn the_longest_client_prefix_picks_the_profile() {
    let policy =
        compile("profiles: {wide: {clients: 10.0.0.0/8}, narrow: {clients: [10.1.0.0/16, '::1']}}");
    for (client, profile) in
        [("10.2.0.1", "wide"), ("10.1.0.1", "narrow"), ("::1", "narrow"), ("11.0.0.1", "default")]
    {
        assert_eq!(
            &*policy.profile(policy.profile_of(client.parse().unwrap()).unwrap_or_default()).name,
            profile
        );
    }
}

#[test]
fn a_date_expires_after_its_day_and_a_timestamp_at_its_instant() {
    let target = parse_destination("a.test").unwrap();
    for (expires, last, first_denied) in [
        ("2027-03-01", "2027-03-01T23:59:59Z", "2027-03-02T00:00:00Z"),
        ("2027-03-01T12:00:00+02:00", "2027-03-01T09:59:59Z", "2027-03-01T10:00:00Z"),
    ] {
        let policy = compile(&format!("allow:\n- host: a.test\n  expires: {expires}"));
        let reason = |at| policy.profiles()[0].decide(Facts::of(&target), time(at)).reason();
        assert_eq!(reason(last), None);
        assert_eq!(reason(first_denied), Some(crate::model::Reason::Expired));
    }
}
