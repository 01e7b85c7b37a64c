//! SOCKS5 (RFC 1928), and its user and password (RFC 1929).
//!
//! Each parser takes one message off the front of its input, or returns `None` if it needs more.

use std::net::IpAddr;

use crate::model::{Host, HostError, RequestError, Target, TargetError};

pub const VERSION: u8 = 5;
const LOGIN_VERSION: u8 = 1;
const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

pub type Parsed<T> = Option<Result<T, RequestError>>;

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
    /// The bound address is left at zero: a sandbox has no need to know the proxy's.
    pub fn encode(self) -> [u8; 10] {
        [VERSION, self as u8, 0, IPV4, 0, 0, 0, 0, 0, 0]
    }
}

pub fn login_reply(is_accepted: bool) -> [u8; 2] {
    [LOGIN_VERSION, (!is_accepted).into()]
}

/// The best of the methods that the client offers.
pub fn greeting(input: &mut &[u8]) -> Parsed<Method> {
    if fixed(input)? != [VERSION] {
        return Some(Err(RequestError::Socks5));
    }
    let offered = counted(input)?;
    let mut served = [Method::Password, Method::Anonymous].into_iter();
    Some(served.find(|&method| offered.contains(&(method as u8))).ok_or(RequestError::SocksMethod))
}

/// The password. The user's name counts for nothing.
pub fn login(input: &mut &[u8]) -> Parsed<Vec<u8>> {
    if fixed(input)? != [LOGIN_VERSION] {
        return Some(Err(RequestError::Socks5));
    }
    let (_user, password) = (counted(input)?, counted(input)?);
    Some(Ok(password.to_vec()))
}

pub fn request(input: &mut &[u8]) -> Parsed<Target> {
    let [version, command, _reserved, kind] = fixed(input)?;
    let host = match (version, kind) {
        (VERSION, IPV4) => Ok(IpAddr::from(fixed::<4>(input)?).into()),
        (VERSION, IPV6) => Ok(IpAddr::from(fixed::<16>(input)?).into()),
        (VERSION, NAME) => {
            str::from_utf8(counted(input)?).map_or(Err(HostError::Character), str::parse)
        }
        _ => return Some(Err(RequestError::Socks5)),
    };
    Some(match (host, u16::from_be_bytes(fixed(input)?)) {
        _ if command != CONNECT => Err(RequestError::SocksCommand),
        (Err(error), _) => Err(TargetError::from(error).into()),
        (_, 0) => Err(TargetError::Port.into()),
        (Ok(host), port) => Ok(Target { host, port }),
    })
}

/// What a probe sends: a greeting, and its request right behind it.
pub fn connect_request(Target { host, port }: &Target) -> Vec<u8> {
    let address = match host {
        Host::Ip(IpAddr::V4(ip)) => [&[IPV4], &ip.octets()[..]].concat(),
        Host::Ip(IpAddr::V6(ip)) => [&[IPV6], &ip.octets()[..]].concat(),
        Host::Name(name) => [&[NAME, name.as_str().len() as u8], name.as_str().as_bytes()].concat(),
    };
    [&[VERSION, 1, Method::Anonymous as u8, VERSION, CONNECT, 0], &address[..], &port.to_be_bytes()]
        .concat()
}

fn fixed<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}

fn counted<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let [count] = fixed(input)?;
    input.split_off(..usize::from(count))
}
