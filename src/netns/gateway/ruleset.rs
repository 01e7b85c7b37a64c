//! The gateway's nftables table. `nft list table inet sandgate_gateway` shows it as text.
//!
//! It does what `deploy/nftables/gateway.nft` does, and also logs blocked UDP. It filters before
//! routing, because with forwarding off the kernel drops a packet before the forward hook sees it.

use libc::{IPPROTO_TCP, IPPROTO_UDP, NF_ACCEPT};

use super::links::LinkPattern;
use crate::netns::nftables::{Chain, HookPoint, Rule, Table};

/// The static ruleset uses this name too, so that the proxy's table replaces it.
const TABLE: &str = "sandgate_gateway";
/// These are far from the low numbers that ulogd and firewall managers use.
pub const LOG_GROUP: u16 = 31280;
pub const PROBE_LOG_GROUP: u16 = 31281;

const NEIGHBOR_SOLICITATION: u8 = 135;
const NEIGHBOR_ADVERTISEMENT: u8 = 136;

/// The ports of the listeners that sandboxes may use.
pub struct GatewayPorts {
    pub proxies: Vec<u16>,
    pub transparent: u16,
    pub dns: u16,
}

pub fn table(pattern: &LinkPattern, probe_link: &str, ports: &GatewayPorts) -> Table {
    let prefix = pattern.prefix();
    let from_sandbox = || Rule::new().input_prefix(prefix);
    let from_elsewhere = || Rule::new().not_input_prefix(prefix);
    let tcp = || Rule::new().protocol(IPPROTO_TCP);
    let udp = || Rule::new().protocol(IPPROTO_UDP);
    let tcp_ports = ports.proxies.iter().chain([&ports.transparent, &ports.dns]);
    let mut listeners: Vec<_> = tcp_ports.map(|&port| tcp().destination_port(port)).collect();
    listeners.push(udp().destination_port(ports.dns));

    // A sandbox is identified by its address, so it may use only those that are routed to its link.
    let drop_forged = vec![from_sandbox().forged_source().drop()];

    let mut divert = vec![from_elsewhere().accept()];
    let to_proxy = |&port| tcp().destination_port(port).local_destination().accept();
    divert.extend(ports.proxies.iter().map(to_proxy));
    divert.extend([
        udp().destination_port(53).redirect(ports.dns),
        tcp().destination_port(53).redirect(ports.dns),
        tcp().redirect(ports.transparent),
    ]);

    // Replies belong to connections that this machine opened, such as a pool manager's.
    let mut filter = vec![from_elsewhere().accept(), Rule::new().reply_direction().accept()];
    filter.extend(listeners.iter().map(|rule| rule.clone().local_destination().accept()));
    filter.extend([
        Rule::new().icmpv6_type(NEIGHBOR_SOLICITATION).accept(),
        Rule::new().icmpv6_type(NEIGHBOR_ADVERTISEMENT).accept(),
        udp().input_name(probe_link).log(PROBE_LOG_GROUP),
        udp().not_input_name(probe_link).log(LOG_GROUP),
        Rule::new().reject(),
    ]);

    // The listeners are on every address, but only sandboxes and this machine may use them.
    let mut inbound = vec![from_sandbox().accept(), Rule::new().input_loopback().accept()];
    inbound.extend(listeners.into_iter().map(Rule::drop));

    let never_forward = vec![from_sandbox().reject(), Rule::new().output_prefix(prefix).drop()];

    let chain = |name, kind, hook, priority, rules| Chain {
        name,
        kind,
        hook,
        priority,
        policy: NF_ACCEPT,
        rules,
    };
    let chains = vec![
        chain("drop_forged", "filter", HookPoint::PreRouting, libc::NF_IP_PRI_RAW, drop_forged),
        // This chain runs before the address translation of Docker and kube-proxy.
        chain("divert", "nat", HookPoint::PreRouting, libc::NF_IP_PRI_NAT_DST - 1, divert),
        chain("from_sandbox", "filter", HookPoint::PreRouting, libc::NF_IP_PRI_FILTER, filter),
        chain("inbound", "filter", HookPoint::LocalIn, libc::NF_IP_PRI_FILTER, inbound),
        chain("never_forward", "filter", HookPoint::Forward, libc::NF_IP_PRI_FILTER, never_forward),
    ];
    Table { name: TABLE, chains }
}
