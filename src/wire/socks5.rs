//! Parses and writes SOCKS5 messages (RFC 1928), with user name and password authentication (RFC
//! 1929).
//!
//! Each parser consumes one message from the front of its input. `inbound::socks5` drives the
//! handshake.

use std::net::IpAddr;

use crate::model::{Host, HostError, RequestError, Target, TargetError};

pub const VERSION: u8 = 5;
const LOGIN_VERSION: u8 = 1;
const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const DOMAIN_NAME: u8 = 3;
const IPV6: u8 = 4;

/// The result of a parser: `None` means that it needs more bytes.
pub type Parsed<T> = Option<Result<T, RequestError>>;

/// An authentication method.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Anonymous = 0,
    Password = 2,
    NoneAcceptable = 0xff,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyCode {
    Succeeded = 0,
    Failed = 1,
    NotAllowed = 2,
    NetworkUnreachable = 3,
    HostUnreachable = 4,
    ConnectionRefused = 5,
    CommandNotSupported = 7,
}

impl Method {
    pub fn encode(self) -> [u8; 2] {
        [VERSION, self as u8]
    }
}

impl ReplyCode {
    /// Encodes the reply with a bound address of zero, because a sandbox does not need to know the
    /// proxy's outbound address.
    pub fn encode(self) -> [u8; 10] {
        [VERSION, self as u8, 0, IPV4, 0, 0, 0, 0, 0, 0]
    }
}

pub fn password_reply(is_accepted: bool) -> [u8; 2] {
    [LOGIN_VERSION, (!is_accepted).into()]
}

/// Parses the client's greeting and chooses a method. A password is preferred, since it can carry a
/// token.
pub fn parse_greeting(input: &mut &[u8]) -> Parsed<Method> {
    if take_array(input)? != [VERSION] {
        return Some(Err(RequestError::Socks5));
    }
    let offered = take_length_prefixed(input)?;
    let mut supported = [Method::Password, Method::Anonymous].into_iter();
    Some(
        supported
            .find(|&method| offered.contains(&(method as u8)))
            .ok_or(RequestError::SocksMethod),
    )
}

/// Parses the authentication request and returns the password. The user name is ignored.
pub fn parse_password(input: &mut &[u8]) -> Parsed<Vec<u8>> {
    if take_array(input)? != [LOGIN_VERSION] {
        return Some(Err(RequestError::Socks5));
    }
    let (_user, password) = (take_length_prefixed(input)?, take_length_prefixed(input)?);
    Some(Ok(password.to_vec()))
}

pub fn parse_request(input: &mut &[u8]) -> Parsed<Target> {
    let [version, command, _reserved, address_type] = take_array(input)?;
    let host = match (version, address_type) {
        (VERSION, IPV4) => Ok(IpAddr::from(take_array::<4>(input)?).into()),
        (VERSION, IPV6) => Ok(IpAddr::from(take_array::<16>(input)?).into()),
        (VERSION, DOMAIN_NAME) => str::from_utf8(take_length_prefixed(input)?)
            .map_or(Err(HostError::Character), str::parse),
        _ => return Some(Err(RequestError::Socks5)),
    };
    Some(match (host, u16::from_be_bytes(take_array(input)?)) {
        _ if command != CONNECT => Err(RequestError::SocksCommand),
        (Err(error), _) => Err(TargetError::from(error).into()),
        (_, 0) => Err(TargetError::Port.into()),
        (Ok(host), port) => Ok(Target { host, port }),
    })
}

/// Builds what a probe sends: a greeting, followed at once by a CONNECT request.
pub fn connect_request(Target { host, port }: &Target) -> Vec<u8> {
    let address = match host {
        Host::Ip(IpAddr::V4(ip)) => [&[IPV4], &ip.octets()[..]].concat(),
        Host::Ip(IpAddr::V6(ip)) => [&[IPV6], &ip.octets()[..]].concat(),
        Host::Name(name) => {
            [&[DOMAIN_NAME, name.as_str().len() as u8], name.as_str().as_bytes()].concat()
        }
    };
    [&[VERSION, 1, Method::Anonymous as u8, VERSION, CONNECT, 0], &address[..], &port.to_be_bytes()]
        .concat()
}

fn take_array<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}

fn take_length_prefixed<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let [count] = take_array(input)?;
    input.split_off(..usize::from(count))
}
