//! Replaces injected secrets with asterisks in what an origin sends back, so that a sandbox cannot
//! read a secret from an origin that echoes it.
//!
//! Each byte is replaced by one byte, so no length or framing changes.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use memchr::memmem;

const MASK_BYTE: u8 = b'*';
/// If a chunk ends with the first bytes of a secret, they are held until the next chunk arrives. Up
/// to this many are released anyway, or a stream that happened to pause after an `s` would stall.
const MAX_UNBUFFERED_PREFIX: usize = 4;

/// The secrets to mask in one response, and the state of its stream.
#[derive(Clone, Default)]
pub struct Mask {
    secrets: Vec<Vec<u8>>,
    /// The last bytes of the stream so far, if they could be the start of a secret.
    tail: Vec<u8>,
    /// The number of bytes of `tail` that have already been released.
    tail_released: usize,
}

impl Mask {
    pub fn add(&mut self, secret: impl Into<Vec<u8>>) {
        let secret = secret.into();
        if !secret.is_empty() && !self.secrets.contains(&secret) {
            self.secrets.push(secret);
            // The longest secret is masked first, because it may contain a shorter one.
            self.secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        }
    }

    pub fn contains_secret(&self, bytes: &[u8]) -> bool {
        self.secrets.iter().any(|secret| memmem::find(bytes, secret).is_some())
    }

    /// Masks secrets in header values, and removes any header whose name contains one.
    pub fn apply_to_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut().filter(|value| self.contains_secret(value.as_bytes())) {
            let mut bytes = value.as_bytes().to_vec();
            self.mask_in_place(&mut bytes);
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static("*"));
        }
        let contains_secret = |name: &str| {
            self.secrets
                .iter()
                .any(|n| memmem::find(name.as_bytes(), &n.to_ascii_lowercase()).is_some())
        };
        let names: Vec<_> =
            headers.keys().filter(|name| contains_secret(name.as_str())).cloned().collect();
        for name in names {
            headers.remove(name);
        }
    }

    /// Takes the next chunk of the stream, and returns the masked bytes that can be released.
    pub fn mask_chunk(&mut self, chunk: Bytes) -> Bytes {
        let data = if self.tail.is_empty() && !self.contains_secret(&chunk) {
            chunk
        } else {
            let mut joined = [&self.tail[..], &chunk].concat();
            self.mask_in_place(&mut joined);
            joined.into()
        };
        let partial_len =
            self.secrets.iter().map(|secret| partial_match_len(&data, secret)).max().unwrap_or(0);
        let tail_start = data.len() - partial_len;
        let end = if partial_len > MAX_UNBUFFERED_PREFIX {
            tail_start.max(self.tail_released)
        } else {
            data.len()
        };
        let ready = data.slice(self.tail_released..end);
        self.tail = data[tail_start..].to_vec();
        self.tail_released = end - tail_start;
        ready
    }

    /// Returns the bytes that were still held when the stream ended.
    pub fn finish(&mut self) -> Bytes {
        Bytes::from(std::mem::take(&mut self.tail)).slice(std::mem::take(&mut self.tail_released)..)
    }

    fn mask_in_place(&self, bytes: &mut [u8]) {
        for secret in &self.secrets {
            let starts: Vec<_> = memmem::find_iter(bytes, secret).collect();
            for start in starts {
                bytes[start..start + secret.len()].fill(MASK_BYTE);
            }
        }
    }
}

/// Returns the length of the longest suffix of `bytes` that is a proper prefix of `secret`.
fn partial_match_len(bytes: &[u8], secret: &[u8]) -> usize {
    let end = &bytes[bytes.len().saturating_sub(secret.len() - 1)..];
    let start = memchr::memchr_iter(secret[0], end).find(|&at| secret.starts_with(&end[at..]));
    start.map_or(0, |at| end.len() - at)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_chunking_keeps_the_length_and_reveals_at_most_four_bytes_of_a_secret() {
        const SECRET: &str = "sk-sk-0123456789";
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..2000 {
            let parts = ["s", "sk-", "sk-sk-01", "text", SECRET];
            let text: String = (0..8).map(|_| parts[random.usize(..parts.len())]).collect();
            let mut mask = Mask::default();
            let mut rest = Bytes::from(text.clone());
            let mut seen = Vec::new();
            mask.add(SECRET);
            while !rest.is_empty() {
                seen.extend(mask.mask_chunk(rest.split_to(random.usize(..=rest.len().min(20)))));
            }
            seen.extend(mask.finish());

            let expected = text.replace(SECRET, "????************");
            assert_eq!(seen.len(), expected.len());
            let agrees = |(seen, expected): (&u8, u8)| *seen == expected || expected == b'?';
            assert!(seen.iter().zip(expected.bytes()).all(agrees), "{}", seen.escape_ascii());
        }
    }
}
