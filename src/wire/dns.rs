//! Parses a sandbox's DNS query and writes the response.
//!
//! `inbound::dns` chooses the answer. Queries are never forwarded, so only a few answers exist.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::rdata::SOA;
use hickory_proto::rr::{self, RData, Record, RecordType};

use crate::model::{Host, Name};

const ADDRESS_TTL: u32 = 30;
/// The TTL of a negative answer is short, so that a name resolves as soon as the policy allows it.
const NEGATIVE_TTL: u32 = 1;

/// A standard query with exactly one question.
pub struct Query(Message);

/// The name that a query asks about.
pub enum QueryName {
    Name(Name),
    /// The name is `localhost` or a subdomain of it (RFC 6761 §6.3).
    Loopback,
    /// The name is not a valid host name.
    Invalid,
}

pub enum Answer {
    /// The name exists, with this address and no other record.
    Address(Ipv4Addr),
    Loopback,
    /// The response is NXDOMAIN. REFUSED is never used, because musl retries it until it times out.
    NoSuchName,
}

impl Query {
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let message = Message::from_vec(packet).ok()?;
        let is_standard_query = message.metadata.message_type == MessageType::Query
            && message.metadata.op_code == OpCode::Query;
        (is_standard_query && message.queries.len() == 1).then_some(Self(message))
    }

    pub fn record_type(&self) -> RecordType {
        self.0.queries[0].query_type()
    }

    /// Returns the address that a reverse (PTR) lookup asks about.
    pub fn reverse_address(&self) -> Option<IpAddr> {
        Some(self.0.queries[0].name().parse_arpa_name().ok()?.addr())
    }

    pub fn name(&self) -> QueryName {
        let name = self.0.queries[0].name();
        // On the wire a label may contain any byte, even a dot. Such a name must not be mistaken
        // for the host name that its joined labels would spell.
        let is_plain = name.iter().flatten().all(|&byte| byte.is_ascii() && byte != b'.');
        let labels: Vec<_> = name.iter().map(String::from_utf8_lossy).collect();
        match labels.join(".").parse() {
            Ok(Host::Name(name)) if is_plain => match name.suffixes().last() {
                Some("localhost") => QueryName::Loopback,
                _ => QueryName::Name(name),
            },
            _ => QueryName::Invalid,
        }
    }

    pub fn respond(self, answer: &Answer) -> Option<Vec<u8>> {
        let mut response = Message::response(self.0.metadata.id, OpCode::Query);
        response.metadata.recursion_desired = self.0.metadata.recursion_desired;
        response.metadata.recursion_available = true;
        let address: Option<IpAddr> = match (answer, self.record_type()) {
            (Answer::Address(address), RecordType::A) => Some((*address).into()),
            (Answer::Loopback, RecordType::A) => Some(Ipv4Addr::LOCALHOST.into()),
            (Answer::Loopback, RecordType::AAAA) => Some(Ipv6Addr::LOCALHOST.into()),
            _ => None,
        };
        if matches!(answer, Answer::NoSuchName) {
            response.metadata.response_code = ResponseCode::NXDomain;
        }
        let name = self.0.queries[0].name().clone();
        match address {
            Some(address) => {
                response.add_answer(Record::from_rdata(name, ADDRESS_TTL, address.into()))
            }
            None => {
                // The SOA record tells resolvers how long to cache a negative answer (RFC 2308).
                let root = rr::Name::root;
                let soa = RData::SOA(SOA::new(root(), root(), 1, 0, 0, 0, NEGATIVE_TTL));
                response.add_authority(Record::from_rdata(root(), NEGATIVE_TTL, soa))
            }
        };
        response.add_queries(self.0.queries);
        response.to_vec().ok()
    }
}
