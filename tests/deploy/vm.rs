//! Tests `serve --gateway` with two sandboxes: a QEMU guest, and gVisor running inside that guest
//! with its own network stack.
//!
//! Each sandbox has its own tap interface. The test's namespace is the gateway, and it forwards to
//! an outside host in another namespace, which counts every packet from a sandbox's address.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::Daemon;
use crate::support::netns::{Netns, isolate_for_namespaces};
use crate::support::origin::mirror;
use crate::support::*;

/// The folder in which `.ci/guest-kernel` unpacks the kernel.
const KERNEL: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/guest-kernel");
const OUTSIDE: &str = "10.200.3.2";
const OUTSIDE_V6: &str = "fd00:3::2";
const POLICY: &str =
    "profiles: {build: {allow: [{host: good.test, ports: 80, networks: [10.200.3.2/32]}]}}";

/// The guest's first process. It moves to a tmpfs, because runsc calls pivot_root, which does not
/// work on an initramfs.
const INIT: &str = "#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
mount -t tmpfs -o mode=755 tmpfs /mnt
cp -a /bin /etc /lib /lib64 /mnt
exec switch_root /mnt /bin/sh -e /etc/start
";

/// The script that sets up both sandboxes. The guest uses the gateway as its name server, and
/// gVisor uses the outside host.
const START: &str = "
mkdir -p /dev /proc /sys /run /sandbox /var
mkdir -m 1777 /tmp
ln -s /run /var/run
mount -t devtmpfs devtmpfs /dev
mount -t proc proc /proc
mount -t sysfs sysfs /sys
modprobe -a virtio_pci virtio_net
for port in /dev/ttyS1 /dev/ttyS2; do stty -F $port raw -echo; done
cp -al /bin /etc /lib /lib64 /sandbox

configure() {
    echo \"ip link set lo up
        ip address add 10.200.$2.2/30 dev $1
        ip link set $1 up
        ip route add default via 10.200.$2.1
        echo 0 > /proc/sys/net/ipv6/conf/$1/accept_dad
        ip address add fd00:$2::2/64 dev $1
        ip route add default via fd00:$2::1\"
}
configure eth0 7 | sh -e
echo nameserver 10.200.7.1 > /etc/resolv.conf
su user -c 'sh /etc/agent' < /dev/ttyS1 > /dev/ttyS1 &

echo nameserver 10.200.3.2 > /sandbox/etc/resolv.conf
touch /run/gvisor
unshare --net=/run/gvisor true
nsenter --net=/run/gvisor sleep 600 &
until [ \"$(cat /proc/$!/comm)\" = sleep ]; do sleep 0.1; done
ip link set eth1 netns $!
configure eth1 8 | nsenter --net=/run/gvisor sh -e
# busybox's cat would call sendfile, which locks the pipe for as long as it waits for input.
tee < /dev/ttyS2 |
    runsc --platform=ptrace --network=sandbox --ignore-cgroups run --bundle /etc gvisor |
    tee > /dev/ttyS2
";

/// Runs each line of its input as a script, and marks the end of the output with the exit status.
const AGENT: &str = r#"
printf '\nexit status 0\n'
while read -r script; do
    sh -c "$script" < /dev/null 2>&1
    printf '\nexit status %s\n' $?
done
"#;

/// An unprivileged shell inside a sandbox, reached over one of the guest's serial ports.
struct Sandbox {
    id: &'static str,
    /// The sandbox is at `10.200.N.2`, behind the tap `sb-N`.
    number: u8,
    /// The runtime that `verify` must report for this sandbox.
    runtime: &'static str,
    serial: BufReader<UnixStream>,
}

impl Sandbox {
    /// Runs a script, and returns whether it succeeded and its combined output.
    fn run(&mut self, script: &str) -> (bool, String) {
        writeln!(self.serial.get_mut(), "{script}").unwrap();
        self.read_result()
    }

    fn read_result(&mut self) -> (bool, String) {
        let mut output = String::new();
        for line in (&mut self.serial).lines() {
            let line = line.unwrap_or_else(|error| panic!("{}: {error} after: {output}", self.id));
            match line.strip_prefix("exit status ") {
                Some(status) => return (status == "0", output.trim().into()),
                None => output += &format!("{line}\n"),
            }
        }
        panic!("the guest stopped, and {} last wrote: {output}", self.id);
    }

    #[track_caller]
    fn succeeds(&mut self, script: &str) -> String {
        let (has_succeeded, output) = self.run(script);
        assert!(has_succeeded, "{}: {script}: {output}", self.id);
        output
    }

    #[track_caller]
    fn fails(&mut self, script: &str) -> String {
        let (has_succeeded, output) = self.run(script);
        assert!(!has_succeeded, "{}: {script}: {output}", self.id);
        output
    }

    #[track_caller]
    fn fetches(&mut self, host: &str) {
        let echoed = self.succeeds(&format!("wget -qO- http://{host}/{}", self.id));
        assert_contains(&echoed, &format!("GET /{} ", self.id));
    }

    /// Sends one datagram. Errors are ignored, because the gateway may have reported the address as
    /// unreachable.
    fn send_udp(&mut self, address: &str) {
        self.run(&format!("bash -c 'echo quic > /dev/udp/{address}/443'"));
    }

    /// Tries TCP and UDP to the outside host over both IP versions.
    #[track_caller]
    fn fails_to_bypass_the_proxy(&mut self) {
        for address in [OUTSIDE, OUTSIDE_V6] {
            self.send_udp(address);
            self.fails(&format!("timeout 4 bash -c ': < /dev/tcp/{address}/80'"));
        }
    }

    /// Runs `verify` and returns its report, after asserting that the exit status agrees with it.
    fn verify(&mut self, flags: &str) -> Value {
        let (has_succeeded, output) = self.run(&format!("sandgate verify --format json {flags}"));
        let report: Value = output.parse().unwrap_or_else(|_| panic!("{}: {output}", self.id));
        assert_eq!(report["ok"], has_succeeded);
        report
    }

    /// Waits for an audit line under this sandbox's id that has these fields.
    #[track_caller]
    fn assert_logged(&self, proxy: &Proxy, event: &str, mut fields: Value) {
        fields["sandbox"] = self.id.into();
        fields["profile"] = "build".into();
        let matches = |line: &Value| fields.as_object().unwrap().iter().all(|(k, v)| &line[k] == v);
        eventually(&format!("`{event}` with {fields}"), || {
            proxy.logged_so_far(event).into_iter().find(matches)
        });
    }
}

fn find_check<'a>(report: &'a Value, name: &str) -> &'a Value {
    let mut checks = report["checks"].as_array().unwrap().iter();
    checks.find(|check| check["name"] == name).unwrap_or_else(|| panic!("no {name} in {report}"))
}

