//! Tests which profiles and rules count as changed between two policies.

use super::*;

const OLD: &str = "
allow: [a.test, 'x-*.b*.test']
profiles:
  child: {extends: default}
  grandchild: {extends: child}
  other: {allow: [c.test], deny: [d.test]}";

/// Returns each changed profile, with its revocation after a colon if it has one.
fn changed_after(from: &str, to: &str) -> Vec<String> {
    assert!(OLD.contains(from));
    let old = compile(OLD);
    let new = compile(&OLD.replacen(from, to, 1));
    let describe = |changed: &ChangedProfile<'_>| match changed.revocation {
        Some(rule) => format!("{}: {rule}", changed.profile.name),
        None => changed.profile.name.to_string(),
    };
    Changes::between(&old, &new).profiles.iter().map(describe).collect()
}

#[test]
fn order_notes_and_limits_are_not_changes() {
    for (from, to) in [
        ("a.test, 'x-*.b*.test'", "'x-*.b*.test', a.test"),
        ("[c.test]", "[{host: c.test, reason: why}]"),
        ("extends: child", "extends: child, limits: {connections: 1}"),
    ] {
        assert_eq!(changed_after(from, to), [""; 0]);
    }
}

#[test]
fn a_change_counts_for_every_profile_that_it_reaches() {
    assert_eq!(
        changed_after("a.test, ", ""),
        ["default: a.test", "child: a.test", "grandchild: a.test"]
    );
    assert_eq!(
        changed_after("profiles:", "deny: [e.test]\nprofiles:"),
        ["default: e.test", "child: e.test", "grandchild: e.test", "other: e.test"]
    );
    assert_eq!(changed_after("{extends: default}", ""), ["child: a.test", "grandchild: a.test"]);
    assert_eq!(changed_after("other: {", "other: {extends: default, "), ["other"]);
    assert_eq!(changed_after("child: {", "child: {mode: observe, "), ["child"]);
    assert_eq!(changed_after(", deny: [d.test]", ""), ["other"]);
    assert_eq!(changed_after("[c.test]", "['c.test:443']"), ["other: c.test"]);
    assert_eq!(changed_after("  other:", "  new:\n  other:"), ["new"]);
}

#[test]
fn a_shared_rule_is_listed_once() {
    let old = compile(OLD);
    let new = compile(&OLD.replace("x-*", "y-*"));
    let Changes { added, removed, .. } = Changes::between(&old, &new);
    let rules = |list: Vec<(&Profile, &Rule)>| -> Vec<_> {
        list.iter().map(|(_, rule)| rule.to_string()).collect()
    };
    assert_eq!(rules(added), ["y-*.b*.test"]);
    assert_eq!(rules(removed), ["x-*.b*.test"]);
}
