//! The kernel's reports of the UDP packets that a sandbox's firewall has dropped (NFLOG).

use std::net::{IpAddr, SocketAddr};

use super::netlink::{attribute, messages};

const PACKET: u16 = (libc::NFNL_SUBSYS_ULOG << 8 | libc::NFULNL_MSG_PACKET) as u16;
const FIXED_LEN: usize = 4;

pub struct Dropped {
    /// Counts up by one, so a gap shows how many reports were lost.
    pub sequence: u32,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

pub fn reports(datagram: &[u8]) -> impl Iterator<Item = Dropped> {
    messages(datagram).filter(|(kind, _)| *kind == PACKET).filter_map(|(_, body)| {
        let field = |kind: i32| attribute(body.get(FIXED_LEN..)?, kind as u16);
        let sequence = u32::from_be_bytes(*field(libc::NFULA_SEQ)?.first_chunk()?);
        let (source, destination) = endpoints(field(libc::NFULA_PAYLOAD)?)?;
        Some(Dropped { sequence, source, destination })
    })
}

/// Reads the IP and UDP headers. Without privilege a process can add no IPv6 extension header.
fn endpoints(packet: &[u8]) -> Option<(SocketAddr, SocketAddr)> {
    fn address<const N: usize>(packet: &[u8], at: usize) -> Option<IpAddr>
    where
        IpAddr: From<[u8; N]>,
    {
        Some((*packet.get(at..)?.first_chunk()?).into())
    }
    let (source, destination, header_len) = match packet.first()? {
        first @ 0x45..=0x4f => {
            (address::<4>(packet, 12)?, address::<4>(packet, 16)?, usize::from(first & 0xf) * 4)
        }
        0x60..=0x6f => (address::<16>(packet, 8)?, address::<16>(packet, 24)?, 40),
        _ => return None,
    };
    let &[a, b, c, d] = packet.get(header_len..)?.first_chunk()?;
    Some((
        (source, u16::from_be_bytes([a, b])).into(),
        (destination, u16::from_be_bytes([c, d])).into(),
    ))
}
