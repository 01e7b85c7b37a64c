//! The alerts and the dashboard, against a real Prometheus and Alertmanager.

use std::fs;
use std::sync::mpsc;

use serde_json::{Value, json};

use crate::support::origin::serve_http;
use crate::support::*;
use crate::{Daemon, ROOT, documents, until};

fn alerts() -> Vec<Value> {
    documents(include_str!("../../deploy/prometheus/alerts.yaml"))[0]["groups"][0]["rules"]
        .as_array()
        .unwrap()
        .clone()
}

fn query(promql: &str) -> Vec<Value> {
    let promql = percent_encoding::utf8_percent_encode(promql, percent_encoding::NON_ALPHANUMERIC);
    let answer =
        shell(&format!("curl -fsS --noproxy '*' -d query={promql} 127.0.0.1:9090/api/v1/query"));
    answer.parse::<Value>().unwrap()["data"]["result"].as_array().unwrap().clone()
}

/// Every query of a panel or an annotation, with the variables filled in as Grafana would.
fn queries_in(value: &Value) -> Vec<String> {
    let filled = |promql: &str| {
        let variables = [
            ("$instance", ".*"),
            ("$profile", ".*"),
            ("$__rate_interval", "1m"),
            ("$__range", "1h"),
        ];
        variables.iter().fold(promql.to_owned(), |text, (name, value)| text.replace(name, value))
    };
    match value {
        Value::Array(items) => items.iter().flat_map(queries_in).collect(),
        Value::Object(fields) => {
            fields.values().flat_map(queries_in).chain(value["expr"].as_str().map(filled)).collect()
        }
        _ => Vec::new(),
    }
}

#[test]
fn each_alert_has_a_passing_case_and_a_runbook_entry() {
    if !requires_program(&["promtool", "--version"]) {
        return;
    }
    shell(&format!(
        "cd {ROOT}/deploy/prometheus && promtool check config prometheus.yml && promtool test rules alerts.test.yaml"
    ));
    for name in alerts().iter().map(|alert| alert["alert"].as_str().unwrap()) {
        assert_contains(
            include_str!("../../deploy/prometheus/alerts.test.yaml"),
            &format!("\"{name}\""),
        );
        assert_contains(include_str!("../../docs/deploy/runbook.md"), &format!("## {name}\n"));
    }
}

#[test]
fn a_denial_reaches_the_webhook_and_every_panel_has_data() {
    if !(requires_program(&["prometheus", "--version"])
        && requires_program(&["prometheus-alertmanager", "--version"])
        && isolate())
    {
        return;
    }
    let (report, notifications) = mpsc::channel();
    let webhook = Origin::start(move |client| {
        serve_http(client.0.into_inner(), |request| {
            let _ = report.send(request.to_owned());
            ("200 OK".into(), Vec::new())
        });
    });
    let origin = Origin::mirror();
    let proxy = Proxy::start(&allowing(origin.port, "http"));
    let mut config = documents(include_str!("../../deploy/prometheus/prometheus.yml")).remove(0);
    config["global"]["scrape_interval"] = "1s".into();
    config["rule_files"][0] = format!("{ROOT}/deploy/prometheus/alerts.yaml").into();
    config["scrape_configs"][0]["static_configs"][0]["targets"][0] = json!(proxy.admin);
    config["alerting"] =
        json!({"alertmanagers": [{"static_configs": [{"targets": ["127.0.0.1:9093"]}]}]});
    let receiver = json!({"name": "test", "webhook_configs": [{"url": format!("http://127.0.0.1:{}", webhook.port)}]});
    let routing =
        json!({"route": {"receiver": "test", "group_wait": "0s"}, "receivers": [receiver]});
    fs::write(proxy.path("prometheus.yml"), config.to_string()).unwrap();
    fs::write(proxy.path("routing.yml"), routing.to_string()).unwrap();
    let _daemons = [
        "prometheus --config.file prometheus.yml --storage.tsdb.path series --web.listen-address 127.0.0.1:9090",
        "prometheus-alertmanager --config.file routing.yml --storage.path alerts --cluster.listen-address= --web.listen-address 127.0.0.1:9093",
    ]
    .map(|line| Daemon::start(proxy.folder.path(), line));

    until(
        "curl -fsS --noproxy '*' 127.0.0.1:9090/api/v1/query?query=sandgate_build_info | grep version",
    );
    let evaluations = "curl -fsS --noproxy '*' 127.0.0.1:9090/metrics | grep '^prometheus_rule_group_iterations_total.* [2-9]$'";
    until(evaluations);
    assert_eq!(query("ALERTS"), [Value::Null; 0], "a healthy proxy raises nothing");
    proxy.connect("bad.test:443");
    assert_contains(&notifications.recv_timeout(3 * PATIENCE).unwrap(), "SandgateBlockedEgress");

    assert_eq!(proxy.get(&format!("http://{}/", origin.target())).status, 200);
    proxy.after(|| proxy.replace_policy("alow: []"));
    proxy.apply("allow: []");
    let dashboard: Value = include_str!("../../dashboards/sandgate.json").parse().unwrap();
    let queries = queries_in(&dashboard);
    assert!(
        queries.len() > dashboard["panels"].as_array().unwrap().len() - 4,
        "each but the rows has one"
    );
    for promql in queries {
        eventually(&promql, || {
            query(&promql).iter().any(|series| series["value"][1] != "NaN").then_some(())
        });
    }
    for variable in ["instance", "profile"] {
        let mut variables = dashboard["templating"]["list"].as_array().unwrap().iter();
        let source =
            variables.find(|found| found["name"] == variable).unwrap()["query"].as_str().unwrap();
        let series = source.strip_prefix("label_values(").unwrap().rsplit_once(", ").unwrap().0;
        assert!(query(&series.replace("$instance", ".*"))[0]["metric"][variable].is_string());
    }
}
