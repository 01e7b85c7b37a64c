//! Named network namespaces that act as sandboxes. A test calls `isolate_for_namespaces` first, so
//! that it changes nothing on the host.

use std::fs::File;
use std::net::TcpStream;
use std::process::{Command, Output};

use nix::sched::{CloneFlags, setns};

use super::{Client, isolate, requires_program, shell, text_of};

/// A namespace under `/run/netns`, by its name.
pub struct Netns(pub &'static str);

/// Isolates the test, and gives it a private `/run/netns` and a `resolv.conf` whose name server does
/// not exist. Returns false if the test must be skipped.
#[track_caller]
pub fn isolate_for_namespaces() -> bool {
    let is_isolated = requires_program(&["curl", "--version"]) && isolate();
    if is_isolated {
        shell(
            "mkdir -p /run/netns && mount -t tmpfs tmpfs /run/netns
             echo 'nameserver 192.0.2.53' > /run/netns/.resolv.conf
             mount --bind /run/netns/.resolv.conf /etc/resolv.conf",
        );
    }
    is_isolated
}

impl Netns {
    pub fn add(name: &'static str) -> Self {
        shell(&format!("ip netns add {name}"));
        Self(name)
    }

    /// Adds a namespace behind the veth `link`, with the addresses `10.200.NUMBER.2` and
    /// `fd00:NUMBER::2`. The test's own namespace is its router.
    pub fn routed(name: &'static str, link: &str, number: u8) -> Self {
        let netns = Self::add(name);
        shell(&format!(
            "ip link add {link} type veth peer eth0 netns {name}
             ip address add 10.200.{number}.1/30 dev {link}
             ip address add fd00:{number}::1/64 dev {link} nodad
             ip link set {link} up"
        ));
        netns.stdout(&format!(
            "ip link set lo up && ip link set eth0 up
             ip address add 10.200.{number}.2/30 dev eth0
             ip address add fd00:{number}::2/64 dev eth0 nodad
             ip route add default via 10.200.{number}.1
             ip route add default via fd00:{number}::1"
        ));
        netns
    }

    pub fn path(&self) -> String {
        format!("/run/netns/{}", self.0)
    }

    pub fn run(&self, script: &str) -> Output {
        let mut command = Command::new("ip");
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.args(["netns", "exec", self.0, "sh", "-ec", script]).output().unwrap()
    }

    #[track_caller]
    pub fn stdout(&self, script: &str) -> String {
        let output = self.run(script);
        assert!(output.status.success(), "{script}: {}", text_of(&output));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs curl in the namespace, and returns the response body if it succeeds.
    pub fn curl(&self, arguments: &str) -> Option<String> {
        let output = self.run(&format!("curl -fsS -m 10 {arguments}"));
        output.status.success().then(|| text_of(&output))
    }

    /// Runs `work` on a thread inside the namespace, so that the sockets it creates belong there.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || {
            setns(File::open(self.path()).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    /// Connects to the proxy's listener inside the namespace, which must be attached.
    pub fn client(&self) -> Client {
        Client::over(self.within(|| TcpStream::connect("127.0.0.1:3128").unwrap()))
    }
}
