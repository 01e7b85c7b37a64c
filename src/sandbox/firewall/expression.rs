//! One nftables rule, as the list of expressions that the kernel runs.
//!
//! Each match loads a value into a register and compares it. The attribute numbers are those of
//! `<linux/netfilter/nf_tables.h>`, for the expression that is named beside them.

use libc::{NFT_REG_1, NFT_REG_VERDICT};

use crate::wire::netlink::Attributes;

pub struct Rule(pub Attributes);

impl Rule {
    pub fn new() -> Self {
        Self(Attributes::new())
    }

    pub fn protocol(self, protocol: i32) -> Self {
        self.meta(libc::NFT_META_L4PROTO, protocol)
    }

    pub fn destination_port(self, port: u16) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, &port.to_be_bytes())
    }

    /// Matches an IPv4 destination that begins with these bytes.
    pub fn ipv4_prefix(self, prefix: &[u8]) -> Self {
        self.meta(libc::NFT_META_NFPROTO, libc::NFPROTO_IPV4).payload(
            libc::NFT_PAYLOAD_NETWORK_HEADER,
            16,
            prefix,
        )
    }

    pub fn ipv6_prefix(self, prefix: &[u8]) -> Self {
        self.meta(libc::NFT_META_NFPROTO, libc::NFPROTO_IPV6).payload(
            libc::NFT_PAYLOAD_NETWORK_HEADER,
            24,
            prefix,
        )
    }

    pub fn accept(self) -> Self {
        let verdict = Attributes::new().nested(2, &Attributes::new().number(1, libc::NF_ACCEPT));
        self.then("immediate", &Attributes::new().number(1, NFT_REG_VERDICT).nested(2, &verdict))
    }

    pub fn redirect(self, port: u16) -> Self {
        let port = Attributes::new().number(1, NFT_REG_1).nested(2, &value(&port.to_be_bytes()));
        self.then("immediate", &port).then("redir", &Attributes::new().number(1, NFT_REG_1))
    }

    pub fn log(self, group: u16) -> Self {
        self.then("log", &Attributes::new().bytes(1, &group.to_be_bytes()))
    }

    fn meta(self, key: i32, wanted: i32) -> Self {
        self.then("meta", &Attributes::new().number(1, NFT_REG_1).number(2, key))
            .equals(&[wanted as u8])
    }

    fn payload(self, header: i32, offset: i32, wanted: &[u8]) -> Self {
        let place = Attributes::new().number(1, NFT_REG_1).number(2, header).number(3, offset);
        self.then("payload", &place.number(4, wanted.len() as i32)).equals(wanted)
    }

    fn equals(self, wanted: &[u8]) -> Self {
        let comparison = Attributes::new().number(1, NFT_REG_1).number(2, libc::NFT_CMP_EQ);
        self.then("cmp", &comparison.nested(3, &value(wanted)))
    }

    fn then(self, name: &str, settings: &Attributes) -> Self {
        Self(self.0.nested(1, &Attributes::new().text(1, name).nested(2, settings)))
    }
}

fn value(bytes: &[u8]) -> Attributes {
    Attributes::new().bytes(1, bytes)
}
