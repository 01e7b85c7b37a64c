//! Builds one nftables rule, as the list of expressions that the kernel runs.
//!
//! The comment on each method gives its equivalent in `nft` syntax.
//!
//! Each match loads a value into register 1 and compares it. The library has no types for some
//! expressions, so their attribute numbers are copied from `<linux/netfilter/nf_tables.h>`.

use std::ffi::CStr;
use std::net::Ipv6Addr;

use netlink_packet_core::{DefaultNla, Emitable};
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, ExpressionAttribute, Expressions, Immediate, ListAttribute, Meta,
    MetaKey, Operator, Payload, Register, Verdict, VerdictAttribute,
};

use super::link_set::LinkSet;

const NFTA_CT_DREG: u16 = 1;
const NFTA_CT_KEY: u16 = 2;
const NFTA_CT_SREG: u16 = 4;
const NFTA_FIB_DREG: u16 = 1;
const NFTA_FIB_RESULT: u16 = 2;
const NFTA_FIB_FLAGS: u16 = 3;
const NFTA_REJECT_TYPE: u16 = 1;
const NFTA_REJECT_ICMP_CODE: u16 = 2;
const NFTA_LOG_GROUP: u16 = 1;
const NFTA_LOG_PREFIX: u16 = 2;
const NFTA_DYNSET_SET_NAME: u16 = 1;
const NFTA_DYNSET_OP: u16 = 3;
const NFTA_DYNSET_SREG_KEY: u16 = 4;
const NFTA_DYNSET_EXPR: u16 = 7;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_LIMIT_RATE: u16 = 1;
const NFTA_LIMIT_UNIT: u16 = 2;
const NFTA_LIMIT_BURST: u16 = 3;
const NFTA_REDIR_REG_PROTO_MIN: u16 = 1;

const NFT_FIB_RESULT_OIF: u32 = 1;
const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
const NFTA_FIB_F_SADDR: u32 = 1 << 0;
const NFTA_FIB_F_DADDR: u32 = 1 << 1;
const NFTA_FIB_F_IIF: u32 = 1 << 3;
const NFTA_FIB_F_PRESENT: u32 = 1 << 5;
const IP_CT_DIR_REPLY: u8 = 1;
const TCP_SYN: u8 = 0x02;
const TCP_ACK: u8 = 0x10;

pub(super) const COUNTER: &str = "counter";
const REGISTER: [u8; 4] = libc::NFT_REG_1.to_be_bytes();

