//! The nftables rules inside a sandbox's namespace. In `nft` syntax they are:
//!
//! ```text
//! table inet sandgate {
//!     chain redirect {
//!         type nat hook output priority -100
//!         udp dport 53 redirect to :DNS
//!         tcp dport 53 redirect to :DNS
//!         ip daddr 127.0.0.0/8 accept
//!         ip6 daddr ::1 accept
//!         meta l4proto tcp redirect to :TRANSPARENT
//!     }
//!     chain refuse {
//!         type filter hook output priority 0; policy drop
//!         ip daddr 127.0.0.0/8 accept
//!         ip6 daddr ::1 accept
//!         meta l4proto tcp accept
//!         meta l4proto udp log group 1
//!     }
//! }
//! ```
//!
//! The rules are not what confines the sandbox: its namespace has no link to the outside. They let
//! clients work without proxy settings, and make blocked UDP visible in the audit log. A packet that
//! is dropped in the output hook fails its `send` at once, so QUIC clients fall back to TCP.

use std::io;

use libc::{IPPROTO_TCP, IPPROTO_UDP, NF_ACCEPT, NF_DROP};
use socket2::Socket;

use super::nftables::{Chain, HookPoint, Nftables, Rule, Table, subscribe_to_log};
use super::socket_factory::SocketFactory;

const TABLE: &str = "sandgate";
const LOG_GROUP: u16 = 1;
const LOG_QUEUE_SIZE: usize = 2 << 20;

/// The ports of the listeners that traffic is redirected to.
pub struct Ports {
    pub transparent: u16,
    pub dns_udp: u16,
    pub dns_tcp: u16,
}

/// Installs the rules. Returns the socket on which the kernel reports dropped UDP.
pub fn install(socket_factory: &dyn SocketFactory, ports: &Ports) -> io::Result<Socket> {
    Nftables::of(socket_factory)?.replace(&table(ports))?;
    subscribe_to_log(socket_factory, LOG_GROUP, LOG_QUEUE_SIZE)
}

pub fn remove(socket_factory: &dyn SocketFactory) -> io::Result<()> {
    Nftables::of(socket_factory)?.delete(TABLE)
}

fn table(ports: &Ports) -> Table {
    let tcp = || Rule::new().protocol(IPPROTO_TCP);
    let udp = || Rule::new().protocol(IPPROTO_UDP);
    let redirect = Chain {
        name: "redirect",
        kind: "nat",
        hook: HookPoint::LocalOut,
        priority: libc::NF_IP_PRI_NAT_DST,
        policy: NF_ACCEPT,
        rules: vec![
            udp().destination_port(53).redirect(ports.dns_udp),
            tcp().destination_port(53).redirect(ports.dns_tcp),
            Rule::new().ipv4_loopback().accept(),
            Rule::new().ipv6_loopback().accept(),
            tcp().redirect(ports.transparent),
        ],
    };
    let refuse = Chain {
        name: "refuse",
        kind: "filter",
        hook: HookPoint::LocalOut,
        priority: libc::NF_IP_PRI_FILTER,
        policy: NF_DROP,
        rules: vec![
            Rule::new().ipv4_loopback().accept(),
            Rule::new().ipv6_loopback().accept(),
            tcp().accept(),
            udp().log(LOG_GROUP),
        ],
    };
    Table { name: TABLE, sets: Vec::new(), chains: vec![redirect, refuse] }
}
