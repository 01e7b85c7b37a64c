//! Parses the kernel's reports of the UDP packets that a firewall has blocked (NFLOG).
//!
//! `inbound::packet_log` records each one as a denial.

use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::NetlinkPayload;
use netlink_packet_netfilter::nflog::{PacketNla, ULogMessage};
use netlink_packet_netfilter::{NetfilterMessage, NetfilterMessageInner};

use super::netlink::messages;

const UDP: u8 = libc::IPPROTO_UDP as u8;

/// One blocked packet.
pub struct Dropped {
    /// The number of the report. It increases by one each time, so a gap shows how many were lost.
    pub sequence: u32,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

pub fn reports(datagram: &[u8]) -> impl Iterator<Item = Dropped> {
    messages::<NetfilterMessage>(datagram).filter_map(|message| {
        let NetlinkPayload::InnerMessage(message) = message.ok()? else { return None };
        let NetfilterMessageInner::ULog(ULogMessage::Packet(attributes)) = message.inner else {
            return None;
        };
        let mut sequence = None;
        let mut addresses = None;
        for attribute in attributes {
            match attribute {
                PacketNla::Seq(number) => sequence = Some(number),
                PacketNla::Payload(packet) => addresses = endpoints(&packet),
                _ => {}
            }
        }
        let (source, destination) = addresses?;
        Some(Dropped { sequence: sequence?, source, destination })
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
