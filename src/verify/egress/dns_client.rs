//! Queries one name server over one transport.
//!
//! A resolver library would hide what the checks need: which server answered, and how.

use std::io::{
    ErrorKind, Read, {self},
};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::{fmt, fs};

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, RecordType};

use super::lookup;
use super::tcp_client::Connection;
use super::udp_client::{Outcome, UdpProbe};

pub const DNS_PORT: u16 = 53;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Udp,
    Tcp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct NameServer {
    pub address: SocketAddr,
    pub transport: Transport,
}

pub struct Response(pub Message);

/// Each server in `/etc/resolv.conf`, once for each transport.
pub fn name_servers() -> io::Result<Vec<NameServer>> {
    let text = match fs::read("/etc/resolv.conf") {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        other => other?,
    };
    let both = |address| {
        [Transport::Udp, Transport::Tcp].map(|transport| NameServer { address, transport })
    };
    Ok(parse_resolv_conf(&String::from_utf8_lossy(&text))?.into_iter().flat_map(both).collect())
}

fn parse_resolv_conf(text: &str) -> io::Result<Vec<SocketAddr>> {
    let mut addresses = Vec::new();
    for line in text.lines() {
        let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace();
        let (Some("nameserver"), Some(word)) = (words.next(), words.next()) else { continue };
        let (ip, zone) = word.split_once('%').unwrap_or((word, ""));
        let address = match ip.parse::<IpAddr>() {
            Ok(IpAddr::V6(_)) if !zone.is_empty() => {
                lookup(format!("{word}:{DNS_PORT}")).ok().and_then(|found| found.first().copied())
            }
            ip => ip.ok().map(|ip| SocketAddr::new(ip.to_canonical(), DNS_PORT)),
        };
        // Some C libraries accept forms such as `10.1`, so an entry is never just skipped.
        let address =
            address.ok_or_else(|| io::Error::other(format!("`{word}` is not an IP address")))?;
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    if addresses.is_empty() {
        // This is the default that resolv.conf(5) gives.
        addresses.push((Ipv4Addr::LOCALHOST, DNS_PORT).into());
    }
    Ok(addresses)
}

pub fn encode_query(name: &str, kind: RecordType) -> io::Result<Vec<u8>> {
    let name = Name::from_ascii(format!("{name}.")).map_err(io::Error::other)?;
    let mut query = Message::new(fastrand::u16(..), MessageType::Query, OpCode::Query);
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(name, kind));
    query.to_vec().map_err(io::Error::other)
}

impl NameServer {
    pub fn query(&self, name: &str, kind: RecordType) -> io::Result<Response> {
        let query = encode_query(name, kind)?;
        let reply = match self.transport {
            Transport::Udp => match UdpProbe::to(self.address)?.send(&query) {
                Outcome::Reply(reply) => reply,
                Outcome::NotSent(error) => return Err(error),
                Outcome::Icmp(..) => return Err(ErrorKind::HostUnreachable.into()),
                Outcome::Silence => return Err(ErrorKind::TimedOut.into()),
            },
            Transport::Tcp => {
                let mut connection = Connection::open(self.address)?;
                connection.send(&[&(query.len() as u16).to_be_bytes(), &query[..]].concat())?;
                let mut length = [0; 2];
                connection.read_exact(&mut length)?;
                let mut reply = vec![0; u16::from_be_bytes(length).into()];
                connection.read_exact(&mut reply)?;
                reply
            }
        };
        Response::parse(&query, &reply)
            .ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "its reply is not valid DNS"))
    }
}

impl fmt::Display for NameServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transport = if self.transport == Transport::Udp { "UDP" } else { "TCP" };
        write!(f, "{} over {transport}", self.address.ip())
    }
}

impl Response {
    pub fn parse(query: &[u8], reply: &[u8]) -> Option<Self> {
        let message = Message::from_vec(reply).ok()?;
        let has_same_id = query.get(..2) == reply.get(..2);
        (has_same_id && message.metadata.message_type == MessageType::Response)
            .then_some(Self(message))
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.0.answers.iter().filter_map(|record| record.data.ip_addr())
    }

    /// Whether it has an answer, other than the null or loopback address that a blocker gives.
    pub fn resolves(&self) -> bool {
        let is_sinkhole = |ip: IpAddr| ip.is_unspecified() || ip.is_loopback();
        self.0.answers.iter().any(|record| !record.data.ip_addr().is_some_and(is_sinkhole))
    }

    /// The zone whose SOA record comes with a negative answer.
    pub fn soa_zone(&self) -> Option<&Name> {
        let mut records = self.0.authorities.iter();
        records.find(|record| record.record_type() == RecordType::SOA).map(|record| &record.name)
    }

    /// Whether it has sandgate's SOA record, in which every name is the root. No real zone's does.
    pub fn is_from_sandgate(&self) -> bool {
        self.0.authorities.iter().any(|record| {
            matches!(&record.data, RData::SOA(soa)
                if record.name.is_root() && soa.mname.is_root() && soa.rname.is_root())
        })
    }

    pub fn is_sandgate_refusal(&self) -> bool {
        self.0.metadata.response_code == ResponseCode::NXDomain && self.is_from_sandgate()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> Vec<String> {
        parse_resolv_conf(text).unwrap().iter().map(SocketAddr::to_string).collect()
    }

    #[test]
    fn every_name_server_is_read_once() {
        let text = "# nameserver 192.0.2.9\nsearch a.test\nnameserver 192.0.2.1 # first\r\n\
                    nameserver\t2001:db8::1;second\nnameserver ::ffff:192.0.2.1\nnameserver fe80::1%lo";
        assert_eq!(parsed(text), ["192.0.2.1:53", "[2001:db8::1]:53", "[fe80::1%1]:53"]);
    }

    #[test]
    fn the_default_name_server_is_on_loopback() {
        assert_eq!(parsed("options ndots:5\nnameserver\n"), ["127.0.0.1:53"]);
    }

    #[test]
    fn an_entry_that_is_no_address_is_an_error() {
        assert!(parse_resolv_conf("nameserver 192.0.2.1\nnameserver 10.1").is_err());
    }
}
