//! Runs the pod from `deploy/sidecar` on a cluster from `cluster`, with working and broken
//! firewalls.

use std::sync::{Arc, Barrier};

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::cluster::*;
use crate::support::origin::serve_http;
use crate::support::*;
use crate::{ROOT, documents, of_kind, until};

const RULESET: &str = include_str!("../../deploy/nftables/sidecar.nft");

fn manifest(kind: &str) -> Value {
    of_kind(&documents(include_str!("../../deploy/sidecar/pod.yaml")), kind)
}

fn apply_policy(names: &[&str]) {
    let mut config_map = manifest("ConfigMap");
    config_map["data"]["policy.yaml"] = allowing_names(names).into();
    apply(&config_map);
}

/// Returns the pod from the manifest, with only its images changed.
fn shipped_pod() -> Value {
    let mut pod = manifest("Pod");
    for container in pod["spec"]["initContainers"].as_array_mut().unwrap() {
        container["image"] = PROXY_IMAGE.into();
    }
    pod["spec"]["containers"][0]["image"] = SANDBOX_IMAGE.into();
    pod
}

/// Returns the shipped pod under another name, with a sandbox that runs until `/tmp/end` exists.
fn idle_pod(name: &str) -> Value {
    let mut pod = shipped_pod();
    pod["metadata"]["name"] = name.into();
    pod["spec"]["containers"][0]["command"] =
        json!(["sh", "-c", "until [ -e /tmp/end ]; do sleep 1; done"]);
    pod
}

fn without_init_containers(mut pod: Value, names: &[&str]) -> Value {
    let containers = pod["spec"]["initContainers"].as_array_mut().unwrap();
    containers.retain(|container| !names.contains(&container["name"].as_str().unwrap()));
    pod
}

