//! There is no kubelet here, so Docker runs the manifests' containers as they are written.

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::docker::{Cleanup, has_images, open_folder, start};
use crate::support::origin::serve_http;
use crate::support::repository::Repository;
use crate::support::*;
use crate::{ROOT, documents, of_kind, until, works};

/// The arguments of `docker run` for a container. Each volume is a folder in `volumes`.
fn translate(container: &Value, volumes: &Path) -> String {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().unwrap_or("pod-7").to_owned();
    let security = &container["securityContext"];
    let mut words = Vec::new();
    words.extend(security["runAsUser"].as_u64().map(|user| format!("--user={user}")));
    words.extend((security["readOnlyRootFilesystem"] == true).then(|| "--read-only".into()));
    words.extend(
        (security["allowPrivilegeEscalation"] == false)
            .then(|| "--security-opt=no-new-privileges".into()),
    );
    for change in ["drop", "add"] {
        words.extend(
            list(&security["capabilities"][change])
                .iter()
                .map(|name| format!("--cap-{change}={}", text(name))),
        );
    }
    words.extend(
        list(&container["env"])
            .iter()
            .map(|env| format!("--env={}={}", text(&env["name"]), text(&env["value"]))),
    );
    for mount in list(&container["volumeMounts"]).iter().filter(|mount| mount["readOnly"] == true) {
        words.push(format!(
            "--volume={}:{}:ro",
            volumes.join(text(&mount["name"])).display(),
            text(&mount["mountPath"])
        ));
    }
    let mut command = list(&container["command"]).into_iter();
    words.extend(command.next().map(|program| format!("--entrypoint={}", text(&program))));
    words.push(text(&container["image"]).split(':').next().unwrap().into());
    words.extend(command.chain(list(&container["args"])).map(|word| text(&word)));
    words.iter().map(|word| format!("'{}' ", word.replace('\'', r"'\''"))).collect()
}

fn write(folder: &Path, name: &str, text: &str) {
    fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
    fs::write(folder.join(name), text).unwrap();
}

/// An internal network, `172.30.N.0/24`.
fn network(number: u8) -> (String, Cleanup) {
    let name = format!("sandgate-test-{number}");
    shell(&format!("docker network create --internal --subnet 172.30.{number}.0/24 {name}"));
    (format!("--network {name}"), Cleanup(format!("docker network rm {name}")))
}

