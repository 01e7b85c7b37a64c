//! Splits a netlink datagram into its messages (netlink(7)).
//!
//! `netns` uses this for the kernel's replies, and `packet_log` for firewall reports.

use std::io;

use netlink_packet_core::{NetlinkBuffer, NetlinkDeserializable, NetlinkMessage, NetlinkPayload};

pub fn messages<M: NetlinkDeserializable>(
    mut datagram: &[u8],
) -> impl Iterator<Item = io::Result<NetlinkPayload<M>>> {
    std::iter::from_fn(move || {
        let length = NetlinkBuffer::new_checked(datagram).ok()?.length() as usize;
        let message = NetlinkMessage::deserialize(datagram.get(..length)?);
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message.map(|message| message.payload).map_err(io::Error::other))
    })
}
