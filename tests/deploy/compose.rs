//! Runs the proxy and the sandbox from `deploy/compose`, with an origin added on the outside
//! network.

use std::fs;

use serde_json::json;

use crate::docker::{Cleanup, has_images, readable_folder};
use crate::support::repository::Repository;
use crate::support::*;
use crate::{ROOT, documents, succeeds, until};

const ORIGIN: &str = "172.30.77.3";

fn allowing_origin(host: &str) -> String {
    format!("allow: [{{host: {host}, networks: {ORIGIN}}}]")
}

#[test]
fn the_sandbox_reaches_only_the_proxy_and_policy_changes_take_effect() {
    let program = ["docker compose", "docker-compose"]
        .into_iter()
        .find(|program| succeeds(&format!("{program} version")));
    if !(requires("Compose", program.is_some()) && has_images()) {
        return;
    }
    let folder = readable_folder();
    let repository = Repository::new(&allowing_origin("good.test")).unwrap();
    repository.shell("echo hello > ../index.html; git -C ../remote.git update-server-info");
    let path = folder.path().display();
    shell(&format!("cp -r {ROOT}/deploy {path}"));
    let policy = folder.path().join("deploy/compose/policy/policy.yaml");
    fs::write(&policy, allowing_origin("good.test")).unwrap();
    let origin = json!({
        "image": "sandgate-ci/runtime",
        "command": "busybox httpd -f -h /www",
        "init": true,
        "volumes": [format!("{}:/www:ro", repository.path("").display())],
        "networks": {"outside": {"ipv4_address": ORIGIN, "aliases": ["good.test", "other.test"]}},
    });
    let mut shipped = documents(include_str!("../../deploy/compose/compose.yaml")).remove(0);
    let mut outside = shipped["networks"]["outside"].take();
    outside["internal"] = true.into();
    // Docker passes the names that it does not know, such as those that `verify` tries, to this
    // machine's name server, unless the container names another. 127.0.0.1 is the container itself.
    assert_eq!(shipped["services"]["sandbox"]["dns"], "127.0.0.1");
    let services = json!({"origin": origin, "sandgate": {"dns": "127.0.0.1"}});
    let additions = json!({"services": services, "networks": {"outside": outside}});
    fs::write(folder.path().join("test.yaml"), additions.to_string()).unwrap();

    let compose = format!(
        "cd {path}/deploy/compose && {} -p sandgate-test -f compose.yaml -f {path}/test.yaml",
        program.unwrap()
    );
    let _down = Cleanup(format!("{compose} down --volumes --timeout 1"));
    shell(&format!("{compose} up -d --no-build origin sandbox"));
    let curl = |arguments: &str| format!("{compose} exec -T sandbox curl -fsS -m 3 {arguments}");
    assert_eq!(shell(&curl("http://good.test/")), "hello\n");
    for refused in [
        "http://other.test/",
        &format!("--noproxy '*' http://{ORIGIN}/"),
        "--noproxy '*' http://sandgate:9128/healthz",
    ] {
        assert!(!succeeds(&curl(refused)), "{refused}");
    }
    shell(&format!("{compose} exec -T sandbox sandgate verify --all --canary {ORIGIN}:80"));

    fs::write(&policy, allowing_origin("other.test")).unwrap();
    until(&curl("http://other.test/"));
    assert!(!succeeds(&curl("http://good.test/")));

    let settings = "export POLICY_GIT=http://good.test/remote.git GIT_INTERVAL=1s";
    shell(&format!("{settings}; {compose} -f compose.git.yaml up -d --no-build sandgate"));
    until(&curl("http://good.test/"));
    repository.push(&allowing_origin("other.test"));
    repository.shell("git -C ../remote.git update-server-info");
    until(&curl("http://other.test/"));
}

/// The tests pull no images, so they cannot run these two services and check only their mounts.
#[test]
fn prometheus_and_grafana_mount_the_files_that_their_configuration_names() {
    let read = |path: &str| {
        documents(&fs::read_to_string(format!("{ROOT}/deploy/{path}")).unwrap()).remove(0)
    };
    let services = read("compose/compose.yaml")["services"].take();
    let is_mounted = |service: &str, container_path: &str| {
        services[service]["volumes"].as_array().unwrap().iter().any(|volume| {
            let parts: Vec<_> = volume.as_str().unwrap().split(':').collect();
            let host_path = container_path
                .strip_prefix(parts[1])
                .map(|rest| format!("{ROOT}/deploy/compose/{}{rest}", parts[0]));
            host_path.is_some_and(|path| fs::exists(path).unwrap())
        })
    };
    assert!(is_mounted("prometheus", "/etc/prometheus/prometheus.yml"));
    assert!(is_mounted("grafana", "/etc/grafana/provisioning/alerting/sandgate.yaml"));
    assert!(is_mounted(
        "grafana",
        read("grafana/dashboards/sandgate.yaml")["providers"][0]["options"]["path"]
            .as_str()
            .unwrap()
    ));
    assert!(is_mounted(
        "grafana",
        services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
            .as_str()
            .unwrap()
    ));
    let rule = &read("grafana/alerting/sandgate.yaml")["groups"][0]["rules"][0];
    assert_eq!(
        rule["data"][0]["datasourceUid"],
        read("grafana/datasources/prometheus.yaml")["datasources"][0]["uid"]
    );
}
