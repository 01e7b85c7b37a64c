//! Runs a test on the node of a cluster from `.ci/cluster`, which has a real kubelet.

use std::io::Write;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::{env, fs};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::docker::{Cleanup, has_images};
use crate::support::netns::Netns;
use crate::support::origin::serve_http;
use crate::support::*;
use crate::{Daemon, ROOT, succeeds, until};

/// The address of the servers outside the cluster, and of every name in `NAMES`.
pub const ORIGIN: &str = "203.0.113.2";
pub const NAME_SERVER: &str = "203.0.113.53";
const NAMES: [&str; 5] = ["example.com", "good.test", "other.test", "bad.test", "git.test"];

pub const PROXY_REPOSITORY: &str = "images.test/sandgate";
pub const PROXY_IMAGE: &str = "images.test/sandgate:test";
/// The Dockerfile's `sandbox` image, changed to trust the certificate from `Cluster::certificate`.
pub const SANDBOX_IMAGE: &str = "images.test/sandbox:test";
/// `SANDBOX_IMAGE` with the proxy's user id as its default user.
pub const DEBUG_IMAGE: &str = "images.test/debug:test";
const PAUSE_IMAGE: &str = "images.test/pause:test";

/// The variable that names the folder from `save_images`. It is set only inside the cluster.
const INPUTS: &str = "TEST_CLUSTER_INPUTS";

pub struct Cluster {
    /// The server that answers `hello` on port 80 of `ORIGIN`.
    pub origin: Origin,
    folder: PathBuf,
    inputs: PathBuf,
    _name_server: Daemon,
}

impl Cluster {
    /// Starts a cluster, runs the calling test again inside it, and returns `None`. In that second
    /// run it returns the cluster.
    pub fn enter() -> Option<Self> {
        match env::var_os("TEST_CLUSTER").zip(env::var_os(INPUTS)) {
            Some((folder, inputs)) => Some(Self::start_servers(folder.into(), inputs.into())),
            None => {
                run_this_test_in_a_cluster();
                None
            }
        }
    }

    fn start_servers(folder: PathBuf, inputs: PathBuf) -> Self {
        let records = NAMES.map(|name| format!("--host-record={name},{ORIGIN}")).join(" ");
        let name_server = Daemon::start(
            &folder,
            &format!(
                "ip netns exec outside dnsmasq --no-daemon --conf-file=/dev/null --no-resolv
                 --no-hosts --local=/#/ --bind-interfaces --listen-address={NAME_SERVER} {records}"
            ),
        );
        until(&format!("dig +short +timeout=1 @{NAME_SERVER} good.test | grep -x {ORIGIN}"));
        let origin = Origin::on(listen_outside(80), "", |client| {
            serve_http(client.0.into_inner(), |_| ("200 OK".into(), "hello\n".into()));
        });
        Self { origin, folder, inputs, _name_server: name_server }
    }

    /// Returns the paths of a certificate for `example.com` and of its key.
    pub fn certificate(&self) -> (PathBuf, PathBuf) {
        (self.inputs.join("origin.crt"), self.inputs.join("origin.key"))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let script = "kubectl get pods --output wide
                kubectl get events --field-selector type=Warning
                for pod in $(kubectl get pods --output name); do
                    kubectl logs --all-containers --prefix --ignore-errors --tail 15 $pod
                done
                tail -n 5 kubelet.log";
            let _ = Command::new("sh").args(["-c", script]).current_dir(&self.folder).status();
        }
    }
}

fn run_this_test_in_a_cluster() {
    // One cluster keeps two cores busy.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let programs = [
        &["kubelet", "--version"][..],
        &["containerd", "--version"],
        &["dnsmasq", "--version"],
        &["helm", "version"],
    ];
    let can_run = programs.into_iter().all(requires_program)
        && requires("root", rustix::process::geteuid().is_root())
        && requires("cgroup v1", succeeds("test -d /sys/fs/cgroup/cpuset"))
        && has_images();
    if !can_run {
        return;
    }
    let _guard = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let inputs = save_images();
    let output = Command::new(format!("{ROOT}/.ci/cluster"))
        .arg(inputs.path().join("images.tar"))
        .arg(env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .env(INPUTS, inputs.path())
        .output()
        .unwrap();
    let text = text_of(&output);
    assert!(output.status.success() && text.contains("ok. 1 passed"), "{text}");
}

