//! What a connection may carry, and what it was seen to carry.

use super::host::Host;

/// What a rule lets a connection carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Protocol {
    Tls,
    Http,
    Tcp,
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
