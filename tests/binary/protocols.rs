//! Every way in gives the same verdict on the same target.

use serde_json::json;

use crate::support::netns::{Netns, isolate_for_namespaces};
use crate::support::*;

#[test]
fn every_ingress_agrees_with_explain() {
    if !isolate_for_namespaces() {
        return;
    }
    let (origins, netns) = ([Origin::mirror(), Origin::mirror()], Netns::add("job"));
    let proxy = Proxy::start("allow: []");
    proxy.register("job", json!({"profile": "default", "netns": netns.path()}));
    let (mut random, mut allowed) = (fastrand::Rng::with_seed(8), 0);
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
        let inward = ", networks: 127.0.0.1";
        let allow =
            rules(5, &[inward, inward, inward, "", ", networks: 127.0.0.1, expires: 2020-01-01"]);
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
            let passes = explain.output().unwrap().status.success();
            allowed += usize::from(passes);
            for way in
                ["", "-x 127.0.0.1:3128", "-p -x 127.0.0.1:3128", "-x socks5h://127.0.0.1:3128"]
            {
                assert_eq!(
                    netns.curl(&format!("{way} http://{target}/")).is_some(),
                    passes,
                    "{way} {target}"
                );
            }
        }
    }
    assert!((5..43).contains(&allowed), "{allowed} of 48 says little");
}
