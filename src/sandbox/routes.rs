//! A namespace's links and routes (rtnetlink(7)).

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::netlink::Netlink;
use super::{SocketKind, Step, Vantage};
use crate::model::address::is_wholly_non_public;
use crate::wire::netlink::{ACKNOWLEDGED, Attributes, CREATE, Message, attribute};

const CREATE_OR_REPLACE: u16 = CREATE | libc::NLM_F_REPLACE as u16;
/// The loopback has this index in every namespace.
const LOOPBACK: [u8; 4] = 1u32.to_ne_bytes();
/// The length of `struct rtmsg`.
const ROUTE_LEN: usize = 12;
/// The length of `struct ifinfomsg`.
const LINK_LEN: usize = 16;
/// Once their modules are loaded, the kernel puts these in every namespace.
const FALLBACK_TUNNELS: [&str; 9] =
    ["erspan0", "gre0", "gretap0", "ip6_vti0", "ip6gre0", "ip6tnl0", "ip_vti0", "sit0", "tunl0"];
/// A next hop in another address family, and one kept as an object of its own.
const RTA_VIA: u16 = 18;
const RTA_NH_ID: u16 = 30;

pub struct Routes(Netlink);

impl Routes {
    pub fn of(vantage: &dyn Vantage) -> io::Result<Self> {
        Netlink::open(vantage, SocketKind::Routing).map(Self).step("talk to the routing table")
    }

    pub fn raise_loopback(&self) -> io::Result<()> {
        let up = (libc::IFF_UP as u32).to_ne_bytes();
        let link = [[0; 4], LOOPBACK, up, up].concat();
        let raise = Message::new(libc::RTM_NEWLINK, ACKNOWLEDGED, &link, &Attributes::new());
        // With no address but 127.0.0.1, glibc takes IPv4 for absent and looks up nothing.
        let range = [[libc::AF_INET as u8, 8, 0, libc::RT_SCOPE_HOST], LOOPBACK].concat();
        let second = Attributes::new().bytes(libc::IFA_LOCAL, &[127, 0, 1, 1]);
        let add = Message::new(libc::RTM_NEWADDR, CREATE_OR_REPLACE, &range, &second);
        self.0.request(&[raise, add]).step("bring the loopback up")
    }

    /// Routes every address to the loopback, so that packets reach the firewall and no further.
    pub fn capture_everything(&self) -> io::Result<()> {
        self.change_capture(libc::RTM_NEWROUTE, CREATE_OR_REPLACE).step("add a route")
    }

    pub fn stop_capturing(&self) -> io::Result<()> {
        self.change_capture(libc::RTM_DELROUTE, ACKNOWLEDGED).step("remove a route")
    }

    fn change_capture(&self, change: u16, flags: u16) -> io::Result<()> {
        let route = |family: i32, source: &[u8]| {
            let kind =
                [libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, libc::RT_SCOPE_HOST, libc::RTN_LOCAL];
            let fixed = [[family as u8, 0, 0, 0], kind, [0; 4]].concat();
            let attributes =
                Attributes::new().bytes(libc::RTA_OIF, &LOOPBACK).bytes(libc::RTA_PREFSRC, source);
            self.0.request(&[Message::new(change, flags, &fixed, &attributes)])
        };
        // Where IPv6 is switched off, it needs no capturing.
        let _ = route(libc::AF_INET6, &Ipv6Addr::LOCALHOST.octets());
        route(libc::AF_INET, &Ipv4Addr::LOCALHOST.octets())
    }

    /// The names of the links that could lead out. One that is down counts, as it can be raised.
    pub fn outward_links(&self) -> io::Result<Vec<String>> {
        let links = self.0.dump(libc::RTM_GETLINK, &[0; LINK_LEN]).step("list the links")?;
        Ok(links.iter().filter_map(|link| outward_link(link)).collect())
    }

    /// The destinations, in any table, that lie beyond a gateway or on the public internet.
    pub fn ways_out(&self) -> io::Result<Vec<IpNet>> {
        let routes = self.0.dump(libc::RTM_GETROUTE, &[0; ROUTE_LEN]).step("list the routes")?;
        Ok(routes.iter().filter_map(|route| way_out(route)).collect())
    }
}

fn outward_link(link: &[u8]) -> Option<String> {
    let (fixed, attributes) = link.split_first_chunk::<LINK_LEN>()?;
    let flags = i32::from_ne_bytes(*fixed[8..].first_chunk()?);
    let name = attribute(attributes, libc::IFLA_IFNAME).unwrap_or_default();
    let name = name.strip_suffix(&[0]).unwrap_or(name).escape_ascii().to_string();
    let is_inert = flags & libc::IFF_UP == 0 && FALLBACK_TUNNELS.contains(&name.as_str());
    (flags & libc::IFF_LOOPBACK == 0 && !is_inert).then_some(name)
}

fn way_out(route: &[u8]) -> Option<IpNet> {
    let (&[family, prefix_len, _, _, _, _, _, kind, ..], attributes) =
        route.split_first_chunk::<ROUTE_LEN>()?;
    let field = |kind| attribute(attributes, kind);
    let start = field(libc::RTA_DST).unwrap_or(&[0; 16]);
    let start = match family.into() {
        libc::AF_INET => IpAddr::from(*start.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*start.first_chunk::<16>()?),
        _ => return None,
    };
    let destination = IpNet::new(start, prefix_len).ok()?;
    let leaves = kind == libc::RTN_UNICAST && field(libc::RTA_OIF) != Some(&LOOPBACK);
    let has_gateway = [libc::RTA_GATEWAY, libc::RTA_MULTIPATH, RTA_VIA, RTA_NH_ID]
        .map(field)
        .iter()
        .any(Option::is_some);
    (leaves && (has_gateway || !is_wholly_non_public(&destination))).then_some(destination)
}
