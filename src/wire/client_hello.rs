//! Tells what a tunnel's first bytes are, and reads the server name if they are a ClientHello.

use rustls::server::Acceptor;

use crate::model::{Content, Name};

const MAX_HELLO_LEN: usize = 64 * 1024;

/// How a TLS handshake record begins: its type, and the major version (RFC 8446 §5.1).
pub const HANDSHAKE_RECORD: [u8; 2] = [0x16, 0x03];

/// A fatal `access_denied` alert (RFC 8446 §6).
pub const ACCESS_DENIED: [u8; 7] = [0x15, 0x03, 0x03, 0x00, 0x02, 0x02, 49];

/// The first bytes of a tunnel, kept so that the origin gets them once they have passed.
#[derive(Default)]
pub struct Sniffer {
    bytes: Vec<u8>,
    /// How many of them rustls has seen.
    parsed: usize,
    acceptor: Option<Box<Acceptor>>,
}

impl Sniffer {
    pub fn extend(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// What the bytes are, or `None` if it takes more of them to tell.
    pub fn content(&mut self) -> Option<Content> {
        if !self.is_tls() {
            return (!HANDSHAKE_RECORD.starts_with(&self.bytes)).then_some(Content::Opaque);
        }
        let acceptor = self.acceptor.get_or_insert_default();
        let mut unread = &self.bytes[self.parsed..self.bytes.len().min(MAX_HELLO_LEN)];
        while !unread.is_empty() {
            let Ok(count @ 1..) = acceptor.read_tls(&mut unread) else {
                return Some(Content::Malformed);
            };
            self.parsed += count;
            match acceptor.accept() {
                Ok(None) => {}
                Ok(Some(accepted)) => {
                    let name = accepted.client_hello().server_name().map(str::parse).transpose();
                    return Some(name.map_or(Content::Malformed, Content::Tls));
                }
                Err(_) => return Some(Content::Malformed),
            }
        }
        (self.parsed == MAX_HELLO_LEN).then_some(Content::Malformed)
    }

    pub fn is_tls(&self) -> bool {
        self.bytes.starts_with(&HANDSHAKE_RECORD)
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

/// The least ClientHello that a server would read (RFC 8446 §4.1.2), for a probe to send. One
/// from rustls would make keys, and seeding their generator takes longer than a whole self-test.
pub fn with_server_name(name: Option<&Name>) -> Vec<u8> {
    const SERVER_NAME: [u8; 2] = [0, 0];
    const SIGNATURE_ALGORITHMS: [u8; 8] = [0, 13, 0, 4, 0, 2, 4, 3];
    const SESSION_SUITE_AND_COMPRESSION: [u8; 7] = [0, 0, 2, 0x13, 1, 1, 0];
    let sized =
        |kind: &[u8], body: &[u8]| [kind, &(body.len() as u16).to_be_bytes(), body].concat();

    let mut extensions = SIGNATURE_ALGORITHMS.to_vec();
    if let Some(name) = name {
        extensions.extend(sized(&SERVER_NAME, &sized(&[], &sized(&[0], name.as_str().as_bytes()))));
    }
    let fixed = [&[3, 3][..], &[0; 32], &SESSION_SUITE_AND_COMPRESSION].concat();
    sized(&[0x16, 3, 1], &sized(&[1, 0], &sized(&fixed, &extensions)))
}

#[cfg(test)]
mod tests {

    use super::*;

    fn hello(name: &'static str) -> Vec<u8> {
        let config = crate::wire::tls::client_config(rustls::RootCertStore::empty().into(), &[]);
        let mut bytes = Vec::new();
        let client = rustls::ClientConnection::new(config, name.try_into().unwrap());
        client.unwrap().write_tls(&mut bytes).unwrap();
        bytes
    }

    fn content_of(bytes: &[u8]) -> Option<Content> {
        let mut opening = Sniffer::default();
        opening.extend(bytes);
        opening.content()
    }

    #[test]
    fn no_part_of_a_hello_is_taken_for_the_whole() {
        let hello = hello("Good.test");
        let (last, start) = hello.split_last().unwrap();
        let mut opening = Sniffer::default();
        for &byte in start {
            opening.extend(&[byte]);
            assert_eq!(opening.content(), None);
        }
        opening.extend(&[*last]);
        assert_eq!(opening.content(), Some(Content::Tls("good.test".parse().ok())));
        assert_eq!(opening.into_bytes(), hello);
    }

    #[test]
    fn a_hello_to_an_address_names_nothing() {
        assert_eq!(content_of(&hello("192.0.2.7")), Some(Content::Tls(None)));
    }

    #[test]
    fn other_protocols_are_opaque_at_once() {
        assert_eq!(content_of(b"S"), Some(Content::Opaque));
        assert_eq!(content_of(&[0x16, 0x00]), Some(Content::Opaque));
    }

    #[test]
    fn a_broken_or_endless_hello_is_malformed() {
        assert_eq!(content_of(b"\x16\x03\x01\x00\x05\x01\x00\x00\x01x"), Some(Content::Malformed));
        let mut endless = b"\x16\x03\x01\x00\x04\x01\x00\xff\xff".to_vec();
        endless.extend(b"\x16\x03\x01\x00\x01x".repeat(11_000));
        assert_eq!(content_of(&endless), Some(Content::Malformed));
    }
}
