//! Masks secrets in the frames that a WebSocket server sends (RFC 6455 §5).
//!
//! A secret may span the fragments of a message, so bytes that could start one move to the next
//! fragment. An intermediary may change fragments when no extension is in use (§5.4).

use bytes::{Buf, Bytes};

use super::mask::Mask;

const FINAL: u8 = 0x80;
const CONTINUATION: u8 = 0;
const CLOSE: u8 = 8;
const PROTOCOL_ERROR: u16 = 1002;
const MAX_CONTROL_LEN: u64 = 125;

pub struct FrameMask {
    mask: Mask,
    /// The part of a frame's header, or of a control frame's payload, that has arrived.
    partial: Vec<u8>,
    frame: Option<Frame>,
    is_in_message: bool,
    has_failed: bool,
}

struct Frame {
    /// The final bit and the opcode.
    first_byte: u8,
    remaining: u64,
}

impl FrameMask {
    pub fn new(mask: Mask) -> Self {
        Self { mask, partial: Vec::new(), frame: None, is_in_message: false, has_failed: false }
    }

    /// Whether a frame could not be read. The output then ended with a close frame that says so.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// Takes the next bytes from the server, and returns the bytes for the client.
    pub fn mask_chunk(&mut self, mut chunk: Bytes) -> Bytes {
        let mut output = Vec::with_capacity(chunk.len());
        while !self.has_failed {
            if let Some(frame) = self.frame.take() {
                self.frame = self.read_payload(frame, &mut chunk, &mut output);
            }
            let Ok(byte) = chunk.try_get_u8() else { break };
            self.partial.push(byte);
            if let Some(len) = payload_len(&self.partial) {
                self.start_frame(len, &mut output);
            }
        }
        output.into()
    }

    fn start_frame(&mut self, len: u64, output: &mut Vec<u8>) {
        let (first_byte, is_xor_masked) = (self.partial[0], self.partial[1] & 0x80 != 0);
        self.partial.clear();
        let is_final = first_byte & FINAL != 0;
        // The bits that extensions use are compared along with the opcode.
        let is_valid = match first_byte & !FINAL {
            CONTINUATION => self.is_in_message,
            1 | 2 => !self.is_in_message,
            8..=10 => is_final && len <= MAX_CONTROL_LEN,
            _ => false,
        };
        if !is_valid || is_xor_masked || len > i64::MAX as u64 {
            let reason = b"sandgate cannot mask secrets in a compressed or invalid frame";
            let payload = [&PROTOCOL_ERROR.to_be_bytes()[..], reason].concat();
            write_frame(FINAL | CLOSE, &payload, output);
            self.has_failed = true;
            return;
        }
        if !is_control(first_byte) {
            self.is_in_message = !is_final;
            if is_final {
                write_header(first_byte, len + self.mask.held_len() as u64, output);
            }
        }
        self.frame = Some(Frame { first_byte, remaining: len });
    }

    /// Returns the frame if more of its payload is to come.
    fn read_payload(
        &mut self,
        mut frame: Frame,
        chunk: &mut Bytes,
        output: &mut Vec<u8>,
    ) -> Option<Frame> {
        let part = chunk.split_to(frame.remaining.min(chunk.len() as u64) as usize);
        frame.remaining -= part.len() as u64;
        let is_complete = frame.remaining == 0;
        if is_control(frame.first_byte) {
            self.partial.extend_from_slice(&part);
            if is_complete {
                self.mask.apply(&mut self.partial);
                write_frame(frame.first_byte, &std::mem::take(&mut self.partial), output);
            }
        } else if frame.first_byte & FINAL != 0 {
            output.extend_from_slice(&self.mask.mask_message_part(part));
            if is_complete {
                output.extend_from_slice(&self.mask.finish());
            }
        } else if is_complete || !part.is_empty() {
            // How much of this fragment will be held is not known yet, so each part is a fragment.
            write_frame(frame.first_byte, &self.mask.mask_message_part(part), output);
            frame.first_byte = CONTINUATION;
        }
        (!is_complete).then_some(frame)
    }
}

