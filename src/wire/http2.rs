//! Finds the frame boundaries in an HTTP/2 byte stream (RFC 9113 §4.1).
//!
//! hyper does not report requests that it rejects, or interim responses. The proxy counts both by
//! watching the frame headers go by. Payloads are skipped, and nothing is changed.

const FRAME_HEADER_LEN: usize = 9;
/// A client sends these bytes before its first frame (RFC 9113 §3.4).
const PREFACE_LEN: usize = 24;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    kind: u8,
    flags: u8,
    pub stream_id: u32,
}

pub struct FrameScanner {
    header: [u8; FRAME_HEADER_LEN],
    header_len: usize,
    /// The bytes that remain of the current payload, or of the preface.
    to_skip: usize,
    current: Option<Frame>,
}

impl Frame {
    /// Returns whether this frame completes a request's or a response's headers, or trailers.
    pub fn ends_headers(self) -> bool {
        matches!(self.kind, HEADERS | CONTINUATION) && self.flags & END_HEADERS != 0
    }

    /// Returns whether this frame shows that a message has got past its headers.
    pub fn is_body_or_end(self) -> bool {
        self.kind == DATA || (self.kind == HEADERS && self.flags & END_STREAM != 0)
    }
}

impl FrameScanner {
    pub fn for_client_bytes() -> Self {
        Self { to_skip: PREFACE_LEN, ..Self::for_server_bytes() }
    }

    pub fn for_server_bytes() -> Self {
        Self { header: [0; FRAME_HEADER_LEN], header_len: 0, to_skip: 0, current: None }
    }

    /// Calls `on_frame` for each frame whose last byte is in `bytes`.
    pub fn scan(&mut self, mut bytes: &[u8], mut on_frame: impl FnMut(Frame)) {
        loop {
            let skipped = self.to_skip.min(bytes.len());
            self.to_skip -= skipped;
            bytes = &bytes[skipped..];
            if self.to_skip > 0 {
                return;
            }
            if let Some(frame) = self.current.take() {
                on_frame(frame);
            }
            let copied = (FRAME_HEADER_LEN - self.header_len).min(bytes.len());
            self.header[self.header_len..][..copied].copy_from_slice(&bytes[..copied]);
            self.header_len += copied;
            bytes = &bytes[copied..];
            if self.header_len < FRAME_HEADER_LEN {
                return;
            }
            let [l0, l1, l2, kind, flags, id @ ..] = self.header;
            self.header_len = 0;
            self.to_skip = u32::from_be_bytes([0, l0, l1, l2]) as usize;
            // The highest bit of the stream id is reserved.
            self.current = Some(Frame { kind, flags, stream_id: u32::from_be_bytes(id) << 1 >> 1 });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_frames_are_found_however_the_bytes_are_split() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..200 {
            let (mut bytes, mut sent) = (vec![b'P'; PREFACE_LEN], Vec::new());
            for _ in 0..20 {
                let frame = Frame {
                    kind: random.u8(..),
                    flags: random.u8(..),
                    stream_id: random.u32(..99),
                };
                let length = random.choice([0, 1, 9, 300]).unwrap();
                bytes.extend(&u32::to_be_bytes(length)[1..]);
                bytes.extend([frame.kind, frame.flags]);
                bytes.extend(frame.stream_id.to_be_bytes());
                bytes.extend((0..length).map(|_| random.u8(..)));
                sent.push(frame);
            }
            let (mut scanner, mut found) = (FrameScanner::for_client_bytes(), Vec::new());
            for chunk in bytes.chunks(random.usize(1..40)) {
                scanner.scan(chunk, |frame| found.push(frame));
            }
            assert_eq!(found, sent);
        }
    }
}
