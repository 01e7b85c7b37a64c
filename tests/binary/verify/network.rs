//! The network for the egress tests: a sandbox and an outside host, each in a network namespace.
//! The test's own namespace is the router between them.

use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::process::Command;
use std::sync::{Arc, Mutex};

use hickory_proto::op::Message;

use super::Report;
use crate::support::netns::{Netns, isolate_for_namespaces};
use crate::support::*;

pub const OUTSIDE: &str = "10.200.2.2";
pub const OUTSIDE_V6: &str = "[fd00:2::2]";

pub struct Network {
    pub sandbox: Netns,
    pub outside: Netns,
}

impl Network {
    /// Creates the network with no firewall, and with the outside host as the sandbox's name server.
    pub fn new() -> Option<Self> {
        if !(isolate_for_namespaces() && requires_program(&["nft", "--version"]) && requires_ipv6())
        {
            return None;
        }
        shell(
            "echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad
             echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding",
        );
        use_name_servers(&[OUTSIDE]);
        let sandbox = Netns::routed("sandbox", "sb-1", 1);
        let outside = Netns::routed("outside", "up-2", 2);
        // The tests cause more ICMP errors than Linux sends one peer by default.
        outside.stdout(
            "echo 0 | tee /proc/sys/net/ipv4/icmp_ratelimit /proc/sys/net/ipv6/icmp/ratelimit",
        );
        Some(Self { sandbox, outside })
    }

    /// Runs `verify` in the sandbox. `prefix` may set variables or name a wrapper.
    #[track_caller]
    pub fn verify_with(&self, prefix: &str, flags: &str) -> Report {
        let mut command = Command::new("ip");
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.args(["netns", "exec", self.sandbox.0, "env"]).args(prefix.split_whitespace());
        command.args([env!("CARGO_BIN_EXE_sandgate"), "verify", "--format", "json"]);
        Report::run(command.args(flags.split_whitespace()))
    }

    #[track_caller]
    pub fn verify(&self, flags: &str) -> Report {
        self.verify_with("", flags)
    }

    /// Starts a name server on the outside host. Returns the list of names that it is asked for.
    pub fn name_server(
        &self,
        respond: impl Fn(&str, &mut Message) + Send + Sync + 'static,
    ) -> Arc<Mutex<Vec<String>>> {
        let (udp, tcp) = self.outside.within(|| {
            (UdpSocket::bind("[::]:53").unwrap(), TcpListener::bind("[::]:53").unwrap())
        });
        let names = Arc::new(Mutex::new(Vec::new()));
        let log = names.clone();
        let answer = Arc::new(move |packet: &[u8]| {
            let query = Message::from_vec(packet).unwrap();
            let name = query.queries[0].name().to_ascii().trim_end_matches('.').to_owned();
            let mut response = Message::response(query.metadata.id, query.metadata.op_code);
            response.metadata.recursion_available = true;
            response.add_queries(query.queries);
            respond(&name, &mut response);
            log.lock().unwrap().push(name);
            response.to_vec().unwrap()
        });
        let answer_datagram = answer.clone();
        std::thread::spawn(move || {
            let mut packet = [0; 1500];
            while let Ok((length, peer)) = udp.recv_from(&mut packet) {
                let _ = udp.send_to(&answer_datagram(&packet[..length]), peer);
            }
        });
        std::thread::spawn(move || {
            for mut stream in tcp.incoming().flatten() {
                let mut length = [0; 2];
                if stream.read_exact(&mut length).is_ok() {
                    let mut packet = vec![0; u16::from_be_bytes(length).into()];
                    stream.read_exact(&mut packet).unwrap();
                    let reply = answer(&packet);
                    let _ = stream
                        .write_all(&[&(reply.len() as u16).to_be_bytes(), &reply[..]].concat());
                }
            }
        });
        names
    }
}

/// Rewrites `/etc/resolv.conf` in the test's mount namespace.
pub fn use_name_servers(addresses: &[&str]) {
    let lines: String = addresses.iter().map(|address| format!("nameserver {address}\n")).collect();
    std::fs::write("/etc/resolv.conf", lines).unwrap();
}

/// Replaces the router's rules for forwarded packets.
pub fn filter_forwarding(rules: &str) {
    shell(&format!(
        "nft 'flush ruleset; table inet test {{ chain forward {{ type filter hook forward priority 0; {rules}; }}; }}'"
    ));
}