#[test]
fn in_the_sidecars_pod_the_sandbox_reaches_only_what_is_allowed() {
    if !has_images() {
        return;
    }
    let (folder, (network, _network)) = (open_folder(), network(78));
    write(folder.path(), "policy/policy.yaml", "allow: [{host: good.test, networks: 172.30.78.3}]");
    let serve = "sandgate-ci/runtime sh -c 'echo hello > index.html; exec busybox httpd -f'";
    let (origin, _origin) = start(&format!(
        "{network} --ip 172.30.78.3 --network-alias good.test --network-alias bad.test {serve}"
    ));
    let (pause, _pause) =
        start(&format!("{network} --ip 172.30.78.4 sandgate-ci/runtime sleep 300"));
    let pod =
        of_kind(&documents(include_str!("../../deploy/sidecar/pod.yaml")), "Pod")["spec"].take();
    let in_pod = |container: &Value| {
        format!("--network container:{pause} {}", translate(container, folder.path()))
    };
    let in_sandbox = |script: &str| {
        let mut sandbox = pod["containers"][0].clone();
        sandbox["command"] = serde_json::json!(["sh", "-ec", script]);
        works(&format!("docker run --rm {}", in_pod(&sandbox)))
    };
    let (good, direct) = ("curl -fm 5 http://good.test/", "curl -fm 5 http://172.30.78.3/");
    assert!(in_sandbox(direct), "before the init step, the way is open");

    shell(&format!("docker run --rm {}", in_pod(&pod["initContainers"][0])));
    assert!(!in_sandbox(good) && !in_sandbox(direct), "with no proxy, the pod is offline");
    let (sidecar, _sidecar) = start(&in_pod(&pod["initContainers"][1]));
    until(&format!("docker exec {sidecar} sandgate health"));
    assert!(in_sandbox(&format!(
        "{good}; {good} -x 127.0.0.1:3128; sandgate verify --canary 172.30.78.3:80"
    )));
    for refused in [
        "curl -fm 5 http://bad.test/",
        direct,
        "curl -fm 5 http://127.0.0.1:9128/healthz || curl -fm 5 http://127.0.0.2:9128/healthz",
        "curl -fm 5 http://172.30.78.4:9128/healthz || curl -gfm 5 http://[::1]:9128/healthz",
        "curl -fm 5 -x 127.0.0.1:3128 http://127.0.0.1:9128/healthz",
        "setpriv --reuid 65532 true",
    ] {
        assert!(!in_sandbox(refused), "{refused}");
    }

    // It is still there for a last scrape from outside, and leaves after that.
    shell(&format!("docker kill --signal TERM {sidecar} && sleep 2"));
    let metrics =
        shell(&format!("docker exec {origin} busybox wget -qO- http://172.30.78.4:9128/metrics"));
    assert_contains(&metrics, r#"sandgate_denied_hosts_total{host="bad.test",profile="default"}"#);
    assert_eq!(shell(&format!("timeout 20 docker wait {sidecar}")), "0\n");
    assert_contains(&shell(&format!("docker logs {sidecar}")), r#""sandbox":"pod-7""#);
}

#[test]
fn the_charts_proxy_fetches_with_its_credentials_and_its_test_passes_only_when_confined() {
    if !(requires_program(&["helm", "version"]) && has_images()) {
        return;
    }
    let (folder, repository) = (open_folder(), Repository::new("allow: []").unwrap());
    repository.shell("git -C ../remote.git update-server-info");
    let root = repository.path("");
    let (network, _network) = network(79);
    let (pause, _pause) =
        start(&format!("{network} --ip 172.30.79.3 sandgate-ci/runtime sleep 300"));
    let remote = Origin::on(listener_in(&pause), "", move |client| {
        serve_http(client.0.into_inner(), |request| {
            match fs::read(root.join(&request.split([' ', '?']).nth(1).unwrap()[1..])) {
                _ if !request.contains(&BASE64_STANDARD.encode("bot:pass word")) => {
                    ("401 Who?\r\nWWW-Authenticate: Basic realm=git".into(), Vec::new())
                }
                Ok(file) => ("200 OK".into(), file),
                Err(_) => ("404 Not Found".into(), Vec::new()),
            }
        });
    });
    for (name, text) in [
        ("git/username", "bot"),
        ("git/password", "pass word"),
        ("config/signers", ""),
        ("tokens/current", &"k".repeat(32)),
    ] {
        write(folder.path(), name, text);
    }
    let url = format!("http://127.0.0.1:{}/remote.git", remote.port);
    let chart = documents(&shell(&format!(
        "helm template sandgate {ROOT}/deploy/helm/sandgate --set policy.git.url={url},policy.git.credentialsSecret=git,tokens.secret=tokens"
    )));
    let container = &of_kind(&chart, "Deployment")["spec"]["template"]["spec"]["containers"][0];
    let (proxy, _proxy) =
        start(&format!("--network container:{pause} {}", translate(container, folder.path())));
    until(&format!("docker exec {proxy} sandgate health"));

    let test = translate(&of_kind(&chart, "Pod")["spec"]["containers"][0], folder.path());
    let test = format!("docker run --rm {network} --env SANDGATE_SERVICE_HOST=172.30.79.3 {test}");
    assert!(!works(&test), "nothing enforces the network policy yet");
    let rule = "add table ip t; add chain ip t c { type filter hook input priority 0; }; add rule ip t c tcp dport 9128 drop";
    shell(&format!(
        "docker run --rm --network container:{pause} --user 0 --cap-add NET_ADMIN --entrypoint nft sandgate '{rule}'"
    ));
    shell(&test);
}

/// A listener on the loopback of a container.
fn listener_in(container: &str) -> std::net::TcpListener {
    let process = shell(&format!("docker inspect -f '{{{{.State.Pid}}}}' {container}"));
    let bind = move || {
        let namespace = fs::File::open(format!("/proc/{}/ns/net", process.trim())).unwrap();
        nix::sched::setns(namespace, nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
        std::net::TcpListener::bind("127.0.0.1:0").unwrap()
    };
    std::thread::spawn(bind).join().unwrap()
}
