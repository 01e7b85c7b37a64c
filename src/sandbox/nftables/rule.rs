//! Builds one nftables rule, as the list of expressions that the kernel runs.
//!
//! Each match loads a value into register 1 and compares it. The library has no types for some
//! expressions, so their attribute numbers are copied from `<linux/netfilter/nf_tables.h>`.

use std::net::Ipv6Addr;

use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{
    Cmp, DataAttribute, ExpressionAttribute, Expressions, Immediate, ListAttribute, Meta, MetaKey,
    Operator, Payload, Register, Verdict, VerdictAttribute,
};

const NFTA_LOG_GROUP: u16 = 1;
const NFTA_REDIR_REG_PROTO_MIN: u16 = 1;

const REGISTER: [u8; 4] = libc::NFT_REG_1.to_be_bytes();

#[derive(Clone, Default)]
pub struct Rule(Vec<Expressions>);

impl Rule {
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn expressions(&self) -> Vec<ListAttribute<ExpressionAttribute>> {
        self.0.iter().cloned().map(Into::into).collect()
    }

    /// `meta l4proto PROTOCOL`
    pub fn protocol(self, protocol: i32) -> Self {
        self.meta(MetaKey::L4Proto).equals(&[protocol as u8])
    }

    /// `th dport PORT`
    pub fn destination_port(self, port: u16) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, &port.to_be_bytes())
    }

    /// `ip daddr 127.0.0.0/8`
    pub fn ipv4_loopback(self) -> Self {
        self.family(libc::NFPROTO_IPV4).payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 16, &[127])
    }

    /// `ip6 daddr ::1`
    pub fn ipv6_loopback(self) -> Self {
        let address = Ipv6Addr::LOCALHOST.octets();
        self.family(libc::NFPROTO_IPV6).payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 24, &address)
    }

    pub fn accept(self) -> Self {
        self.verdict(libc::NF_ACCEPT)
    }

    /// `redirect to :PORT`
    pub fn redirect(self, port: u16) -> Self {
        self.immediate(Register::Reg1, DataAttribute::Value(port.to_be_bytes().into()))
            .untyped("redir", &[(NFTA_REDIR_REG_PROTO_MIN, &REGISTER)])
    }

    /// `log group GROUP`
    pub fn log(self, group: u16) -> Self {
        self.untyped("log", &[(NFTA_LOG_GROUP, &group.to_be_bytes())])
    }

    fn family(self, family: i32) -> Self {
        self.meta(MetaKey::Nfproto).equals(&[family as u8])
    }

    fn verdict(self, code: i32) -> Self {
        let code = VerdictAttribute::Code(Verdict::from(code as u32));
        self.immediate(Register::Verdict, DataAttribute::Verdict(vec![code]))
    }

    fn immediate(self, register: Register, data: DataAttribute) -> Self {
        let attributes = vec![Immediate::DestinationRegister(register), Immediate::Data(data)];
        self.then(Expressions::Immediate(attributes))
    }

    fn meta(self, key: MetaKey) -> Self {
        self.then(Expressions::Meta(vec![
            Meta::DestinationRegister(Register::Reg1),
            Meta::Key(key),
        ]))
    }

    fn payload(self, header: i32, offset: u32, wanted: &[u8]) -> Self {
        let load = vec![
            Payload::DestinationRegister(Register::Reg1),
            Payload::Base(header as u32),
            Payload::Offset(offset),
            Payload::Len(wanted.len() as u32),
        ];
        self.then(Expressions::Payload(load)).equals(wanted)
    }

    fn equals(self, value: &[u8]) -> Self {
        self.compare(Operator::Equal, value)
    }

    fn compare(self, operator: Operator, value: &[u8]) -> Self {
        self.then(Expressions::Cmp(vec![
            Cmp::SourceRegister(Register::Reg1),
            Cmp::Op(operator),
            Cmp::Data(DataAttribute::Value(value.into())),
        ]))
    }

    fn untyped(self, name: &str, attributes: &[(u16, &[u8])]) -> Self {
        let attributes =
            attributes.iter().map(|&(kind, value)| DefaultNla::new(kind, value.into())).collect();
        self.then(Expressions::Other { expression_type: name.into(), attributes })
    }

    fn then(mut self, expression: Expressions) -> Self {
        self.0.push(expression);
        self
    }
}
