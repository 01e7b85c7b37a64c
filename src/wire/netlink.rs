//! Netlink's framing (netlink(7)): messages that hold a fixed part and nested attributes.

const HEADER_LEN: usize = 16;
const ATTRIBUTE_HEADER_LEN: usize = 4;
const NESTED: u16 = 0x8000;
const KIND_MASK: u16 = 0x3fff;

pub const REQUEST: u16 = libc::NLM_F_REQUEST as u16;
pub const ACKNOWLEDGED: u16 = REQUEST | libc::NLM_F_ACK as u16;
pub const CREATE: u16 = ACKNOWLEDGED | libc::NLM_F_CREATE as u16;

#[derive(Clone, Default)]
pub struct Attributes(Vec<u8>);

pub struct Message {
    pub kind: u16,
    pub flags: u16,
    pub body: Vec<u8>,
}

impl Attributes {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend(((ATTRIBUTE_HEADER_LEN + value.len()) as u16).to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    /// In network byte order, as netfilter wants it.
    pub fn number(self, kind: u16, value: i32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn nested(self, kind: u16, inner: &Self) -> Self {
        self.bytes(kind | NESTED, &inner.0)
    }
}

impl Message {
    pub fn new(kind: u16, flags: u16, fixed: &[u8], attributes: &Attributes) -> Self {
        Self { kind, flags, body: [fixed, &attributes.0].concat() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let length = ((HEADER_LEN + self.body.len()) as u32).to_ne_bytes();
        [&length[..], &self.kind.to_ne_bytes(), &self.flags.to_ne_bytes(), &[0; 8], &self.body]
            .concat()
    }
}

/// The kind and the body of each message in a datagram.
pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let &[a, b, c, d, e, f] = datagram.first_chunk()?;
        let body = take(&mut datagram, HEADER_LEN, u32::from_ne_bytes([a, b, c, d]) as usize)?;
        Some((u16::from_ne_bytes([e, f]), body))
    })
}

/// The value of one attribute, in the part of a message that follows its fixed part.
pub fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let &[a, b, c, d] = attributes.first_chunk()?;
        let value = take(&mut attributes, ATTRIBUTE_HEADER_LEN, u16::from_ne_bytes([a, b]).into())?;
        if u16::from_ne_bytes([c, d]) & KIND_MASK == wanted {
            return Some(value);
        }
    }
}

/// Takes one padded item off the front, and returns what follows its header.
fn take<'a>(bytes: &mut &'a [u8], header_len: usize, length: usize) -> Option<&'a [u8]> {
    let content = bytes.get(header_len..length)?;
    *bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
    Some(content)
}