/// A token bucket for packets.
#[derive(Clone, Copy)]
pub struct Rate {
    pub per_second: u64,
    pub burst: u32,
}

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

    /// `meta l4proto != PROTOCOL`
    pub fn not_protocol(self, protocol: i32) -> Self {
        self.meta(MetaKey::L4Proto).compare(Operator::NotEqual, &[protocol as u8])
    }

    /// `th dport != PORT`
    pub fn not_destination_port(self, port: u16) -> Self {
        self.load(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2)
            .compare(Operator::NotEqual, &port.to_be_bytes())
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

    /// `ip6 saddr fe80::/10`
    pub fn link_local_source(self) -> Self {
        let address = |first| Ipv6Addr::new(first, 0, 0, 0, 0, 0, 0, 0).octets();
        self.family(libc::NFPROTO_IPV6)
            .load(libc::NFT_PAYLOAD_NETWORK_HEADER, 8, 16)
            .mask(&address(0xffc0))
            .equals(&address(0xfe80))
    }

    /// `tcp flags & (syn | ack) == syn`
    pub fn opens_tcp_connection(self) -> Self {
        self.protocol(libc::IPPROTO_TCP)
            .load(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1)
            .mask(&[TCP_SYN | TCP_ACK])
            .equals(&[TCP_SYN])
    }

    /// `icmpv6 type KIND`
    pub fn icmpv6_type(self, kind: u8) -> Self {
        let icmpv6 = self.family(libc::NFPROTO_IPV6).protocol(libc::IPPROTO_ICMPV6);
        icmpv6.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, &[kind])
    }

    /// `iifname "PREFIX*"`
    pub fn input_prefix(self, prefix: &str) -> Self {
        self.meta(MetaKey::Iifname).equals(prefix.as_bytes())
    }

    /// `iifname != "PREFIX*"`
    pub fn not_input_prefix(self, prefix: &str) -> Self {
        self.meta(MetaKey::Iifname).compare(Operator::NotEqual, prefix.as_bytes())
    }

    /// `iifname NAME`
    pub fn input_name(self, name: &str) -> Self {
        self.input_prefix(&padded(name))
    }

    /// `iifname != NAME`
    pub fn not_input_name(self, name: &str) -> Self {
        self.not_input_prefix(&padded(name))
    }

    /// `iifname lo`
    pub fn input_loopback(self) -> Self {
        self.input_name("lo")
    }

    /// `oifname "PREFIX*"`
    pub fn output_prefix(self, prefix: &str) -> Self {
        self.meta(MetaKey::Oifname).equals(prefix.as_bytes())
    }

    /// `fib saddr . iif oif missing`: the packet's source is not routed to the link it arrived on.
    pub fn forged_source(self) -> Self {
        // One byte would do for the kernel, but `nft` lists that in a form that it cannot load.
        self.fib(NFT_FIB_RESULT_OIF, NFTA_FIB_F_SADDR | NFTA_FIB_F_IIF | NFTA_FIB_F_PRESENT)
            .equals(&[0; 4])
    }

    /// `fib daddr type local`
    pub fn local_destination(self) -> Self {
        let local = u32::from(libc::RTN_LOCAL).to_ne_bytes();
        self.fib(NFT_FIB_RESULT_ADDRTYPE, NFTA_FIB_F_DADDR).equals(&local)
    }

    /// `ct direction reply`
    pub fn reply_direction(self) -> Self {
        self.connection(libc::NFT_CT_DIRECTION).equals(&[IP_CT_DIR_REPLY])
    }

    /// `ct label LABEL`
    pub fn has_label(self, label: u32) -> Self {
        self.connection(libc::NFT_CT_LABELS)
            .mask(&label_bitmap(label))
            .compare(Operator::NotEqual, &[0; 16])
    }

    /// `ct label set LABEL`, which keeps the connection's other labels.
    pub fn add_label(self, label: u32) -> Self {
        let key = libc::NFT_CT_LABELS.to_be_bytes();
        self.immediate(Register::Reg1, DataAttribute::Value(label_bitmap(label)))
            .untyped("ct", &[(NFTA_CT_SREG, &REGISTER), (NFTA_CT_KEY, &key)])
    }

    /// `counter`
    pub fn count(self) -> Self {
        self.untyped(COUNTER, &[])
    }

    pub fn drop(self) -> Self {
        self.verdict(libc::NF_DROP)
    }

    /// `reject`, with "port unreachable" in the packet's own version of ICMP.
    pub fn reject(self) -> Self {
        let kind = libc::NFT_REJECT_ICMPX_UNREACH.to_be_bytes();
        let code = [libc::NFT_REJECT_ICMPX_PORT_UNREACH as u8];
        self.untyped("reject", &[(NFTA_REJECT_TYPE, &kind), (NFTA_REJECT_ICMP_CODE, &code)])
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

    /// `log prefix PREFIX group GROUP`
    pub fn log_with_prefix(self, group: u16, prefix: &CStr) -> Self {
        let (group, prefix) = (group.to_be_bytes(), prefix.to_bytes_with_nul());
        self.untyped("log", &[(NFTA_LOG_GROUP, &group), (NFTA_LOG_PREFIX, prefix)])
    }

    /// `update @SET { iifname counter }`
    pub fn count_by_link(self, set: LinkSet) -> Self {
        self.update(set, c"counter", &[])
    }

    /// `update @SET { iifname limit rate RATE/second burst BURST packets }`
    pub fn within_link_rate(self, set: LinkSet, rate: Rate) -> Self {
        let limit: [(u16, &[u8]); 3] = [
            (NFTA_LIMIT_RATE, &rate.per_second.to_be_bytes()),
            (NFTA_LIMIT_UNIT, &1u64.to_be_bytes()),
            (NFTA_LIMIT_BURST, &rate.burst.to_be_bytes()),
        ];
        self.update(set, c"limit", &limit)
    }

    /// Runs the copy of an expression that `set` keeps for the packet's link.
    fn update(self, set: LinkSet, name: &CStr, attributes: &[(u16, &[u8])]) -> Self {
        let data = encode(attributes);
        let expression =
            encode(&[(NFTA_EXPR_NAME, name.to_bytes_with_nul()), (NFTA_EXPR_DATA, &data)]);
        let set_name = format!("{}\0", set.name);
        self.meta(MetaKey::Iifname).untyped(
            "dynset",
            &[
                (NFTA_DYNSET_SET_NAME, set_name.as_bytes()),
                (NFTA_DYNSET_OP, &libc::NFT_DYNSET_OP_UPDATE.to_be_bytes()),
                (NFTA_DYNSET_SREG_KEY, &REGISTER),
                (NFTA_DYNSET_EXPR, &expression),
            ],
        )
    }

    fn family(self, family: i32) -> Self {
        self.meta(MetaKey::Nfproto).equals(&[family as u8])
    }

    fn connection(self, key: i32) -> Self {
        self.untyped("ct", &[(NFTA_CT_DREG, &REGISTER), (NFTA_CT_KEY, &key.to_be_bytes())])
    }

    fn mask(self, mask: &[u8]) -> Self {
        self.then(Expressions::Bitwise(vec![
            Bitwise::SourceRegister(Register::Reg1),
            Bitwise::DestinationRegister(Register::Reg1),
            Bitwise::Length(mask.len() as u32),
            Bitwise::Mask(DataAttribute::Value(mask.into())),
            Bitwise::Xor(DataAttribute::Value(vec![0; mask.len()])),
        ]))
    }

    fn fib(self, result: u32, flags: u32) -> Self {
        let result = result.to_be_bytes();
        let flags = flags.to_be_bytes();
        self.untyped(
            "fib",
            &[(NFTA_FIB_DREG, &REGISTER), (NFTA_FIB_RESULT, &result), (NFTA_FIB_FLAGS, &flags)],
        )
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
        self.load(header, offset, wanted.len() as u32).equals(wanted)
    }

    fn load(self, header: i32, offset: u32, len: u32) -> Self {
        let load = vec![
            Payload::DestinationRegister(Register::Reg1),
            Payload::Base(header as u32),
            Payload::Offset(offset),
            Payload::Len(len),
        ];
        self.then(Expressions::Payload(load))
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
        let attributes = to_nlas(attributes);
        self.then(Expressions::Other { expression_type: name.into(), attributes })
    }

    fn then(mut self, expression: Expressions) -> Self {
        self.0.push(expression);
        self
    }
}

fn to_nlas(attributes: &[(u16, &[u8])]) -> Vec<DefaultNla> {
    attributes.iter().map(|&(kind, value)| DefaultNla::new(kind, value.into())).collect()
}

fn encode(attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let attributes = to_nlas(attributes);
    let mut bytes = vec![0; attributes.as_slice().buffer_len()];
    attributes.as_slice().emit(&mut bytes);
    bytes
}

/// The kernel keeps a connection's 128 labels as the bits of an array of machine words.
fn label_bitmap(label: u32) -> Vec<u8> {
    let word = |index| usize::from(index == label / usize::BITS) << (label % usize::BITS);
    (0..128 / usize::BITS).map(word).flat_map(usize::to_ne_bytes).collect()
}

/// Pads a link's name with NULs as the kernel does, so that it matches exactly, not as a prefix.
fn padded(name: &str) -> String {
    format!("{name:\0<width$}", width = libc::IFNAMSIZ)
}
