//! Enforces the cluster's network policies with nftables, in place of a network plugin.
//!
//! It covers only egress from sandboxes, and treats every pod that is not a proxy as a sandbox. As
//! with a real plugin, traffic to the node itself is not filtered.

use serde_json::{Value, json};

use crate::cluster::get;
use crate::support::shell;

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Returns whether a selector matches these labels. An absent or empty selector matches any labels.
fn selects(selector: &Value, labels: &Value) -> bool {
    assert!(selector["matchExpressions"].is_null(), "only matchLabels is supported: {selector}");
    let mut wanted = selector["matchLabels"].as_object().into_iter().flatten();
    wanted.all(|(name, value)| &labels[name] == value)
}

fn addresses(pods: &Value, selector: &Value) -> Vec<String> {
    let selected = items(pods).filter(|pod| selects(selector, &pod["metadata"]["labels"]));
    selected.filter_map(|pod| pod["status"]["podIP"].as_str()).map(String::from).collect()
}

/// Translates one egress rule of a NetworkPolicy into nftables `accept` rules.
fn translate(rule: &Value, pods: &Value) -> Vec<String> {
    let mut rules = Vec::new();
    for peer in items(&rule["to"]) {
        let destinations = match peer["ipBlock"]["cidr"].as_str() {
            Some(range) => vec![range.into()],
            None => {
                let namespace = json!({"kubernetes.io/metadata.name": "default"});
                assert!(selects(&peer["namespaceSelector"], &namespace), "{peer}");
                addresses(pods, &peer["podSelector"])
            }
        };
        for destination in destinations {
            rules.extend(items(&rule["ports"]).map(|port| {
                let protocol = port["protocol"].as_str().unwrap().to_lowercase();
                format!("ip daddr {destination} {protocol} dport {} accept", port["port"])
            }));
        }
    }
    assert!(!rules.is_empty(), "a rule must name its ports and some peer that exists: {rule}");
    rules
}

/// Loads the policies as they are now. Call it again when they or the proxy's pods change.
pub fn enforce() {
    let pods = get("pods")["items"].take();
    let policies = get("networkpolicies")["items"].take();
    let sandbox = json!({"sandgate/sandbox": "true"});
    let specs = items(&policies).map(|policy| &policy["spec"]).filter(|spec| {
        selects(&spec["podSelector"], &sandbox)
            && items(&spec["policyTypes"]).any(|kind| kind == "Egress")
    });
    let rules = specs.flat_map(|spec| items(&spec["egress"]));
    let allowed = rules.flat_map(|rule| translate(rule, &pods)).collect::<Vec<_>>().join("\n");
    let proxies = json!({"matchLabels": {"app.kubernetes.io/name": "sandgate"}});
    let proxies = addresses(&pods, &proxies).join(", ");
    shell(&format!(
        "nft -f - <<END
        table inet network_policy
        delete table inet network_policy
        table inet network_policy {{
            chain sandbox_egress {{
                type filter hook forward priority filter; policy drop
                ct state established,related accept
                ip saddr {{ {proxies} }} accept
                {allowed}
            }}
        }}\nEND"
    ));
}
