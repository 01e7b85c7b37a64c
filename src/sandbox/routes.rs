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
        let route = |family: i32, source: &[u8]| {
            let (table, scope) = (libc::RT_TABLE_MAIN, libc::RT_SCOPE_HOST);
            let fixed = [
                family as u8,
                0,
                0,
                0,
                table,
                libc::RTPROT_STATIC,
                scope,
                libc::RTN_LOCAL,
                0,
                0,
                0,
                0,
            ];
            let attributes =
                Attributes::new().bytes(libc::RTA_OIF, &LOOPBACK).bytes(libc::RTA_PREFSRC, source);

            self.0.request(&[Message::new(
                libc::RTM_NEWROUTE,
                CREATE_OR_REPLACE,
                &fixed,
                &attributes,
            )])
        };
        // Where IPv6 is switched off, it needs no capturing.
        let _ = route(libc::AF_INET6, &Ipv6Addr::LOCALHOST.octets());
        route(libc::AF_INET, &Ipv4Addr::LOCALHOST.octets()).step("add a route")
    }

    /// The destinations, in any table, that lie beyond a gateway or on the public internet.
    pub fn ways_out(&self) -> io::Result<Vec<IpNet>> {
        let routes = self.0.dump(libc::RTM_GETROUTE, &[0; ROUTE_LEN]).step("list the routes")?;
        Ok(routes.iter().filter_map(|route| way_out(route)).collect())
    }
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
