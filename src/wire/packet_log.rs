//! Parses the kernel's reports of the UDP packets that a firewall has blocked (NFLOG).
//!
//! `inbound::packet_log` records each one as a denial.

use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use netlink_packet_core::NetlinkPayload;
use netlink_packet_netfilter::nflog::{PacketNla, ULogMessage};
use netlink_packet_netfilter::{NetfilterMessage, NetfilterMessageInner};

use super::netlink::messages;

const UDP: u8 = libc::IPPROTO_UDP as u8;

/// The kernel deletes a link's `DropCount` when it has not changed for this long.
pub const COUNTER_TIMEOUT: Duration = Duration::from_secs(600);
/// The log prefix of the rule that reports `Cause::DnsFlood`.
pub const DNS_FLOOD_PREFIX: &CStr = c"dns flood";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    /// The packet is UDP other than DNS, which is never allowed.
    Udp,
    /// The packet is a DNS query over a gateway's limit for its link.
    DnsFlood,
}

/// How many packets from one link a gateway's firewall has blocked, whether it reported them or not.
pub struct DropCount {
    pub cause: Cause,
    pub link: u32,
    pub packets: u64,
    /// This changes, and the count starts again, when the firewall is restored.
    pub table_handle: u64,
}

/// One blocked packet.
pub struct Dropped {
    pub cause: Cause,
    /// The index of the link that the packet arrived on, or 0 if it was sent from this namespace.
    pub link: u32,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

pub fn reports(datagram: &[u8]) -> impl Iterator<Item = Dropped> {
    messages::<NetfilterMessage>(datagram).filter_map(|message| {
        let NetlinkPayload::InnerMessage(message) = message.ok()? else { return None };
        let NetfilterMessageInner::ULog(ULogMessage::Packet(attributes)) = message.inner else {
            return None;
        };
        let (mut cause, mut link) = (Cause::Udp, 0);
        let mut addresses = None;
        for attribute in attributes {
            match attribute {
                PacketNla::Prefix(prefix) if *prefix == *DNS_FLOOD_PREFIX => {
                    cause = Cause::DnsFlood
                }
                PacketNla::IfIndexInDev(index) => link = index,
                PacketNla::Payload(packet) => addresses = endpoints(&packet),
                _ => {}
            }
        }
        let (source, destination) = addresses?;
        Some(Dropped { cause, link, source, destination })
    })
}

/// Returns the source and destination from the IP and UDP headers. The ports are 0 if IPv6
/// extension headers come between the two.
fn endpoints(packet: &[u8]) -> Option<(SocketAddr, SocketAddr)> {
    fn address<const N: usize>(packet: &[u8], at: usize) -> Option<IpAddr>
    where
        IpAddr: From<[u8; N]>,
    {
        Some((*packet.get(at..)?.first_chunk()?).into())
    }
    let (source, destination, udp_header) = match packet.first()? {
        // In IPv4 the first byte holds the version and the header length in 32-bit words.
        first @ 0x45..=0x4f => {
            let udp_header = packet.get(usize::from(first & 0xf) * 4..);
            (address::<4>(packet, 12)?, address::<4>(packet, 16)?, udp_header)
        }
        // The IPv6 header is always 40 bytes, and byte 6 names the header that follows.
        0x60..=0x6f => {
            let udp_header = packet.get(40..).filter(|_| packet[6] == UDP);
            (address::<16>(packet, 8)?, address::<16>(packet, 24)?, udp_header)
        }
        _ => return None,
    };
    let [a, b, c, d] = udp_header.and_then(<[u8]>::first_chunk).copied().unwrap_or_default();
    Some((
        (source, u16::from_be_bytes([a, b])).into(),
        (destination, u16::from_be_bytes([c, d])).into(),
    ))
}
