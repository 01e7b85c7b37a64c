//! The gateway's nftables table. `nft list table inet sandgate_gateway` shows it as text.
//!
//! It does what `deploy/nftables/gateway.nft` does, and also logs blocked UDP and limits floods.
//! It filters before routing, because with forwarding off the kernel drops a packet before the
//! forward hook sees it.

use std::time::Duration;

use libc::{IPPROTO_TCP, IPPROTO_UDP, NF_ACCEPT};

use super::links::LinkPattern;
use crate::netns::nftables::{Chain, HookPoint, LinkSet, Rate, Rule, Table};
use crate::wire::packet_log::{COUNTER_TIMEOUT, DNS_FLOOD_PREFIX};

/// The static ruleset uses this name too, so that the proxy's table replaces it.
pub const TABLE: &str = "sandgate_gateway";
/// These are far from the low numbers that ulogd and firewall managers use.
pub const LOG_GROUP: u16 = 31280;
pub const PROBE_LOG_GROUP: u16 = 31281;

/// This is above the name server's own limit, which only delays a client that waits for its answers.
/// A burst of ordinary queries fits in a receive queue, whatever addresses it comes from.
const DNS_RATE: Rate = Rate { per_second: 4000, burst: 4500 };
/// These reports only have to show who is flooding.
const DNS_LOG_RATE: Rate = Rate { per_second: 10, burst: 5 };
const UDP_LOG_RATE: Rate = Rate { per_second: 500, burst: 1000 };

/// A bucket is full again long before this.
const RATE_TIMEOUT: Duration = Duration::from_secs(10);
const DNS_RATES: LinkSet = LinkSet { name: "dns_rates", timeout: RATE_TIMEOUT };
const DNS_LOG_RATES: LinkSet = LinkSet { name: "dns_log_rates", timeout: RATE_TIMEOUT };
const UDP_LOG_RATES: LinkSet = LinkSet { name: "udp_log_rates", timeout: RATE_TIMEOUT };
pub const DROPPED_DNS: LinkSet = LinkSet { name: "dropped_dns", timeout: COUNTER_TIMEOUT };
pub const BLOCKED_UDP: LinkSet = LinkSet { name: "blocked_udp", timeout: COUNTER_TIMEOUT };

/// The connection tracking label of a TCP connection that this machine opened to a sandbox. Unlike a
/// mark, a label is not overwritten by other programs' rules. The static ruleset uses the same one.
const OPENED_BY_HOST: u32 = 115;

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
    let drop_forged = vec![
        from_sandbox().forged_source().count().drop(),
        // `filter` would reject these too, but only after `limit_dns` had reported their source.
        from_sandbox()
            .link_local_source()
            .protocol(IPPROTO_UDP)
            .destination_port(53)
            .count()
            .reject(),
        from_sandbox()
            .link_local_source()
            .protocol(IPPROTO_UDP)
            .destination_port(ports.dns)
            .count()
            .reject(),
    ];

    // This comes before connection tracking, whose table all sandboxes share.
    let limit_dns = vec![
        from_elsewhere().accept(),
        Rule::new().input_name(probe_link).accept(),
        Rule::new().not_protocol(IPPROTO_UDP).accept(),
        udp().not_destination_port(53).not_destination_port(ports.dns).accept(),
        Rule::new().within_link_rate(DNS_RATES, DNS_RATE).accept(),
        Rule::new().count_by_link(DROPPED_DNS),
        Rule::new()
            .within_link_rate(DNS_LOG_RATES, DNS_LOG_RATE)
            .log_with_prefix(LOG_GROUP, DNS_FLOOD_PREFIX),
        Rule::new().count().drop(),
    ];

    let mut divert = vec![from_elsewhere().accept()];
    let to_proxy = |&port| tcp().destination_port(port).local_destination().accept();
    divert.extend(ports.proxies.iter().map(to_proxy));
    divert.extend([
        udp().destination_port(53).redirect(ports.dns),
        tcp().destination_port(53).redirect(ports.dns),
        tcp().redirect(ports.transparent),
    ]);

    // Connection tracking takes whoever sends the first packet that it sees to have opened the
    // connection, which can be wrong for one that is older than the rules. Only a SYN proves it.
    let label_opened =
        vec![Rule::new().output_prefix(prefix).opens_tcp_connection().add_label(OPENED_BY_HOST)];

    let mut filter = vec![
        from_elsewhere().accept(),
        // Replies belong to connections that this machine opened, such as a pool manager's.
        Rule::new().reply_direction().has_label(OPENED_BY_HOST).accept(),
        Rule::new().reply_direction().not_protocol(IPPROTO_TCP).accept(),
        Rule::new().icmpv6_type(NEIGHBOR_SOLICITATION).accept(),
        Rule::new().icmpv6_type(NEIGHBOR_ADVERTISEMENT).accept(),
        // Every link has a route to all of fe80::/64, so a sandbox could pick any identity there.
        Rule::new().link_local_source().count().reject(),
    ];
    filter.extend(listeners.iter().map(|rule| rule.clone().local_destination().accept()));
    filter.extend([
        udp().input_name(probe_link).log(PROBE_LOG_GROUP),
        udp().not_input_name(probe_link).count_by_link(BLOCKED_UDP),
        udp()
            .not_input_name(probe_link)
            .within_link_rate(UDP_LOG_RATES, UDP_LOG_RATE)
            .log(LOG_GROUP),
        Rule::new().count().reject(),
    ]);

    // The listeners are on every address, but only sandboxes and this machine may use them.
    let mut inbound = vec![from_sandbox().accept(), Rule::new().input_loopback().accept()];
    inbound.extend(listeners.into_iter().map(|rule| rule.count().drop()));

    let never_forward =
        vec![from_sandbox().count().reject(), Rule::new().output_prefix(prefix).count().drop()];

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
        chain("limit_dns", "filter", HookPoint::PreRouting, libc::NF_IP_PRI_RAW + 1, limit_dns),
        // This chain runs before the address translation of Docker and kube-proxy.
        chain("divert", "nat", HookPoint::PreRouting, libc::NF_IP_PRI_NAT_DST - 1, divert),
        chain("from_sandbox", "filter", HookPoint::PreRouting, libc::NF_IP_PRI_FILTER, filter),
        chain("inbound", "filter", HookPoint::LocalIn, libc::NF_IP_PRI_FILTER, inbound),
        chain("never_forward", "filter", HookPoint::Forward, libc::NF_IP_PRI_FILTER, never_forward),
        chain(
            "label_opened",
            "filter",
            HookPoint::PostRouting,
            libc::NF_IP_PRI_FILTER,
            label_opened,
        ),
    ];
    let sets = vec![DNS_RATES, DNS_LOG_RATES, UDP_LOG_RATES, DROPPED_DNS, BLOCKED_UDP];
    Table { name: TABLE, sets, chains }
}
