//! Tests that transparent, HTTP, CONNECT and SOCKS5 clients all get the verdict that `explain`
//! gives, on seeded random policies and targets.

use serde_json::json;

use crate::support::netns::{Netns, isolate_for_namespaces};
use crate::support::*;

#[test]
fn every_client_protocol_agrees_with_explain() {
    if !isolate_for_namespaces() {
        return;
    }
    let origins = [Origin::mirror(), Origin::mirror()];
    let netns = Netns::add("job");
    let proxy = Proxy::start("allow: []");
    proxy.register("job", json!({"profile": "default", "netns": netns.path()}));
    let mut random = fastrand::Rng::with_seed(8);
    let mut allowed = 0;
    for _ in 0..8 {
        let mut pick = |choices: &[&str]| choices[random.usize(..choices.len())].to_owned();
        let ports = origins.each_ref().map(|origin| origin.port.to_string());
        let ports = ports.each_ref().map(String::as_str);
        let mut rules = |count, extras: &[&str]| {
            let patterns = ["a.test", "*.a.test", ".a.test", "b*.a.test", ".b.a.test"];
            let rules = (0..count).map(|_| {
                format!("{{host: '{}', ports: {}{}}}", pick(&patterns), pick(&ports), pick(extras))
            });
            rules.collect::<Vec<_>>().join(", ")
        };
        let loopback = ", networks: 127.0.0.1";
        let allow = rules(
            5,
            &[loopback, loopback, loopback, "", ", networks: 127.0.0.1, expires: 2020-01-01"],
        );
        proxy.apply(&format!("{{allow: [{allow}], deny: [{}]}}", rules(1, &[""])));

        for _ in 0..6 {
            let target = format!(
                "{}:{}",
                pick(&["a.test", "B.a.test", "bc.a.test.", "c.b.a.test", "ba.test"]),
                pick(&ports)
            );
            let mut explain = sandgate();
            explain
                .args(["explain", &target, "--resolves-to", "127.0.0.1", "--policy"])
                .arg(proxy.path("policy.yaml"));
            let is_allowed = explain.output().unwrap().status.success();
            allowed += usize::from(is_allowed);
            for proxy_flags in
                ["", "-x 127.0.0.1:3128", "-p -x 127.0.0.1:3128", "-x socks5h://127.0.0.1:3128"]
            {
                assert_eq!(
                    netns.curl(&format!("{proxy_flags} http://{target}/")).is_some(),
                    is_allowed,
                    "{proxy_flags} {target}"
                );
            }
        }
    }
    assert!(
        (5..43).contains(&allowed),
        "{allowed} of 48 targets were allowed: the test needs a mix of both verdicts"
    );
}
