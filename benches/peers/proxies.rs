//! Starts the proxies that are compared, and reads their CPU time and memory.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use rcgen::CertificateParams;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::origin::{HOST, SECRET};
use crate::peer_configs;
use crate::support::{self, Proxy, eventually, tls::TestCa};
use crate::workloads::Entry;

const PEER_PORT: u16 = 3128;

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    Sandgate,
    Nginx,
    /// HAProxy in HTTP mode.
    Haproxy,
    Squid,
    Tinyproxy,
    /// HAProxy as a bare TCP relay, which checks nothing and so shows the best possible result.
    Relay,
}

pub enum RunningProxy {
    Sandgate(Box<Proxy>),
    Peer { process: Server, _folder: TempDir },
}

impl Program {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sandgate => "sandgate",
            Self::Nginx => "nginx",
            Self::Haproxy => "HAProxy",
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
        let path = |name| folder.path().join(name);
        let config = match entry.program {
            Program::Sandgate => return Self::Sandgate(Box::new(sandgate(entry, origin_ca))),
            Program::Nginx => {
                origin_ca.issue(&path("server"), CertificateParams::new([HOST.into()]).unwrap());
                peer_configs::nginx(entry, folder.path(), &origin_ca.file())
            }
            Program::Haproxy => peer_configs::haproxy(folder.path()),
            Program::Squid => peer_configs::squid(folder.path()),
            Program::Tinyproxy => peer_configs::tinyproxy(folder.path()),
            Program::Relay => peer_configs::relay(),
        };
        let hosts = other_hosts(entry).chain([HOST.into()]);
        let hosts: String = hosts.map(|host| format!("{host}{}\n", config.host_suffix)).collect();
        fs::write(path("hosts"), hosts).unwrap();
        fs::write(path("config"), config.text).unwrap();
        let process = Server::start(
            Command::new(config.command[0])
                .args(&config.command[1..])
                .arg(path("config"))
                .stdout(File::create(path("stdout")).unwrap()),
            PEER_PORT,
        );
        Self::Peer { process, _folder: folder }
    }

    pub fn address(&self) -> SocketAddr {
        match self {
            Self::Sandgate(proxy) => proxy.address,
            Self::Peer { .. } => ([127, 0, 0, 1], PEER_PORT).into(),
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
            Self::Peer { process, .. } => process.0.id(),
        }
    }
}

impl Drop for RunningProxy {
    fn drop(&mut self) {
        if let Self::Sandgate(proxy) = self {
            assert_eq!(proxy.metric("sandgate_audit_dropped_total", &[]), 0.0);
            // An instrumented build writes its profile only if it exits by itself.
            proxy.signal(Signal::TERM);
            assert!(proxy.exit_status().success());
        }
    }
}

/// A process that listens on loopback until it is dropped.
pub struct Server(Child);

impl Server {
    pub fn start(command: &mut Command, port: u16) -> Self {
        let server = Self(command.spawn().unwrap());
        eventually("a server to listen", || TcpStream::connect(("127.0.0.1", port)).ok());
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

fn sandgate(entry: &Entry, origin_ca: &TestCa) -> Proxy {
    Proxy::inspecting(origin_ca, |command, _| {
        command.args(["--max-connections-per-client", "6000"]);
        command.env("SANDGATE_RESOLVER", "127.0.0.1:53").env("API_KEY", SECRET);
        policy(entry)
    })
}

/// Returns sandgate's policy. Like the peers, it logs every denial.
pub fn policy(entry: &Entry) -> String {
    let others: String = other_hosts(entry).map(|host| format!("  - {host}\n")).collect();
    let host = if entry.has_short_ttls { format!("*.{HOST}") } else { HOST.into() };
    let inspection = if entry.is_inspected {
        ", methods: GET, inject: {header: Authorization, value: 'Bearer {secret}', secret: key}"
    } else {
        ""
    };
    format!(
        "secrets: {{key: {{env: API_KEY}}}}\n\
         profiles: {{default: {{limits: {{denial_lines: unlimited}}}}}}\n\
         allow:\n{others}  - {{host: '{host}', ports: [80, 443], networks: 127.0.0.1{inspection}}}\n"
    )
}

fn other_hosts(entry: &Entry) -> impl Iterator<Item = String> + use<> {
    (1..entry.rules).map(|number| format!("host-{number}.zone-{}.test", number % 1000))
}
