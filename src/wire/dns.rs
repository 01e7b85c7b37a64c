//! A sandbox's DNS query, and the few answers that we give.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::rdata::SOA;
use hickory_proto::rr::{
    RData, Record, RecordType, {self},
};

use crate::model::{Host, Name};

const ADDRESS_TTL: u32 = 30;
/// Short, so that a name works as soon as it is allowed.
const NEGATIVE_TTL: u32 = 1;

pub struct Query(Message);

pub enum QueryName {
    Name(Name),
    /// `localhost`, or a name below it (RFC 6761 §6.3).
    Loopback,
    NoHost,
}

pub enum Answer {
    /// The name exists, with this address and no other record.
    Address(Ipv4Addr),
    Loopback,
    /// NXDOMAIN, and never REFUSED, which makes musl try again until it times out.
    NoSuchName,
}

impl Query {
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let message = Message::from_vec(packet).ok()?;
        let (kind, code) = (message.metadata.message_type, message.metadata.op_code);
        (kind == MessageType::Query && code == OpCode::Query && message.queries.len() == 1)
            .then_some(Self(message))
    }

    pub fn kind(&self) -> RecordType {
        self.0.queries[0].query_type()
    }

    /// The address that a reverse look-up is about.
    pub fn reversed(&self) -> Option<IpAddr> {
        Some(self.0.queries[0].name().parse_arpa_name().ok()?.addr())
    }

    pub fn subject(&self) -> QueryName {
        let name = self.0.queries[0].name();
        // On the wire a label may hold any byte, a dot too, and then it spells no host.
        let is_plain = name.iter().flatten().all(|&byte| byte.is_ascii() && byte != b'.');
        let labels: Vec<_> = name.iter().map(String::from_utf8_lossy).collect();
        match labels.join(".").parse() {
            Ok(Host::Name(name)) if is_plain => match name.suffixes().last() {
                Some("localhost") => QueryName::Loopback,
                _ => QueryName::Name(name),
            },
            _ => QueryName::NoHost,
        }
    }

    pub fn respond(self, answer: &Answer) -> Option<Vec<u8>> {
        let mut response = Message::response(self.0.metadata.id, OpCode::Query);
        response.metadata.recursion_desired = self.0.metadata.recursion_desired;
        response.metadata.recursion_available = true;
        let address: Option<IpAddr> = match (answer, self.kind()) {
            (Answer::Address(address), RecordType::A) => Some((*address).into()),
            (Answer::Loopback, RecordType::A) => Some(Ipv4Addr::LOCALHOST.into()),
            (Answer::Loopback, RecordType::AAAA) => Some(Ipv6Addr::LOCALHOST.into()),
            _ => None,
        };
        if matches!(answer, Answer::NoSuchName) {
            response.metadata.response_code = ResponseCode::NXDomain;
        }
        let (name, root) = (self.0.queries[0].name().clone(), rr::Name::root);
        match address {
            Some(address) => {
                response.add_answer(Record::from_rdata(name, ADDRESS_TTL, address.into()))
            }
            None => {
                let zone = RData::SOA(SOA::new(root(), root(), 1, 0, 0, 0, NEGATIVE_TTL));
                response.add_authority(Record::from_rdata(root(), NEGATIVE_TTL, zone))
            }
        };
        response.add_queries(self.0.queries);
        response.to_vec().ok()
    }
}
