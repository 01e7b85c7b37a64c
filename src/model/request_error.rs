//! The ways in which a request can be malformed.

use super::target::TargetError;

/// Why a request could not be judged. No message quotes the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error("the request is not valid HTTP/1.1")]
    Unparsable,
    #[error("the client spoke TLS to the proxy: the proxy's URL begins with http://")]
    TlsToProxy,
    #[error("the request's head did not arrive whole within 10 seconds")]
    Incomplete,
    #[error("the request's URL is over 64 KiB")]
    UrlTooLong,
    #[error("the request's head is over 64 KiB or 100 fields")]
    HeadTooLarge,
    #[error("this is a proxy: send CONNECT HOST:PORT, or a request with a whole URL")]
    NoDestination,
    #[error("only http:// and https:// URLs are forwarded: use CONNECT for the rest")]
    Scheme,
    #[error("the URL holds a user name or password: send it in an Authorization field")]
    Userinfo,
    #[error("a CONNECT request has no body")]
    ConnectBody,
    #[error("the only transfer coding that is forwarded is chunked")]
    TransferCoding,
    #[error("the request's chunked body is malformed")]
    Chunk,
    #[error("the DNS query is malformed, or asks for something that is no host name")]
    DnsQuery,
    #[error("the client spoke SOCKS4: use SOCKS5, with a proxy URL that begins with socks5h://")]
    Socks4,
    #[error("the SOCKS5 handshake is malformed, or did not arrive whole within 10 seconds")]
    Socks5,
    #[error("the only SOCKS5 command that is served is CONNECT")]
    SocksCommand,
    #[error("the only SOCKS5 methods that are served are none, and user and password")]
    SocksMethod,
    #[error(transparent)]
    Target(#[from] TargetError),
}

super::serialize_as_text!(RequestError);