fn is_control(first_byte: u8) -> bool {
    first_byte & 0x08 != 0
}

/// Returns the length that a header states, once enough of the header has arrived.
fn payload_len(header: &[u8]) -> Option<u64> {
    let mut extended = header.get(2..)?;
    match header[1] & 0x7f {
        126 => extended.try_get_u16().ok().map(u64::from),
        127 => extended.try_get_u64().ok(),
        len => Some(len.into()),
    }
}

fn write_header(first_byte: u8, len: u64, output: &mut Vec<u8>) {
    let (short_len, extended_len) = match len {
        0..126 => (len as u8, 0),
        126..=0xffff => (126, 2),
        _ => (127, 8),
    };
    output.extend_from_slice(&[first_byte, short_len]);
    output.extend_from_slice(&len.to_be_bytes()[8 - extended_len..]);
}

fn write_frame(first_byte: u8, payload: &[u8], output: &mut Vec<u8>) {
    write_header(first_byte, payload.len() as u64, output);
    output.extend_from_slice(payload);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::mask::tests::{mask_of, random_echo, random_secret, random_split};

    /// Returns the opcode and payload of each message and control frame, in the order they end.
    fn messages(mut stream: &[u8]) -> Vec<(u8, Vec<u8>)> {
        let (mut complete, mut open) = (Vec::new(), None);
        while let Some(&first_byte) = stream.first() {
            let header = |len: usize| Some((len, payload_len(&stream[..len])? as usize));
            let (header_len, len) = (2..).find_map(header).unwrap();
            let payload = &stream[header_len..][..len];
            stream = &stream[header_len + len..];
            let opcode = first_byte & !FINAL;
            if is_control(opcode) {
                complete.push((opcode, payload.to_vec()));
                continue;
            }
            assert_eq!(opcode == CONTINUATION, open.is_some());
            open.get_or_insert((opcode, Vec::new())).1.extend(payload);
            complete.extend(open.take_if(|_| first_byte & FINAL != 0));
        }
        complete
    }

    #[test]
    fn a_secret_is_masked_whole_under_any_fragments_pings_and_splits() {
        let mut random = fastrand::Rng::with_seed(11);
        for _ in 0..200 {
            let secret = random_secret(&mut random);
            let (mut stream, mut expected) = (Vec::new(), Vec::new());
            for opcode in [1, 2] {
                let echo = random_echo(&secret, &mut random);
                let start = secret.chars().next().unwrap();
                let fragments = random_split(format!("<{echo}>{start}").as_bytes(), &mut random);
                for (index, fragment) in fragments.iter().enumerate() {
                    if random.u8(..20) == 0 {
                        write_frame(FINAL | 9, secret.as_bytes(), &mut stream);
                        expected.push((9, vec![b'*'; secret.len()]));
                    }
                    let last = if index + 1 == fragments.len() { FINAL } else { 0 };
                    write_frame(last | if index == 0 { opcode } else { 0 }, fragment, &mut stream);
                }
                expected.push((opcode, format!("<{}>{start}", "*".repeat(echo.len())).into()));
            }
            let mut mask = FrameMask::new(mask_of(&secret));
            let chunks = random_split(&stream, &mut random).into_iter();
            let seen: Vec<u8> = chunks.flat_map(|chunk| mask.mask_chunk(chunk)).collect();
            assert_eq!(messages(&seen), expected, "{secret}");
        }
    }

    #[test]
    fn a_long_frame_is_unchanged_and_an_unreadable_one_closes_the_connection() {
        let long = [&b"\x82\x7f\0\0\0\0\0\x01\0\0"[..], &[b'.'; 0x10000]].concat();
        for bad in [&b"\xc1\x02hi"[..], b"\x81\x82abcdhi", b"\x80\x02hi", b"\x09\x02hi"] {
            let mut mask = FrameMask::new(mask_of("secret"));
            let seen = mask.mask_chunk([&long, bad, b"\x81\x02hi"].concat().into());
            let rest = messages(seen.strip_prefix(&long[..]).unwrap());
            assert!(mask.has_failed() && matches!(rest[..], [(CLOSE, _)]), "{rest:?}");
        }
    }
}