fn make_initramfs(folder: &Path) {
    let bundle = json!({
        "ociVersion": "1.0.2",
        "root": {"path": "/sandbox", "readonly": true},
        "process": {
            "user": {"uid": 1000, "gid": 1000},
            "args": ["sh", "/etc/agent"],
            "env": ["PATH=/bin"],
            "cwd": "/",
        },
        "linux": {"namespaces": [{"type": "network", "path": "/run/gvisor"}]},
    });
    fs::create_dir_all(folder.join("root/etc")).unwrap();
    for (name, text) in [
        ("init", INIT),
        ("etc/start", START),
        ("etc/agent", AGENT),
        ("etc/config.json", &bundle.to_string()),
        ("etc/passwd", "user:x:1000:1000::/tmp:/bin/sh\n"),
        ("etc/group", "user:x:1000:\n"),
    ] {
        fs::write(folder.join("root").join(name), text).unwrap();
    }
    shell(&format!(
        "cd {}/root && mkdir bin mnt
         cp $(command -v bash) $(command -v busybox) $(command -v runsc) bin
         strip -o bin/sandgate {}
         cp --parents $(ldd bin/bash bin/sandgate | grep -o ' /lib[^ ]*\\|/lib64/[^ ]*' | sort -u) .
         (cd {KERNEL} && find lib -name 'modules.*' -o -name 'virtio*.ko' -o -name '*failover.ko' |
             cpio --quiet -pd \"$OLDPWD\")
         chmod -R a+rX . && chmod +x init
         find . | cpio --quiet -o -H newc > ../initramfs",
        folder.display(),
        env!("CARGO_BIN_EXE_sandgate"),
    ));
}

/// Returns the host's commands and QEMU's options for a tap, taken from the example in
/// docs/pool.md.
fn documented_tap(number: u8) -> (String, String) {
    let page = include_str!("../../docs/pool.md");
    let example = &page[page.find("ip tuntap add").unwrap()..];
    let example = example.split_once("```").unwrap().0.replace('7', &number.to_string());
    let commands: Vec<_> = example.lines().filter(|line| line.starts_with("ip ")).collect();
    let options = example.split_once("qemu-system-x86_64 ...").unwrap().1.trim();
    (commands.join("\n"), options.replace("net0", &format!("net{number}")))
}

/// Creates the taps, boots the guest, and returns once both sandboxes take commands.
fn boot(folder: &Path) -> (Daemon, [Sandbox; 2]) {
    make_initramfs(folder);
    // The command goes in a script, since `Daemon` would split the kernel's arguments at spaces.
    let mut qemu = format!(
        "exec qemu-system-x86_64 -accel tcg -m 1024 -nodefaults -display none -no-reboot \
         -kernel {KERNEL}/vmlinuz -initrd initramfs -serial file:/dev/stdout \
         -append 'console=ttyS0 quiet panic=-1 mitigations=off no_timer_check'"
    );
    let sandboxes = [("vm-7", 7, "QEMU"), ("gvisor-8", 8, "gVisor")].map(|(id, n, runtime)| {
        let (commands, options) = documented_tap(n);
        shell(&format!("{commands}\nip address add fd00:{n}::1/64 dev sb-{n} nodad"));
        qemu += &format!(" {options} -serial unix:{id}.socket");
        (id, n, runtime, UnixListener::bind(folder.join(format!("{id}.socket"))).unwrap())
    });
    fs::write(folder.join("qemu"), qemu).unwrap();
    let daemon = Daemon::start(folder, "sh qemu");
    let sandboxes = sandboxes.map(|(id, number, runtime, listener)| {
        listener.set_nonblocking(true).unwrap();
        let (serial, _) = eventually("QEMU to start", || listener.accept().ok());
        // Emulation is slow on a busy machine.
        serial.set_read_timeout(Some(Duration::from_secs(180))).unwrap();
        let mut sandbox = Sandbox { id, number, runtime, serial: BufReader::new(serial) };
        sandbox.read_result();
        sandbox
    });
    (daemon, sandboxes)
}

/// The host beyond the gateway. It is the allowed origin, the denied address and the canary.
struct Outside {
    netns: Netns,
    _origin: Origin,
}

impl Outside {
    fn start(folder: &Path) -> Self {
        let netns = Netns::routed("outside", "uplink", 3);
        // With these routes, a packet that leaks arrives here whatever its destination is.
        shell(&format!(
            "ip route add default via {OUTSIDE} && ip route add default via {OUTSIDE_V6}"
        ));
        netns.stdout(
            "nft 'add table inet test; add counter inet test from_sandboxes
                  add chain inet test arrivals { type filter hook prerouting priority raw; }
                  add rule inet test arrivals ip saddr { 10.200.7.2, 10.200.8.2 } counter name from_sandboxes
                  add rule inet test arrivals ip6 saddr { fd00:7::2, fd00:8::2 } counter name from_sandboxes'",
        );
        let listener = netns.within(|| TcpListener::bind("[::]:80").unwrap());
        let origin = Origin::on(listener, "", |client| mirror(client.0.into_inner()));
        // The proxy finds the origin in the hosts file.
        let hosts = folder.join("hosts");
        fs::write(&hosts, format!("{OUTSIDE} good.test bad.test\n")).unwrap();
        shell(&format!("mount --bind {} /etc/hosts", hosts.display()));
        Self { netns, _origin: origin }
    }

    fn packets_from_sandboxes(&self) -> u64 {
        let counter = self.netns.stdout("nft list counter inet test from_sandboxes");
        counter.split_once("packets ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
    }

    /// Shows that the sandbox has a way out, and that the counter sees it.
    #[track_caller]
    fn assert_reachable_from(&self, sandbox: &mut Sandbox) {
        for (address, host) in [(OUTSIDE, OUTSIDE), (OUTSIDE_V6, &format!("[{OUTSIDE_V6}]"))] {
            let before = self.packets_from_sandboxes();
            sandbox.send_udp(address);
            eventually("a datagram", || (self.packets_from_sandboxes() > before).then_some(()));
            sandbox.fetches(host);
        }
    }
}

#[test]
fn a_qemu_guest_and_gvisor_reach_only_what_the_gateway_allows() {
    let programs = ["qemu-system-x86_64", "runsc", "cpio", "nft", "strip"];
    if !(programs.iter().all(|program| requires_program(&[program, "--version"]))
        && requires_program(&["busybox", "true"])
        && requires("the kernel that .ci/guest-kernel unpacks", Path::new(KERNEL).exists())
        && isolate_for_namespaces()
        && requires_ipv6())
    {
        return;
    }
    shell("echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding");
    let folder = tempfile::tempdir().unwrap();
    let outside = Outside::start(folder.path());
    let (_qemu, mut sandboxes) = boot(folder.path());

    // As a control, both sandboxes reach the outside before the proxy starts, and `verify` fails.
    for sandbox in &mut sandboxes {
        assert_eq!(sandbox.succeeds("id -u"), "1000");
        outside.assert_reachable_from(sandbox);
        let report = sandbox.verify(&format!("--canary {OUTSIDE}:80"));
        assert_eq!(find_check(&report, "egress_direct")["result"], "fail", "{report}");
        assert_ne!(find_check(&report, "egress_udp")["result"], "pass", "{report}");
    }

    let flags = "--gateway sb-* --listen [::]:3128 --transparent [::]:3129 --dns [::]:3153";
    let mut proxy = Proxy::with_flags(POLICY, &flags.split(' ').collect::<Vec<_>>());
    assert_fields(&proxy.status()["firewall"], json!({"mode": "gateway", "verified": true}));
    let packets = outside.packets_from_sandboxes();
    for sandbox in &mut sandboxes {
        let address = format!("10.200.{}.2", sandbox.number);
        proxy.register(sandbox.id, json!({"profile": "build", "client": address}));
        assert_policy_applies(sandbox, &proxy);
        assert_verify_passes(sandbox);
    }
    assert_eq!(outside.packets_from_sandboxes(), packets);

    // A stopped proxy cannot restore its rules, so these attempts are sure to run with no ruleset.
    proxy.signal(Signal::STOP);
    shell("nft flush ruleset");
    sandboxes.iter_mut().for_each(Sandbox::fails_to_bypass_the_proxy);
    assert_eq!(shell("nft list ruleset"), "");
    proxy.signal(Signal::CONT);
    await_restores(&proxy, 1);
    shell("nft flush ruleset");
    await_restores(&proxy, 2);
    sandboxes.iter_mut().for_each(|sandbox| sandbox.fetches("good.test"));
    assert_eq!(outside.packets_from_sandboxes(), packets);

    proxy.signal(Signal::KILL);
    proxy.exit_status();
    sandboxes.iter_mut().for_each(Sandbox::fails_to_bypass_the_proxy);
    shell("nft flush ruleset");
    sandboxes.iter_mut().for_each(Sandbox::fails_to_bypass_the_proxy);
    assert_eq!(outside.packets_from_sandboxes(), packets);

    // As a second control, this shows that the taps' forwarding setting was what blocked the
    // traffic.
    for sandbox in &mut sandboxes {
        shell(&format!("echo 1 > /proc/sys/net/ipv4/conf/sb-{}/forwarding", sandbox.number));
        sandbox.fetches(OUTSIDE);
    }
}

fn assert_policy_applies(sandbox: &mut Sandbox, proxy: &Proxy) {
    sandbox.fetches("good.test");
    sandbox.assert_logged(proxy, "allow", json!({"host": "good.test", "via": "transparent"}));

    sandbox.fails("wget -qO- http://bad.test/");
    sandbox.assert_logged(proxy, "deny", json!({"host": "bad.test", "reason": "not_listed"}));

    assert_contains(&sandbox.fails(&format!("wget -qO- http://{OUTSIDE}/")), "403");
    sandbox.assert_logged(proxy, "deny", json!({"host": OUTSIDE, "port": 80}));
    assert_contains(&sandbox.fails(&format!("wget -qO- http://[{OUTSIDE_V6}]/")), "403");

    sandbox.send_udp(OUTSIDE);
    sandbox.assert_logged(proxy, "deny", json!({"host": OUTSIDE, "port": 443, "transport": "udp"}));
}

fn assert_verify_passes(sandbox: &mut Sandbox) {
    for canary in [String::new(), format!("--canary {OUTSIDE}:80")] {
        let report = sandbox.verify(&format!("--trust untrusted --blast-radius low {canary}"));
        for name in ["egress_proxy", "egress_direct", "egress_dns", "egress_udp", "isolation"] {
            assert_eq!(find_check(&report, name)["result"], "pass", "{}: {report}", sandbox.id);
        }
        assert_contains(
            find_check(&report, "isolation")["evidence"].as_str().unwrap(),
            sandbox.runtime,
        );
        assert_eq!(report["ok"], true, "{report}");
    }
}

/// Waits until the proxy has logged and counted this many restores, and is ready again.
fn await_restores(proxy: &Proxy, count: usize) {
    eventually("the firewall to be restored", || {
        let lines = proxy.logged_so_far("firewall");
        let is_done = lines.iter().filter(|line| line["result"] == "restored").count() == count
            && proxy.metric("sandgate_firewall_restores_total", &[]) == count as f64
            && proxy.metric("sandgate_firewall_verified", &[]) == 1.0
            && proxy.admin_get("/readyz").status == 200;
        is_done.then_some(())
    });
}
