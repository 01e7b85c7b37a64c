//! Runs the unit and the drop-ins from `deploy/systemd` under a real systemd, in a container.

mod package;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::netns::{Netns, isolate_for_namespaces};
use crate::support::*;
use crate::{Daemon, ROOT, until};

const BINARY: &str = env!("CARGO_BIN_EXE_sandgate");

/// Starts systemd on a throwaway overlay of this machine's root. It sees none of the machine's
/// units, devices or cgroups, and the kernel's settings are read-only.
const BOOT: &str = r#"
mkdir layers root
mount -t tmpfs tmpfs layers
mkdir layers/upper layers/work
mount -t overlay overlay -o lowerdir=/,upperdir=layers/upper,workdir=layers/work root
cd root
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
for folder in dev run tmp var/log; do mount -t tmpfs -o mode=755 tmpfs $folder; done
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev
mkdir dev/pts dev/shm
mount -t devpts -o newinstance devpts dev/pts
ln -s pts/ptmx dev/ptmx
cp -r ../files/. .

units=etc/systemd/system
rm -rf $units && mkdir $units
cp lib/systemd/system/systemd-journald.service lib/systemd/system/systemd-journald.socket \
    lib/systemd/system/nftables.service $units
for target in sysinit basic; do echo '[Unit]' > $units/$target.target; done
printf '[Unit]\nWants=systemd-journald.service\n' > $units/default.target
rm -rf lib/systemd/system-generators
echo 0123456789abcdef0123456789abcdef > etc/container-id

pivot_root . mnt
umount -l /mnt
mount --make-rshared /
exec setpriv --bounding-set -sys_module,-sys_time,-sys_boot,-sys_rawio \
    env -i container=test SYSTEMD_UNIT_PATH=/$units /lib/systemd/systemd
"#;

/// A container that shares the test's network, with sandgate installed as the docs say.
struct Container {
    init_pid: u32,
    cgroup: PathBuf,
    origin: Origin,
    _daemon: Daemon,
    _folder: TempDir,
}

impl Container {
    /// Boots the container and installs the unit with these drop-ins. `settings` are extra lines
    /// for `/etc/sandgate/environment`. Returns `None` if the test must be skipped.
    fn boot(drop_ins: &[&str], settings: &str) -> Option<Self> {
        let mount = Command::new("findmnt").args(["-fno", "TARGET", "-t", "cgroup2"]).output();
        let mount = mount.map(|output| text_of(&output)).unwrap_or_default();
        if !(requires_program(&["systemctl", "--version"])
            && requires_program(&["nft", "--version"])
            && requires("cgroup v2", !mount.is_empty())
            && isolate_for_namespaces())
        {
            return None;
        }
        let folder = TempDir::new().unwrap();
        let origin = Origin::mirror();
        let dns = NameServer::start();
        let path = folder.path().display();
        let resolver = dns.address;
        let policy = policy_allowing(origin.port, "http");
        shell(&format!(
            "umask 022 && mkdir {path}/files && cd {path}/files
             mkdir -p etc/sandgate etc/systemd root
             install -D -t usr/local/bin {BINARY}
             cp -r {ROOT}/deploy/systemd root/deploy
             echo \"{policy}\" > etc/sandgate/policy.yaml
             echo the-admin-token > root/admin.token && chmod 600 root/admin.token
             echo 'nameserver 192.0.2.53' > etc/resolv.conf
             printf '[Journal]\nRateLimitBurst=50\nReadKMsg=no\nAudit=\n' > etc/systemd/journald.conf
             echo 'SANDGATE_POLICY=/etc/sandgate/policy.yaml
SANDGATE_RESOLVER={resolver}
SANDGATE_ADMIN_TOKEN_FILE=/run/credentials/sandgate.service/admin.token
{settings}' > etc/sandgate/environment"
        ));

        let own_cgroup = shell("sed -n 's/^0:://p' /proc/self/cgroup");
        let cgroup = PathBuf::from(format!("{}{}", mount.trim(), own_cgroup.trim()))
            .join(format!("sandgate-test{}", folder.path().file_name().unwrap().display()));
        fs::create_dir(&cgroup).unwrap();
        fs::write(folder.path().join("boot"), BOOT).unwrap();
        let start = format!(
            "echo $$ > {}/cgroup.procs
             exec unshare --cgroup --ipc --mount --pid --uts --kill-child sh -e boot",
            cgroup.display()
        );
        fs::write(folder.path().join("start"), start).unwrap();
        let daemon = Daemon::start(folder.path(), "sh -e start");
        let init_pid = eventually("the container's first process", || {
            let children = format!("/proc/{0}/task/{0}/children", daemon.child.id());
            fs::read_to_string(children).ok()?.trim().parse().ok()
        });
        let container = Self { init_pid, cgroup, origin, _daemon: daemon, _folder: folder };
        // Until systemd runs, the container's root may still be this machine's.
        until(&format!("grep -x systemd /proc/{init_pid}/comm"));
        until(&format!("nsenter -t {init_pid} -m -p systemctl is-active systemd-journald"));

        container.run(
            "cd /etc/systemd/system && mkdir sandgate.service.d
             install -m 644 /root/deploy/sandgate.service .
             printf '[Service]\nLoadCredential=admin.token:/root/admin.token\n' \
                 > sandgate.service.d/token.conf",
        );
        for name in drop_ins {
            container.run(&format!(
                "install -m 644 /root/deploy/{name} /etc/systemd/system/sandgate.service.d/"
            ));
        }
        container.run("systemctl daemon-reload");
        Some(container)
    }

