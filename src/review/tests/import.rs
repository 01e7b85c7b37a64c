use super::*;
use crate::model::Target;
use crate::review::import::{Imported, from_smokescreen, from_squid};

fn passes(policy: &Policy, profile: &str, host: &str) -> bool {
    let passes = [80, 443].map(|port| {
        let target = Target { host: host.parse().unwrap(), port };
        policy.profile_named(profile).unwrap().decide(Facts::of(&target), now()).passes()
    });
    assert_eq!(passes[0], passes[1]);
    passes[0]
}

fn smokescreen(text: &str) -> Imported {
    from_smokescreen(Source::new("acl.yaml", text))
}

#[test]
fn a_smokescreen_acl_keeps_its_verdicts() {
    let mut random = fastrand::Rng::with_seed(5);
    let name = |random: &mut fastrand::Rng, labels: &[&str], most: usize| {
        (0..random.usize(1..=most))
            .map(|_| format!("{}.", labels[random.usize(..labels.len())]))
            .collect::<String>()
            + "test"
    };
    for _ in 0..150 {
        let mut list = || -> Vec<String> {
            (0..random.usize(..4))
                .map(|_| {
                    ["", "*."][random.usize(..2)].to_owned() + &name(&mut random, &["a", "ab"], 3)
                })
                .collect()
        };
        let (own, other, denied, allowed) = (list(), list(), list(), list());
        let action = ["enforce", "report", "open"][random.usize(..3)];
        let acl = format!(
            "version: v1\nservices: [{{name: s, action: {action}, allowed_domains: {own:?}}}]\n\
             default: {{action: enforce, allowed_domains: {other:?}}}\n\
             global_deny_list: {denied:?}\nglobal_allow_list: {allowed:?}"
        );
        let policy = compile(&smokescreen(&acl).0.unwrap());
        for _ in 0..100 {
            let host = name(&mut random, &["a", "a", "ab", "ab", "abc", "b", "a-"], 4);
            let lists = |list: &[String]| {
                list.iter().any(|entry| {
                    entry.strip_prefix('*').map_or(*entry == host, |end| host.ends_with(end))
                })
            };
            for (profile, own, is_open) in
                [("s", &own, action != "enforce"), ("default", &other, false)]
            {
                let expected = lists(own) || (!lists(&denied) && (lists(&allowed) || is_open));
                assert_eq!(
                    passes(&policy, profile, &host),
                    expected,
                    "{host} for {profile} under\n{acl}"
                );
            }
        }
    }
}

#[test]
fn what_does_not_carry_over_from_smokescreen_is_a_warning_and_opens_nothing() {
    let (text, findings) = smokescreen(
        "version: v1
global_allow_list: [shared.test]
services:
  - &first {name: default, action: enforce, allowed_domains: ['*.com', .a.test, 'b.test:80', 10.0.0.1, c.test], mitm_domains: []}
  - {<<: *first, name: 'role/web'}",
    );
    let policy = compile(&text.unwrap());
    assert!(passes(&policy, "default-2", "c.test") && passes(&policy, "role-web", "c.test"));
    assert!(!passes(&policy, "default", "shared.test"), "with no default rule, all is denied");
    for host in ["x.com", "x.a.test", "b.test", "10.0.0.1"] {
        assert!(!passes(&policy, "default-2", host));
    }
    for entry in [
        "`*.com`",
        "`.a.test`",
        "`b.test:80`",
        "`10.0.0.1`",
        "`mitm_domains`",
        "`role-web`",
        "every port",
    ] {
        assert!(findings.0.iter().any(|finding| finding.message.contains(entry)), "{entry}");
    }
}

#[test]
fn an_invalid_smokescreen_acl_is_an_error() {
    let with = |services: &str| format!("version: v1\nservices: [{services}]");
    for text in [
        String::new(),
        "allow: [a.test]".into(),
        "version: v2\nservices: []".into(),
        "version: v1".into(),
        with("{name: a, action: block}"),
        with("{action: enforce}"),
        with("{name: a, action: open}, {name: a, action: open}"),
        with("{name: a, action: enforce, allowed_domains: a.test}"),
        with("{name: a, action: enforce, allowed_domains: ['*']}"),
        with("{name: a, action: enforce, allowed_domains: ['a*.test']}"),
    ] {
        let (policy, findings) = smokescreen(&text);
        assert!(policy.is_none() && findings.summary().is_some(), "{text}");
    }
}

#[test]
fn a_squid_list_keeps_its_verdicts() {
    let list = "# hosts\r\n\r\n .A.test \r\nb.test # why\r\n*.c.test\r\n.com\r\nhttps://d.test\r\ne.test:443\r\n10.0.0.0/8\r\nnull";
    let (text, findings) = from_squid(Source::new("list", list));
    let policy = compile(&text.unwrap());
    assert!(
        ["a.test", "x.y.a.test", "b.test", "null"]
            .iter()
            .all(|host| passes(&policy, "default", host))
    );
    let denied = ["x.b.test", "x.c.test", "x.com", "d.test", "e.test", "10.0.0.1"];
    assert!(denied.iter().all(|host| !passes(&policy, "default", host)));
    assert_eq!(findings.0.iter().map(|finding| finding.line).collect::<Vec<_>>(), [5, 6, 7, 8, 9]);
    assert!(from_squid(Source::new("list", "acl sites dstdomain a.test")).0.is_none());
}
