//! What a connection may carry, and what it was seen to carry.

use super::host::Host;

super::words! {
    /// What a rule lets a connection carry.
    Protocol {
        Tls = "tls",
        Http = "http",
        Tcp = "tcp",
    }
}

impl Protocol {
    pub fn default_for(port: u16) -> Self {
        match port {
            443 => Self::Tls,
            80 => Self::Http,
            _ => Self::Tcp,
        }
    }
}

/// What a client sends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    /// A ClientHello, and its server name.
    Tls(Option<Host>),
    /// An HTTP request, and its host if it names exactly one.
    Http(Option<Host>),
    /// The same, inside TLS that the proxy has ended.
    Https(Option<Host>),
    /// Bytes that are not TLS, and that the proxy does not parse.
    Opaque,
    /// The start of a protocol that the proxy must read, and cannot.
    Malformed,
    /// UDP, which no rule lets out.
    Datagram,
}