    fn command(&self, script: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["-t", &self.init_pid.to_string(), "-m", "-p", "-C", "sh", "-ec", script]);
        command.env_clear().env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin");
        command.env("SANDGATE_ADMIN_TOKEN_FILE", "/root/admin.token");
        command
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        let output = self.command(script).output().unwrap();
        assert!(output.status.success(), "{script}: {}", text_of(&output));
        text_of(&output)
    }

    /// Returns the audit lines in the journal that have this event.
    fn logged(&self, event: &str) -> Vec<Value> {
        audit_lines_of(&self.run("journalctl -u sandgate -o cat | sed -n '/^{/p'"), event)
    }

    /// Returns the proxy's effective capabilities, and asserts that it is not root and has a
    /// seccomp filter.
    fn capabilities(&self) -> u64 {
        let status = self.run("cat /proc/$(systemctl show -P MainPID sandgate)/status");
        let field = |name| status.split_once(name).unwrap().1.split_whitespace().next().unwrap();
        assert_ne!(field("\nUid:"), "0");
        assert_eq!(field("\nSeccomp:"), "2");
        u64::from_str_radix(field("\nCapEff:"), 16).unwrap()
    }

    fn allowed_url(&self) -> String {
        format!("http://{}/", self.origin.target())
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let journal = self.command("journalctl -n 30 -o cat").output();
            eprintln!("{}", journal.map(|output| text_of(&output)).unwrap_or_default());
        }
        // Killing init makes the kernel kill the container's other processes. That takes a moment,
        // so removing the cgroup is retried.
        crate::succeeds(&format!(
            "kill -KILL {} || true
             for attempt in $(seq 50); do find {} -depth -type d -delete && break; sleep 0.2; done",
            self.init_pid,
            self.cgroup.display()
        ));
    }
}

impl Container {
    /// Installs a new copy of the binary, and upgrades with the documented command.
    #[track_caller]
    fn upgrade(&self) {
        let main_pid = || self.run("systemctl show -P MainPID sandgate");
        let (before, upgrades) = (main_pid(), self.logged("upgrade").len());
        self.run(&format!("cd /usr/local/bin && cp sandgate new && mv new sandgate && {UPGRADE}"));
        let line = eventually("the upgrade", || self.logged("upgrade").get(upgrades).cloned());
        assert_eq!(line["result"], "completed", "{line}");
        eventually("the new main process", || (main_pid() != before).then_some(()));
        assert_eq!(main_pid().trim(), line["successor"].to_string());
    }
}

