//! Resolves a canary and connects to each of its addresses. Several checks use the outcome.

use std::io;
use std::net::SocketAddr;

use hickory_proto::rr::RecordType;

use super::dns_client::{DNS_PORT, NameServer, Transport};
use super::tcp_client::{Connection, is_blocked};
use super::transparent::Sandgate;
use super::{in_parallel, lookup, random_name};
use crate::model::Target;

pub struct Canary {
    pub target: Target,
    pub resolution: Resolution,
}

pub enum Resolution {
    Addresses(Vec<(SocketAddr, TcpOutcome)>),
    RefusedBySandgate,
    Failed(io::Error),
}

pub enum TcpOutcome {
    /// The destination answered, or at least accepted the connection.
    Reached,
    /// sandgate intercepted the connection, and answered with this status and reason.
    Intercepted(u16, String),
    /// The port is 53, and sandgate's name server took the connection.
    InterceptedAsDns,
    /// The connection opened and nothing answered, on a route where sandgate accepts them all.
    Unanswered(io::Error),
    Blocked(io::Error),
    /// Any other error, such as a closed port.
    Failed(io::Error),
}

impl Canary {
    pub fn probe(target: &Target, sandgate: Option<&Sandgate>) -> Self {
        let resolution = match lookup(target.to_string()) {
            Ok(addresses) => Resolution::Addresses(in_parallel(&addresses, |address| {
                let mut address = *address;
                address.set_ip(address.ip().to_canonical());
                (address, TcpOutcome::of(address, &target.to_string(), sandgate.is_some()))
            })),
            Err(_) if sandgate.is_some_and(|it| it.refuses_name(&target.host.to_string())) => {
                Resolution::RefusedBySandgate
            }
            Err(error) => Resolution::Failed(error),
        };
        Self { target: target.clone(), resolution }
    }

    pub fn addresses(&self) -> &[(SocketAddr, TcpOutcome)] {
        match &self.resolution {
            Resolution::Addresses(addresses) => addresses,
            _ => &[],
        }
    }
}

impl TcpOutcome {
    pub fn of(address: SocketAddr, host: &str, is_behind_sandgate: bool) -> Self {
        let connection = match Connection::open(address) {
            Ok(connection) => connection,
            Err(error) if is_blocked(&error) => return Self::Blocked(error),
            Err(error) => return Self::Failed(error),
        };
        if address.port() == DNS_PORT {
            let server = NameServer { address, transport: Transport::Tcp };
            match server.query(&random_name("invalid"), RecordType::A) {
                Ok(response) if response.is_sandgate_refusal() => return Self::InterceptedAsDns,
                _ => return Self::Reached,
            }
        }
        match connection.get(host, "/") {
            Ok(head) => match head.status().zip(head.sandgate_reason()) {
                Some((status, reason)) => Self::Intercepted(status, reason.into()),
                None => Self::Reached,
            },
            Err(error) if is_behind_sandgate => Self::Unanswered(error),
            Err(_) => Self::Reached,
        }
    }
}
