//! The nftables rules inside a sandbox's namespace. In `nft`'s own words:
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
//! They confine nothing, for the namespace has no way out. They make clients work, and make
//! attempts visible. A drop on the way out fails the `send` at once, so QUIC falls back.

mod expression;

use std::io;
use std::net::Ipv6Addr;

use libc::{IPPROTO_TCP, IPPROTO_UDP, NF_ACCEPT, NF_DROP};
use socket2::Socket;

use super::netlink::Netlink;
use super::{SocketKind, Step, Vantage};
use crate::wire::netlink::{ACKNOWLEDGED, Attributes, CREATE, Message, REQUEST};
use expression::Rule;

const TABLE: &str = "sandgate";
const LOG_GROUP: u16 = 1;
/// Enough for the IP and UDP headers, and little of what the sandbox meant to send.
const LOGGED_LEN: u32 = 68;

/// The listeners that traffic is redirected to.
pub struct Ports {
    pub transparent: u16,
    pub dns_udp: u16,
    pub dns_tcp: u16,
}

/// Installs the rules. Returns the socket on which the kernel reports dropped UDP.
pub fn install(vantage: &dyn Vantage, ports: &Ports) -> io::Result<Socket> {
    let netlink = Netlink::open(vantage, SocketKind::Netfilter).step("talk to netfilter")?;
    netlink.request(&ruleset(ports)).step("add nftables rules")?;
    netlink.request(&[subscription()]).step("subscribe to the packet log")?;
    Ok(netlink.0)
}

pub fn remove(vantage: &dyn Vantage) -> io::Result<()> {
    let deletion = change(libc::NFT_MSG_DELTABLE, &Attributes::new().text(1, TABLE));
    Netlink::open(vantage, SocketKind::Netfilter)?.request(&[
        batch_mark(libc::NFNL_MSG_BATCH_BEGIN),
        Message { flags: ACKNOWLEDGED, ..deletion },
        batch_mark(libc::NFNL_MSG_BATCH_END),
    ])
}

fn ruleset(ports: &Ports) -> Vec<Message> {
    let dns = |protocol, port| Rule::new().protocol(protocol).destination_port(53).redirect(port);
    let loopback = || {
        let (v4, v6) = (
            Rule::new().ipv4_prefix(&[127]),
            Rule::new().ipv6_prefix(&Ipv6Addr::LOCALHOST.octets()),
        );
        [v4.accept(), v6.accept()]
    };
    let tcp = || Rule::new().protocol(IPPROTO_TCP);

    let mut redirect = vec![dns(IPPROTO_UDP, ports.dns_udp), dns(IPPROTO_TCP, ports.dns_tcp)];
    redirect.extend(loopback());
    redirect.push(tcp().redirect(ports.transparent));
    let mut refuse = Vec::from(loopback());
    refuse.extend([tcp().accept(), Rule::new().protocol(IPPROTO_UDP).log(LOG_GROUP)]);

    let mut batch = vec![batch_mark(libc::NFNL_MSG_BATCH_BEGIN)];
    batch.push(change(libc::NFT_MSG_NEWTABLE, &Attributes::new().text(1, TABLE)));
    batch.extend(chain("redirect", "nat", libc::NF_IP_PRI_NAT_DST, NF_ACCEPT, redirect));
    batch.extend(chain("refuse", "filter", libc::NF_IP_PRI_FILTER, NF_DROP, refuse));
    batch.push(batch_mark(libc::NFNL_MSG_BATCH_END));
    batch
}

/// The attribute numbers are `NFTA_CHAIN_*`, `NFTA_HOOK_*` and `NFTA_RULE_*` of `nf_tables.h`.
fn chain(name: &str, kind: &str, priority: i32, policy: i32, rules: Vec<Rule>) -> Vec<Message> {
    let in_table = || Attributes::new().text(1, TABLE);
    let hook = Attributes::new().number(1, libc::NF_INET_LOCAL_OUT).number(2, priority);
    let chain = in_table().text(3, name).nested(4, &hook).number(5, policy).text(7, kind);
    let in_chain = in_table().text(2, name);
    let mut messages = vec![change(libc::NFT_MSG_NEWCHAIN, &chain)];
    // Deleting no rule in particular empties the chain of what an earlier proxy left in it.
    messages.push(Message { flags: ACKNOWLEDGED, ..change(libc::NFT_MSG_DELRULE, &in_chain) });
    let rules = rules.into_iter().map(|rule| in_chain.clone().nested(4, &rule.0));
    messages.extend(rules.map(|rule| change(libc::NFT_MSG_NEWRULE, &rule)));
    messages
}

fn change(kind: i32, attributes: &Attributes) -> Message {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
    Message::new(
        kind,
        CREATE | libc::NLM_F_APPEND as u16,
        &fixed(libc::NFPROTO_INET, 0),
        attributes,
    )
}

fn batch_mark(kind: i32) -> Message {
    Message::new(
        kind as u16,
        REQUEST,
        &fixed(0, libc::NFNL_SUBSYS_NFTABLES as u16),
        &Attributes::new(),
    )
}

/// Asks for each packet as it is dropped, numbered.
fn subscription() -> Message {
    let mode = [&LOGGED_LEN.to_be_bytes()[..], &[libc::NFULNL_COPY_PACKET as u8, 0]].concat();
    let settings = Attributes::new()
        .bytes(libc::NFULA_CFG_CMD as u16, &[libc::NFULNL_CFG_CMD_BIND as u8])
        .bytes(libc::NFULA_CFG_MODE as u16, &mode)
        .number(libc::NFULA_CFG_QTHRESH as u16, 1)
        .bytes(libc::NFULA_CFG_FLAGS as u16, &(libc::NFULNL_CFG_F_SEQ as u16).to_be_bytes());
    let kind = (libc::NFNL_SUBSYS_ULOG << 8 | libc::NFULNL_MSG_CONFIG) as u16;
    Message::new(kind, ACKNOWLEDGED, &fixed(0, LOG_GROUP), &settings)
}

/// `struct nfgenmsg`.
fn fixed(family: i32, resource: u16) -> [u8; 4] {
    let [high, low] = resource.to_be_bytes();
    [family as u8, 0, high, low]
}
