//! Tests that the proxy stays under each manifest's memory limit at that manifest's connection
//! limit.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::Value;

use crate::support::*;
use crate::{ROOT, documents, of_kind};

fn chart_container(settings: &str) -> Value {
    let chart = shell(&format!("helm template sandgate {ROOT}/deploy/helm/sandgate {settings}"));
    of_kind(&documents(&chart), "Deployment")["spec"]["template"]["spec"]["containers"][0].take()
}

/// Returns each value that a container sets for `--max-connections`, as a flag or as a variable.
fn connection_limits(container: &Value) -> Vec<usize> {
    let list = |name: &str| container[name].as_array().into_iter().flatten();
    let flags = list("args").filter_map(|arg| arg.as_str()?.strip_prefix("--max-connections="));
    let variables = list("env").filter(|variable| variable["name"] == "SANDGATE_MAX_CONNECTIONS");
    let values = flags.chain(variables.map(|variable| variable["value"].as_str().unwrap()));
    values.map(|value| value.parse().unwrap()).collect()
}

/// Connects twice as many clients as the connection limit allows, and stalls each in a 60 KB
/// request head. Without the connection limit, they would exceed the memory limit.
fn assert_stalled_clients_fit(container: &Value) {
    let limit = container["resources"]["limits"]["memory"].as_str().unwrap();
    let limit_kib = limit.strip_suffix("Mi").unwrap().parse::<u64>().unwrap() * 1024;
    let max_connections = connection_limits(container)[0];
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit }).unwrap();
    if !requires(
        "enough descriptors",
        hard_limit.is_none_or(|count| count > 3 * max_connections as u64),
    ) {
        return;
    }
    let flags = ["--max-connections", &max_connections.to_string(), "--sandbox", "job"];
    let proxy = Proxy::with_flags("allow: []", &flags);
    let head = format!("GET http://good.test/ HTTP/1.1\r\nX-Filler: {}", "a".repeat(60_000));
    let stall = |_| {
        let mut client = proxy.client();
        // The proxy may already have closed a connection that is over the limit.
        let _ = std::io::Write::write_all(client.0.get_mut(), head.as_bytes());
        client
    };
    let clients: Vec<_> = (0..2 * max_connections).map(stall).collect();
    // The proxy answers 400 to each client that it accepted, when the request head times out.
    let responses = clients.into_iter().map(|mut client| client.read_rest());
    assert!(
        responses.filter(|response| response.starts_with(b"HTTP/1.1 400")).count()
            >= max_connections
    );
    let peak_kib = proxy.memory_kib("VmHWM");
    eprintln!("{max_connections} stalled clients: {} MiB of {limit}", peak_kib / 1024);
    assert!(
        peak_kib < limit_kib,
        "{max_connections} clients took {peak_kib} KiB, and the limit is {limit}"
    );
}

#[test]
fn the_sidecars_connection_limit_fits_its_memory_limit() {
    let pod = of_kind(&documents(include_str!("../../deploy/sidecar/pod.yaml")), "Pod");
    assert_stalled_clients_fit(&pod["spec"]["initContainers"][1]);
}

#[test]
fn the_charts_connection_limit_fits_its_memory_limit() {
    if requires_program(&["helm", "version"]) {
        assert_stalled_clients_fit(&chart_container(""));
    }
}

#[test]
fn the_charts_connection_limit_is_derived_from_its_memory_limit_unless_it_is_set() {
    if !requires_program(&["helm", "version"]) {
        return;
    }
    for (settings, expected) in [
        ("--set resources.limits.memory=256Mi", &[1024][..]),
        ("--set resources.limits.memory=1Gi", &[5120]),
        ("--set resources.limits.memory=1.5G", &[7288]),
        ("--set resources.limits.memory=5e8", &[2201]),
        ("--set-json resources.limits.memory=536870912", &[2389]),
        ("--set resources.limits.memory=64Mi", &[170]),
        ("--set resources.limits.memory=64Gi", &[32768]),
        ("--set resources.limits=null", &[]),
        ("--set resources=null", &[]),
        ("--set-json maxConnections=1000000", &[1_000_000]),
        ("--set-string extraEnv[0].name=SANDGATE_MAX_CONNECTIONS,extraEnv[0].value=7", &[7]),
    ] {
        assert_eq!(connection_limits(&chart_container(settings)), expected, "{settings}");
    }
}