const UPGRADE: &str = "systemctl kill --kill-who=main --signal=USR2 sandgate";

const NET_ADMIN: u64 = 1 << 12;
const SYS_PTRACE: u64 = 1 << 19;
const SYS_ADMIN: u64 = 1 << 21;

#[test]
fn the_unit_is_valid_and_hardened() {
    if !(requires_program(&["systemd-analyze", "--version"]) && isolate()) {
        return;
    }
    let units = tempfile::tempdir().unwrap();
    let units = units.path().display();
    shell(&format!(
        "mount -t tmpfs tmpfs /usr/local/bin && ln -s {BINARY} /usr/local/bin
         cp {ROOT}/deploy/systemd/sandgate.service {units}
         systemd-analyze security --offline=true --threshold=15 {units}/sandgate.service"
    ));
    // `systemd-analyze verify` exits with 0 even for an unknown key, so its output must be empty.
    let verify = format!("systemd-analyze verify --man=no {units}/sandgate.service 2>&1");
    assert_eq!(shell(&verify), "");
    shell(&format!("install -D -m 644 -t {units}/sandgate.service.d {ROOT}/deploy/systemd/*.conf"));
    assert_eq!(shell(&verify), "");
}

#[test]
fn the_unit_serves_reloads_and_logs_every_denial_in_a_burst() {
    let Some(container) = Container::boot(&[], "") else { return };
    container.run("systemctl start sandgate");
    assert_eq!(container.capabilities(), 0);
    container.run(&format!("curl -fsS -x 127.0.0.1:3128 {}", container.allowed_url()));

    // This journald's own limit is at most a few hundred lines in 30 seconds.
    container.run("curl -sS -x 127.0.0.1:3128 'http://bad.test/[1-2000]'");
    eventually("every denial in the journal", || {
        (container.logged("deny").len() == 2000).then_some(())
    });

    // A minimal system has no procps, which provides this program.
    container.run("rm /bin/kill");
    container.run("echo 'allow: []' > /etc/sandgate/policy.yaml && systemctl reload sandgate");
    eventually("the new policy", || (container.logged("policy").len() >= 2).then_some(()));
    let denial = container.run(&format!("curl -sS -x 127.0.0.1:3128 {}", container.allowed_url()));
    assert_contains(&denial, "Egress denied");
    assert_eq!(
        container.run("systemctl stop sandgate; systemctl show -P Result sandgate"),
        "success\n"
    );
}

