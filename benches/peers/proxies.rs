//! Configures and starts the proxies that are compared.
//!
//! Each has the same job: it allows the listed hosts, logs every attempt, and caches nothing.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::origin::HOST;
use crate::support::{self, Proxy, eventually, tls::TestCa};
use crate::workloads::Entry;

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    Sandgate,
    Squid,
    Tinyproxy,
    /// HAProxy as a bare TCP relay, which checks nothing and so shows the best possible result.
    Relay,
}

pub enum RunningProxy {
    Sandgate(Box<Proxy>),
    Peer { child: Child, _folder: TempDir },
}

impl Program {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sandgate => "sandgate",
            Self::Squid => "Squid",
            Self::Tinyproxy => "Tinyproxy",
            Self::Relay => "bare relay",
        }
    }
}

impl RunningProxy {
    pub fn start(entry: &Entry, origin_ca: &TestCa) -> Self {
        let folder = TempDir::new().unwrap();
        // Squid will not run as root, and its user has to write the log.
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        let dir = folder.path().display();
        let (command, config): (&[&str], _) = match entry.program {
            Program::Sandgate => {
                return Self::Sandgate(Box::new(Proxy::inspecting(origin_ca, |command, _| {
                    command.args(["--max-connections-per-client", "6000"]);
                    policy(entry)
                })));
            }
            Program::Squid => (
                &["squid", "-N", "-f"],
                format!(
                    "http_port 127.0.0.1:3128
                     acl listed dstdomain -n \"{dir}/hosts\"
                     http_access allow listed
                     http_access deny all
                     cache deny all
                     cache_mem 0 MB
                     access_log stdio:{dir}/access.log
                     buffered_logs on
                     cache_log {dir}/cache.log
                     pid_filename none
                     pinger_enable off
                     netdb_filename none
                     visible_hostname proxy.test
                     dns_nameservers 127.0.0.1
                     max_filedescriptors 16000\n"
                ),
            ),
            Program::Tinyproxy => (
                &["tinyproxy", "-d", "-c"],
                format!(
                    "Listen 127.0.0.1
                     Port 3128
                     MaxClients 6000
                     Timeout 600
                     LogFile \"{dir}/access.log\"
                     LogLevel Connect
                     Filter \"{dir}/hosts\"
                     FilterDefaultDeny Yes\n"
                ),
            ),
            Program::Relay => (
                &["haproxy", "-db", "-f"],
                "global
                   nbthread 1
                   maxconn 5500
                   tune.pipesize 1048576
                   log stdout format raw local0
                 listen relay
                   bind 127.0.0.1:3128
                   mode tcp
                   log global
                   option tcplog
                   option splice-request
                   option splice-response
                   timeout connect 10s
                   timeout client 10m
                   timeout server 10m
                   server origin 127.0.0.1:443\n"
                    .into(),
            ),
        };
        let path = |name| folder.path().join(name);
        fs::write(path("config"), config).unwrap();
        fs::write(
            path("hosts"),
            other_hosts(entry).map(|host| host + "\n").collect::<String>() + HOST + "\n",
        )
        .unwrap();
        let child = Command::new(command[0])
            .args(&command[1..])
            .arg(path("config"))
            .stdout(File::create(path("stdout")).unwrap())
            .spawn();
        let peer = Self::Peer { child: child.unwrap(), _folder: folder };
        eventually("the peer to listen", || TcpStream::connect(peer.address()).ok());
        peer
    }

    pub fn address(&self) -> SocketAddr {
        match self {
            Self::Sandgate(proxy) => proxy.address,
            Self::Peer { .. } => ([127, 0, 0, 1], 3128).into(),
        }
    }

    /// Returns the certificate of the CA with which the proxy signs for inspected hosts.
    pub fn ca_certificate(&self) -> Option<PathBuf> {
        let Self::Sandgate(proxy) = self else { return None };
        Some(proxy.path("ca/ca.pem"))
    }

    /// Returns the CPU time of all the proxy's threads, including their time in the kernel.
    pub fn cpu_time(&self) -> Duration {
        clock_getcpuclockid(Pid::from_raw(self.id() as i32)).unwrap().now().unwrap().into()
    }

    pub fn resident_kib(&self) -> f64 {
        support::memory_kib(self.id(), "VmRSS") as f64
    }

    fn id(&self) -> u32 {
        match self {
            Self::Sandgate(proxy) => proxy.id(),
            Self::Peer { child, .. } => child.id(),
        }
    }
}

impl Drop for RunningProxy {
    fn drop(&mut self) {
        match self {
            Self::Sandgate(proxy) => {
                assert_eq!(proxy.metric("sandgate_audit_dropped_total", &[]), 0.0);
            }
            Self::Peer { child, .. } => {
                child.kill().unwrap();
                child.wait().unwrap();
            }
        }
    }
}

pub fn policy(entry: &Entry) -> String {
    let others: String = other_hosts(entry).map(|host| format!("  - {host}\n")).collect();
    let inspection = if entry.is_inspected { ", methods: GET" } else { "" };
    format!(
        "allow:\n{others}  - {{host: {HOST}, ports: [80, 443], networks: 127.0.0.1{inspection}}}\n"
    )
}

fn other_hosts(entry: &Entry) -> impl Iterator<Item = String> + use<> {
    (1..entry.rules).map(|number| format!("host-{number}.zone-{}.test", number % 1000))
}
