//! Parses and writes protocol messages: TLS ClientHello, HTTP headers, SOCKS5, DNS and netlink.
//!
//! Everything here works on bytes in memory. `inbound`, `proxy` and `outbound` do the I/O.

pub mod body_decoder;
pub mod client_hello;
pub mod connect_head;
pub mod decompress;
pub mod dns;
pub mod git;
mod grpc;
pub mod headers;
pub mod http2;
pub mod java_store;
pub mod mask;
pub mod netlink;
pub mod nss_database;
pub mod packet_log;
pub mod proxy_header;
pub mod query;
pub mod request;
pub mod request_line;
mod secret_search;
pub mod sigv4;
pub mod socks5;
pub mod tls;
pub mod trust_store;
pub mod websocket;