/// Serves `https://example.com/`, and holds the response until the test also waits at the barrier.
/// The manifest's own `curl` runs until then, so the test can work inside the unchanged pod.
fn serve_example_com(cluster: &Cluster) -> Arc<Barrier> {
    let (certificate, key) = cluster.certificate();
    let chain = vec![CertificateDer::from_pem_file(certificate).unwrap()];
    let config = ServerConfig::builder_with_provider(default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = config.with_single_cert(chain, PrivateKeyDer::from_pem_file(key).unwrap());
    let config = Arc::new(config.unwrap());
    let barrier = Arc::new(Barrier::new(2));
    let release = barrier.clone();
    Origin::on(listen_outside(443), "", move |client| {
        let connection = ServerConnection::new(config.clone()).unwrap();
        serve_http(StreamOwned::new(connection, client.0.into_inner()), |_| {
            barrier.wait();
            ("200 OK".into(), "hello from example.com\n".into())
        });
    });
    release
}

fn address_of(pod: &str) -> String {
    get(&format!("pod {pod}"))["status"]["podIP"].as_str().unwrap().into()
}

/// Returns a command line that reads the admin API from the node, as Prometheus would.
fn curl_admin(pod: &str, route: &str) -> String {
    format!("curl -sS -m 10 --noproxy '*' http://{}:9128{route}", address_of(pod))
}

fn audit_lines(pod: &str, event: &str) -> Vec<Value> {
    let log = shell(&format!("kubectl logs {pod} -c sandgate"));
    let lines = log.lines().filter_map(|line| line.parse::<Value>().ok());
    lines.filter(|line| line["event"] == event).collect()
}

fn await_audit_line(pod: &str, event: &str, text: &str) {
    until(&format!(
        "kubectl logs {pod} -c sandgate | grep '\"event\":\"{event}\"' | grep '{text}'"
    ));
}

/// Asserts that one refused request is logged and counted once. The pod must have no earlier
/// denial.
fn assert_one_refusal_is_one_denial(pod: &str) {
    assert_fails_in(pod, "curl -fsS -m 10 http://bad.test/");
    // The log is written in order, so once this request is logged, every earlier denial is too.
    assert_eq!(shell(&in_sandbox(pod, "curl -fsS -m 10 http://good.test/")), "hello\n");
    await_audit_line(pod, "allow", "good.test");
    let denials = audit_lines(pod, "deny");
    assert_eq!(denials.len(), 1, "{denials:?}");
    assert_fields(&denials[0], json!({"host": "bad.test", "sandbox": pod}));
    let metrics = shell(&curl_admin(pod, "/metrics"));
    let counts = metrics.lines().filter(|line| line.starts_with("sandgate_denied_total{"));
    let counts = counts.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
    assert_eq!(counts.sum::<u64>(), 1, "{metrics}");
}

fn assert_the_proxy_cannot_be_bypassed(pod: &str) {
    let address = address_of(pod);
    for refused in [
        &format!("curl -fm 10 http://{ORIGIN}/"),
        "curl -fm 10 http://127.0.0.1:9128/healthz || curl -fm 10 http://127.0.0.2:9128/healthz",
        &format!("curl -fm 10 http://{address}:9128/healthz"),
        "curl -gfm 10 http://[::1]:9128/healthz",
        "curl -fm 10 -x 127.0.0.1:3128 http://127.0.0.1:9128/healthz",
        "setpriv --reuid 65532 true",
    ] {
        assert_fails_in(pod, refused);
    }
}

fn assert_a_debug_container_is_confined(pod: &str) {
    let script = format!(
        "id -u; for host in good.test bad.test {ORIGIN}; do curl -fs -m 10 $host || echo refused; done"
    );
    shell(&format!("kubectl debug {pod} -c debug --image {DEBUG_IMAGE} -- sh -c '{script}'"));
    await_status(pod, "ephemeralContainerStatuses[0].state.terminated.exitCode", "0");
    assert_eq!(shell(&format!("kubectl logs {pod} -c debug")), "1000\nhello\nrefused\nrefused\n");
}

fn assert_the_proxy_exits_cleanly(pod: &str) {
    await_status(pod, "phase", "Succeeded");
    await_status(pod, "initContainerStatuses[1].state.terminated.exitCode", "0");
}

#[test]
fn the_shipped_pod_reaches_only_what_its_policy_allows() {
    let Some(cluster) = Cluster::enter() else { return };
    // This cluster has no Prometheus operator.
    shell(&format!("kubectl apply --dry-run=server --validate=strict -f {ROOT}/deploy/sidecar"));
    let response = serve_example_com(&cluster);
    apply_policy(&["example.com", "good.test"]);
    apply(&shipped_pod());
    let pod = "sandbox";
    await_running(pod);
    await_audit_line(pod, "allow", "example.com");
    assert_contains(&shell(&curl_admin(pod, "/metrics")), "sandgate_firewall_verified 1");

    assert_one_refusal_is_one_denial(pod);
    shell(&in_sandbox(pod, "curl -fsS -m 10 -x 127.0.0.1:3128 http://good.test/"));
    assert_a_debug_container_is_confined(pod);
    let connections = cluster.origin.connections();
    assert_the_proxy_cannot_be_bypassed(pod);
    shell(&in_sandbox(pod, "sandgate verify"));
    shell(&in_sandbox(
        pod,
        &format!("sandgate verify --canary {ORIGIN}:80 --canary-name bad.test"),
    ));
    assert_eq!(cluster.origin.connections(), connections);

    apply_policy(&["example.com", "other.test"]);
    until(&in_sandbox(pod, "curl -fsS -m 10 http://other.test/"));
    assert_fails_in(pod, "curl -fsS -m 10 http://good.test/");

    let in_proxy = |script| shell(&format!("kubectl exec {pod} -c sandgate -- sh -ec '{script}'"));
    // Only the manifest's own volume can make this folder writable: the root file system is
    // read-only, and this cluster ignores the image's VOLUME.
    in_proxy(": > /var/lib/sandgate/writable");
    assert!(!in_proxy("cat /proc/1/cmdline /proc/1/environ").to_lowercase().contains("linger"));
    response.wait();
    assert_the_proxy_exits_cleanly(pod);
    assert_eq!(shell(&format!("kubectl logs {pod} -c sandbox")), "hello from example.com\n");

    assert_monitoring_and_search_domains_work();
}

/// Runs a second pod, with the monitoring ConfigMap and Kubernetes' default resolver options.
fn assert_monitoring_and_search_domains_work() {
    let monitoring = documents(include_str!("../../deploy/sidecar/monitoring/podmonitor.yaml"));
    apply(&of_kind(&monitoring, "ConfigMap"));
    apply_policy(&["good.test"]);
    let pod = "monitored";
    let mut manifest = idle_pod(pod);
    manifest["spec"]["dnsConfig"].take();
    apply(&manifest);
    await_running(pod);
    let resolver = shell(&in_sandbox(pod, "cat /etc/resolv.conf"));
    assert_contains(&resolver, "search default.svc.cluster.local svc.cluster.local cluster.local");
    assert_contains(&resolver, &format!("nameserver {NAME_SERVER}"));
    assert_contains(&resolver, "ndots:5");
    assert_one_refusal_is_one_denial(pod);
    let searches = Value::from(audit_lines(pod, "dns_search")).to_string();
    for domain in ["default.svc.cluster.local", "svc.cluster.local", "cluster.local"] {
        assert_contains(&searches, &format!("bad.test.{domain}"));
    }

    // After draining, the proxy waits for one last scrape and then exits.
    let scrape = curl_admin(pod, "/metrics");
    shell(&in_sandbox(pod, "touch /tmp/end"));
    until(&format!("kubectl logs {pod} -c sandgate | grep draining"));
    let metrics = shell(&format!("sleep 2; {scrape}"));
    assert_contains(&metrics, r#"sandgate_denied_hosts_total{host="bad.test",profile="default"}"#);
    assert_the_proxy_exits_cleanly(pod);
}

/// Returns an idle pod whose init container loads the ruleset with `right` replaced by `wrong`.
fn pod_with_wrong_ruleset(name: &str, right: &str, wrong: &str) -> Value {
    assert_contains(RULESET, right);
    apply(&config_map(name, json!({"sidecar.nft": RULESET.replace(right, wrong)})));
    let mut pod = idle_pod(name);
    let volume = json!({"name": "ruleset", "configMap": {"name": name}});
    pod["spec"]["volumes"].as_array_mut().unwrap().push(volume);
    pod["spec"]["initContainers"][0]["volumeMounts"] =
        json!([{"name": "ruleset", "mountPath": "/usr/share/sandgate"}]);
    pod
}

#[test]
fn the_sandbox_does_not_start_without_a_working_firewall() {
    let Some(_cluster) = Cluster::enter() else { return };
    apply_policy(&["good.test"]);
    let mut broken = [
        without_init_containers(idle_pod("no-init-step"), &["redirect"]),
        pod_with_wrong_ruleset("wrong-port", "TRANSPARENT_PORT = 3129", "TRANSPARENT_PORT = 3130"),
        pod_with_wrong_ruleset("drops-nothing", "policy drop", "policy accept"),
    ];
    for pod in &mut broken {
        // The test waits for the kubelet to restart the proxy, and this makes that happen sooner.
        let proxy = pod["spec"]["initContainers"].as_array_mut().unwrap().last_mut().unwrap();
        proxy["startupProbe"]["failureThreshold"] = 20.into();
        apply(pod);
    }

    // These two pods are controls. They show that the ruleset blocks egress even with no proxy.
    apply(&without_init_containers(idle_pod("unconfined"), &["redirect", "sandgate"]));
    apply(&without_init_containers(idle_pod("no-proxy"), &["sandgate"]));
    await_running("unconfined");
    await_running("no-proxy");
    for host in ["good.test", ORIGIN] {
        let curl = format!("curl -fsS -m 5 http://{host}/");
        until(&in_sandbox("unconfined", &curl));
        assert_fails_in("no-proxy", &curl);
    }

    for (pod, failure) in [
        ("no-init-step", "did not reach the proxy"),
        ("wrong-port", "did not reach the proxy"),
        ("drops-nothing", "was not blocked"),
    ] {
        await_audit_line(pod, "firewall", failure);
        await_status(pod, "initContainerStatuses[-1:].restartCount", "'[1-9][0-9]*'");
        let failed_probes = format!("--field-selector involvedObject.name={pod},reason=Unhealthy");
        until(&format!("kubectl get events {failed_probes} | grep 'answered 503'"));
        let status = get(&format!("pod {pod}"))["status"].take();
        assert_eq!(status["phase"], "Pending", "{status}");
        assert_fields(
            &status["containerStatuses"][0],
            json!({"containerID": null, "state": {"waiting": {"reason": "PodInitializing"}}}),
        );
    }
}
