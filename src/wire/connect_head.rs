//! Reads an ordinary CONNECT request without building an HTTP server for it.
//!
//! Most connections send one such head and then become a tunnel. This file uses hyper's own parser,
//! and only ever accepts. Anything unusual or wrong is left to hyper, so there is one source of
//! refusals. A test in `proxy::h1` checks that the two agree.

use std::mem::MaybeUninit;

use http::Uri;
use http::header::{CONTENT_LENGTH, PROXY_AUTHORIZATION, TRANSFER_ENCODING};

use super::request::{authority_target, parse_credential};
use crate::model::Target;

const MAX_HEADERS: usize = 32;

#[derive(Debug, PartialEq, Eq)]
pub struct ConnectHead {
    pub target: Target,
    pub credential: Option<Vec<u8>>,
    /// The length of the head. Any further bytes belong to the tunnel.
    pub len: usize,
}

impl ConnectHead {
    /// Returns `None` unless `bytes` begins with a whole, valid CONNECT head that announces no body.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        if !bytes.starts_with(b"CONNECT ") {
            return None;
        }
        let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut []);
        let httparse::Status::Complete(len) =
            request.parse_with_uninit_headers(bytes, &mut headers).ok()?
        else {
            return None;
        };
        let find = |name: http::HeaderName| {
            request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name.as_str()))
        };
        if find(CONTENT_LENGTH).or(find(TRANSFER_ENCODING)).is_some() {
            return None;
        }
        let target = authority_target(&Uri::try_from(request.path?).ok()?).ok()?;
        let credential = find(PROXY_AUTHORIZATION).map(|header| parse_credential(header.value));
        Some(Self { target, credential, len })
    }
}