/// Returns a folder with `images.tar`, and the certificate that the sandbox's image trusts.
fn save_images() -> TempDir {
    let folder = TempDir::new().unwrap();
    let origin = rcgen::generate_simple_self_signed(["example.com".into()]).unwrap();
    fs::write(folder.path().join("origin.crt"), origin.cert.pem()).unwrap();
    fs::write(folder.path().join("origin.key"), origin.signing_key.serialize_pem()).unwrap();

    let images = [PROXY_IMAGE, SANDBOX_IMAGE, DEBUG_IMAGE, PAUSE_IMAGE].join(" ");
    let _images = Cleanup(format!("docker image rm {images}"));
    let [proxy, sandbox] = ["sandgate", "sandgate-sandbox"]
        .map(|image| shell(&format!("docker create {image} unused")).trim().to_owned());
    let _containers = Cleanup(format!("docker rm --volumes {proxy} {sandbox}"));
    shell(&format!(
        r#"cd {folder}
        docker tag sandgate {PROXY_IMAGE}
        docker commit --change 'ENTRYPOINT ["sleep"]' --change 'CMD ["infinity"]' {proxy} {PAUSE_IMAGE}
        chmod 644 origin.crt
        docker cp origin.crt {sandbox}:/etc/ssl/certs/ca-certificates.crt
        docker commit {sandbox} {SANDBOX_IMAGE}
        docker commit --change 'USER 65532' {sandbox} {DEBUG_IMAGE}
        docker save --output images.tar {images}"#,
        folder = folder.path().display()
    ));
    folder
}

/// Listens at `ORIGIN`, which is in a network namespace outside the node.
pub fn listen_outside(port: u16) -> TcpListener {
    Netns("outside").within(|| TcpListener::bind((ORIGIN, port)).unwrap())
}

#[track_caller]
pub fn apply(manifest: &Value) {
    let mut kubectl =
        Command::new("kubectl").args(["apply", "-f", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    kubectl.stdin.take().unwrap().write_all(manifest.to_string().as_bytes()).unwrap();
    assert!(kubectl.wait().unwrap().success(), "{manifest}");
}

#[track_caller]
pub fn get(arguments: &str) -> Value {
    shell(&format!("kubectl get --output json {arguments}")).parse().unwrap()
}

pub fn config_map(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})
}

/// Waits until a field of a pod's status, given as a JSONPath, has this value.
#[track_caller]
pub fn await_status(pod: &str, field: &str, value: &str) {
    until(&format!("kubectl get pod {pod} -o 'jsonpath={{.status.{field}}}' | grep -x {value}"));
}

#[track_caller]
pub fn await_running(pod: &str) {
    await_status(pod, "containerStatuses[0].started", "true");
}

/// Returns a command line that runs a script in a pod's container named `sandbox`.
pub fn in_sandbox(pod: &str, script: &str) -> String {
    format!("kubectl exec {pod} -c sandbox -- sh -ec '{}'", script.replace('\'', r"'\''"))
}

/// Asserts that a script runs in the sandbox and fails there. A kubectl error fails the test.
#[track_caller]
pub fn assert_fails_in(pod: &str, script: &str) {
    let output = shell(&in_sandbox(pod, &format!("if {script}; then :; else echo failed; fi")));
    assert!(output.ends_with("failed\n"), "{script}: {output}");
}

/// Returns a policy that allows these names at `ORIGIN`.
pub fn allowing_names(names: &[&str]) -> String {
    let rules: Vec<_> =
        names.iter().map(|name| json!({"host": name, "networks": ORIGIN})).collect();
    json!({"allow": rules}).to_string()
}