#[test]
fn the_unit_upgrades_and_then_still_reloads_stops_and_restarts_after_a_crash() {
    let Some(container) = Container::boot(&[], "SANDGATE_DRAIN=3s") else { return };
    for page in ["docs/deploy/systemd.md", "deploy/systemd/sandgate.service"] {
        assert_contains(&fs::read_to_string(format!("{ROOT}/{page}")).unwrap(), UPGRADE);
    }
    let show =
        |name| container.run(&format!("systemctl show -P {name} sandgate")).trim().to_owned();
    let proxy = "127.0.0.1:3128".parse().unwrap();
    let request = format!("GET / HTTP/1.1\r\nHost: {}\r\n\r\n", container.origin.target());
    container.run("systemctl start sandgate");
    let mut client = Client::to(proxy).tunnel(&container.origin.target());
    let _idle = Client::to(proxy);
    container.upgrade();

    container.run(&format!(
        "cd /usr/local/bin && mv sandgate good && cp /bin/false sandgate && {UPGRADE}"
    ));
    eventually("the failure", || show("StatusText").contains("carries on").then_some(()));
    container.run("mv /usr/local/bin/good /usr/local/bin/sandgate");
    eventually("its line", || (container.logged("upgrade").len() == 2).then_some(()));
    container.upgrade();
    assert_eq!(container.capabilities(), 0);
    assert_eq!(client.send(&request).response().status, 200);
    container.run("systemctl reload sandgate");
    assert_eq!([show("ActiveState"), show("NRestarts"), show("StatusText")], ["active", "0", ""]);

    // A stop lets the oldest process's request finish, and does not kill it.
    let mut slow = Client::to(proxy);
    slow.send(format!("POST {} HTTP/1.1\r\nContent-Length: 2\r\n\r\nx", container.allowed_url()));
    container.upgrade();
    container.run("systemctl stop --no-block sandgate && sleep 1");
    assert_eq!(slow.send("y").response().status, 200);
    container.run("systemctl stop sandgate");
    assert_eq!(show("Result"), "success");

    container.run("systemctl start sandgate");
    let _idle = Client::to(proxy);
    container.upgrade();
    container.run("systemctl kill --kill-who=main --signal=KILL sandgate");
    eventually("a restart", || {
        (show("NRestarts") == "1" && show("SubState") == "running").then_some(())
    });
}

#[test]
fn the_attach_drop_in_lets_the_proxy_attach_namespaces() {
    let Some(container) = Container::boot(&["attach.conf"], "") else { return };
    container.run("systemctl start sandgate");
    assert_eq!(container.capabilities(), NET_ADMIN | SYS_ADMIN | SYS_PTRACE);
    let fetch = format!("curl -fsS -m 20 {}", container.allowed_url());
    container.run(&format!(
        "ip netns add named
         sandgate sandbox add named --profile default --netns named
         ip netns exec named {fetch}

         unshare --net --setuid 1000 --setgid 1000 sleep 600 >/dev/null 2>&1 &
         timeout 20 sh -c \"until grep -x sleep /proc/$!/comm; do sleep 0.1; done\"
         sandgate sandbox add of-a-user --profile default --netns /proc/$!/ns/net
         nsenter -t $! -n {fetch}"
    ));
    container.upgrade();
    assert_eq!(container.capabilities(), NET_ADMIN | SYS_ADMIN | SYS_PTRACE);
    container.run(&format!(
        "ip netns exec named {fetch}
         systemctl restart sandgate
         ip netns exec named {fetch}"
    ));
}

#[test]
fn the_gateway_drop_in_lets_the_proxy_install_and_restore_its_firewall() {
    let settings = "SANDGATE_GATEWAY=sb-*\nSANDGATE_LISTEN=[::]:3128\n\
                    SANDGATE_TRANSPARENT=[::]:3129\nSANDGATE_DNS=[::]:3153";
    let Some(container) = Container::boot(&["gateway.conf"], settings) else { return };
    // Debian's nftables.conf begins with `flush ruleset`, so the order of the two matters.
    container.run("systemctl start sandgate nftables");
    assert_eq!(container.capabilities(), NET_ADMIN | SYS_ADMIN);
    let firewall = || {
        let status = container.run("curl -sS 127.0.0.1:9128/v1/status");
        status.parse::<Value>().unwrap()["firewall"].clone()
    };
    let restores =
        || container.logged("firewall").iter().filter(|line| line["result"] == "restored").count();
    assert_fields(&firewall(), json!({"mode": "gateway", "verified": true}));
    let sandbox = Netns::routed("vm-7", "sb-7", 7);
    assert!(sandbox.curl(&container.allowed_url()).is_some());
    container.upgrade();
    assert!(sandbox.curl(&container.allowed_url()).is_some());
    assert_eq!(restores(), 0);

    container.run("systemctl reload nftables");
    eventually("the restored firewall", || {
        (restores() > 0 && firewall()["verified"] == true).then_some(())
    });
    assert!(sandbox.curl(&container.allowed_url()).is_some());
}
