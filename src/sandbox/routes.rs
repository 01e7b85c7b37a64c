//! Reads and changes a namespace's links, addresses and routes (rtnetlink(7)).

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_core::{
    DecodeError, Emitable, NLM_F_CREATE, NLM_F_REPLACE, NetlinkDeserializable, NetlinkHeader,
    NlasIterator,
};
use netlink_packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope,
};
use netlink_packet_route::link::{LinkFlags, LinkHeader, LinkMessage};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::netlink::Netlink;
use super::{SocketKind, Step, Vantage};
use crate::model::address::is_wholly_non_public;

/// The loopback has this index in every namespace.
const LOOPBACK: u32 = 1;
/// Once their modules are loaded, the kernel puts these in every namespace.
const FALLBACK_TUNNELS: [&str; 9] =
    ["erspan0", "gre0", "gretap0", "ip6_vti0", "ip6gre0", "ip6tnl0", "ip_vti0", "sit0", "tunl0"];

pub struct Routes(Netlink);

/// The few facts about a link that matter here. The library's `LinkMessage` parses hundreds of
/// driver attributes and fails on any that it cannot read, which would hide the link.
pub struct Link {
    pub name: Vec<u8>,
    pub flags: LinkFlags,
}

impl Routes {
    pub fn of(vantage: &dyn Vantage) -> io::Result<Self> {
        Netlink::open(vantage, SocketKind::Routing).map(Self).step("talk to the routing table")
    }

    pub fn raise_loopback(&self) -> io::Result<()> {
        // With no address but 127.0.0.1, glibc assumes that IPv4 is absent and looks nothing up.
        let second = IpNet::new_assert(Ipv4Addr::new(127, 0, 1, 1).into(), 8);
        self.set_up(LOOPBACK)
            .and_then(|()| self.add_address(LOOPBACK, second))
            .step("bring the loopback up")
    }

    pub fn set_up(&self, link: u32) -> io::Result<()> {
        let mut message = LinkMessage::default();
        message.header.index = link;
        (message.header.flags, message.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        self.0.change(Message::SetLink(message), 0)
    }

    pub fn add_address(&self, link: u32, address: IpNet) -> io::Result<()> {
        let mut message = AddressMessage::default();
        message.header.family = family_of(address.addr());
        message.header.prefix_len = address.prefix_len();
        message.header.index = link;
        if address.addr().is_loopback() {
            message.header.scope = AddressScope::Host;
        } else if address.addr().is_ipv6() {
            // Duplicate address detection would keep the address unusable for a second.
            message.header.flags = AddressHeaderFlags::Nodad;
        }
        message.attributes.push(AddressAttribute::Local(address.addr()));
        self.0.change(Message::NewAddress(message), NLM_F_CREATE | NLM_F_REPLACE)
    }

    /// Routes every address to the loopback, so that packets reach the firewall and no further.
    pub fn capture_everything(&self) -> io::Result<()> {
        self.change_capture(Message::NewRoute, NLM_F_CREATE | NLM_F_REPLACE).step("add a route")
    }

    pub fn stop_capturing(&self) -> io::Result<()> {
        self.change_capture(Message::DelRoute, 0).step("remove a route")
    }

    fn change_capture(&self, change: fn(RouteMessage) -> Message, flags: u16) -> io::Result<()> {
        let route = |source: IpAddr| {
            let mut route = default_route(family_of(source), RouteType::Local, LOOPBACK);
            route.header.scope = RouteScope::Host;
            route.attributes.push(RouteAttribute::PrefSource(source.into()));
            self.0.change(change(route), flags)
        };
        // Where IPv6 is switched off, it needs no capturing.
        let _ = route(Ipv6Addr::LOCALHOST.into());
        route(Ipv4Addr::LOCALHOST.into())
    }

    pub fn links(&self) -> io::Result<Vec<Link>> {
        self.0.dump(Message::GetLink(LinkMessage::default())).step("list the links")
    }

    /// The names of the links that could lead out. One that is down counts, as it can be raised.
    pub fn outward_links(&self) -> io::Result<Vec<String>> {
        let is_outward = |link: &Link| {
            let is_fallback = FALLBACK_TUNNELS.iter().any(|name| name.as_bytes() == link.name);
            !link.flags.contains(LinkFlags::Loopback)
                && (link.flags.contains(LinkFlags::Up) || !is_fallback)
        };
        Ok(self.links()?.into_iter().filter(is_outward).map(|link| link.display_name()).collect())
    }

    /// The destinations, in any table, that lie beyond a gateway or on the public internet.
    pub fn ways_out(&self) -> io::Result<Vec<IpNet>> {
        Ok(self.routes()?.iter().filter_map(way_out).collect())
    }

    fn routes(&self) -> io::Result<Vec<RouteMessage>> {
        let replies = self.0.dump(Message::GetRoute(RouteMessage::default()));
        let routes = replies.step("list the routes")?.into_iter().filter_map(|reply| match reply {
            Message::NewRoute(route) => Some(route),
            _ => None,
        });
        Ok(routes.collect())
    }
}

impl Link {
    pub fn display_name(&self) -> String {
        self.name.escape_ascii().to_string()
    }
}

impl NetlinkDeserializable for Link {
    type Error = DecodeError;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        let header = LinkHeader::parse(payload)?;
        let attributes = payload.get(header.buffer_len()..).unwrap_or_default();
        let name = attribute(attributes, libc::IFLA_IFNAME).unwrap_or_default();
        Ok(Self { name: name.strip_suffix(&[0]).unwrap_or(name).into(), flags: header.flags })
    }
}

fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let mut attributes = NlasIterator::new(attributes).map_while(Result::ok);
    attributes.find(|attribute| attribute.kind() == kind).map(|attribute| {
        let length = usize::from(attribute.length());
        &attribute.into_inner()[4..length]
    })
}

fn family_of(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn default_route(family: AddressFamily, kind: RouteType, link: u32) -> RouteMessage {
    let mut route = RouteMessage::default();
    route.header.address_family = family;
    route.header.table = RouteHeader::RT_TABLE_MAIN;
    route.header.protocol = RouteProtocol::Static;
    route.header.kind = kind;
    route.attributes.push(RouteAttribute::Oif(link));
    route
}

fn way_out(route: &RouteMessage) -> Option<IpNet> {
    let mut start: IpAddr = match route.header.address_family {
        AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
        AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let (mut leaves, mut has_gateway) = (route.header.kind == RouteType::Unicast, false);
    for attribute in &route.attributes {
        match *attribute {
            RouteAttribute::Destination(RouteAddress::Inet(ip)) => start = ip.into(),
            RouteAttribute::Destination(RouteAddress::Inet6(ip)) => start = ip.into(),
            RouteAttribute::Oif(LOOPBACK) => leaves = false,
            RouteAttribute::Gateway(_)
            | RouteAttribute::MultiPath(_)
            | RouteAttribute::Via(_)
            | RouteAttribute::NhId(_) => has_gateway = true,
            _ => {}
        }
    }
    let destination = IpNet::new(start, route.header.destination_prefix_length).ok()?;
    (leaves && (has_gateway || !is_wholly_non_public(&destination))).then_some(destination)
}
