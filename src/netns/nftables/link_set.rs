//! Sets in which the kernel keeps a counter or a rate limit for each link that packets arrive on.
//!
//! The key is the link's name. With its index as the key, a saved copy of the ruleset could not be
//! loaded once the link is gone.
//!
//! Rules add the elements. The library cannot parse an element's counter, so its attribute numbers
//! are copied from `<linux/netfilter/nf_tables.h>`.

use std::convert::Infallible;
use std::time::Duration;

use netlink_packet_core::{NLA_HEADER_SIZE, NetlinkDeserializable, NetlinkHeader, NlasIterator};
use netlink_packet_netfilter::nftables::{SetAttribute, SetDescription, SetFlags, SetMessage};

const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_LIST_ELEM: u16 = 1;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_EXPR: u16 = 7;
const NFTA_DATA_VALUE: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_COUNTER_PACKETS: u16 = 2;
/// The length of the netfilter header, which comes before a message's attributes.
const HEADER_LEN: usize = 4;

/// The number of the type `ifname` in `nft`. The kernel only stores it.
const LINK_NAME_TYPE: u32 = 41;
const MAX_LINKS: u32 = 65_535;

#[derive(Clone, Copy)]
pub struct LinkSet {
    pub name: &'static str,
    /// An element is deleted when no packet has updated it for this long.
    pub timeout: Duration,
}

/// The name and the packet count of each link in one message of a set's dump.
pub(super) struct PacketCounts(pub Vec<(Vec<u8>, u64)>);

impl LinkSet {
    /// `id` must differ among the sets of one transaction.
    pub(super) fn message(&self, table: &str, id: u32) -> SetMessage {
        // This note tells `nft list` that the key is in the machine's byte order.
        let byte_order = [&[0, 4], &1u32.to_ne_bytes()[..]].concat();
        let attributes = vec![
            SetAttribute::Table(table.into()),
            SetAttribute::Name(self.name.into()),
            SetAttribute::Id(id),
            SetAttribute::Flags(SetFlags::from_bits_retain(
                (libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL) as u32,
            )),
            SetAttribute::KeyType(LINK_NAME_TYPE),
            SetAttribute::KeyLen(libc::IFNAMSIZ as u32),
            SetAttribute::Timeout(self.timeout.as_millis() as u64),
            SetAttribute::Description(vec![SetDescription::Size(MAX_LINKS)]),
            SetAttribute::UserData(byte_order),
        ];
        SetMessage { attributes }
    }
}

impl NetlinkDeserializable for PacketCounts {
    type Error = Infallible;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        let lists =
            values(payload.get(HEADER_LEN..).unwrap_or_default(), NFTA_SET_ELEM_LIST_ELEMENTS);
        let counts = lists.flat_map(|list| values(list, NFTA_LIST_ELEM)).filter_map(|element| {
            let link = nested(element, &[NFTA_SET_ELEM_KEY, NFTA_DATA_VALUE])?;
            let packets =
                nested(element, &[NFTA_SET_ELEM_EXPR, NFTA_EXPR_DATA, NFTA_COUNTER_PACKETS])?;
            Some((
                link.split(|&byte| byte == 0).next()?.into(),
                u64::from_be_bytes(*packets.first_chunk()?),
            ))
        });
        Ok(Self(counts.collect()))
    }
}

/// Returns the value of each attribute of one kind.
fn values(attributes: &[u8], kind: u16) -> impl Iterator<Item = &[u8]> {
    let attributes = NlasIterator::new(attributes).map_while(Result::ok);
    attributes.filter(move |attribute| attribute.kind() == kind).map(|attribute| {
        let length = attribute.length().into();
        attribute.into_inner().get(NLA_HEADER_SIZE..length).unwrap_or_default()
    })
}

fn nested<'a>(attributes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    path.iter().try_fold(attributes, |attributes, &kind| values(attributes, kind).next())
}
