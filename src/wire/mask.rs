//! Blots secrets out of what an origin sends, byte for byte, so that no length changes.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use memchr::memmem;

const BLOT: u8 = b'*';
/// An end of a chunk that could begin a secret waits for the next. One this short goes on, or a
/// stream that happens to pause after an `s` would stall.
const MAX_UNHELD: usize = 4;

#[derive(Clone, Default)]
pub struct Mask {
    needles: Vec<Vec<u8>>,
    /// The end of the stream so far, if a secret begins like that.
    tail: Vec<u8>,
    /// How much of the tail has been passed on.
    passed: usize,
}

impl Mask {
    pub fn add(&mut self, needle: impl Into<Vec<u8>>) {
        let needle = needle.into();
        if !needle.is_empty() && !self.needles.contains(&needle) {
            self.needles.push(needle);
            // One secret may be part of another.
            self.needles.sort_by_key(|needle| std::cmp::Reverse(needle.len()));
        }
    }

    pub fn finds(&self, bytes: &[u8]) -> bool {
        self.needles.iter().any(|needle| memmem::find(bytes, needle).is_some())
    }

    pub fn apply_to_headers(&self, fields: &mut HeaderMap) {
        for value in fields.values_mut().filter(|value| self.finds(value.as_bytes())) {
            let mut bytes = value.as_bytes().to_vec();
            self.blot(&mut bytes);
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static("*"));
        }
        let holds = |name: &str| {
            self.needles
                .iter()
                .any(|n| memmem::find(name.as_bytes(), &n.to_ascii_lowercase()).is_some())
        };
        let names: Vec<_> = fields.keys().filter(|name| holds(name.as_str())).cloned().collect();
        names.into_iter().for_each(|name| drop(fields.remove(name)));
    }

    /// As much of the stream as may be passed on after this chunk.
    pub fn feed(&mut self, chunk: Bytes) -> Bytes {
        let whole = if self.tail.is_empty() && !self.finds(&chunk) {
            chunk
        } else {
            let mut joined = [&self.tail[..], &chunk].concat();
            self.blot(&mut joined);
            joined.into()
        };
        let open = self.needles.iter().map(|needle| overlap(&whole, needle)).max().unwrap_or(0);
        let tail_start = whole.len() - open;
        let end = if open > MAX_UNHELD { tail_start.max(self.passed) } else { whole.len() };
        let ready = whole.slice(self.passed..end);
        (self.tail, self.passed) = (whole[tail_start..].to_vec(), end - tail_start);
        ready
    }

    /// What was held back, at the end of the stream.
    pub fn finish(&mut self) -> Bytes {
        Bytes::from(std::mem::take(&mut self.tail)).slice(std::mem::take(&mut self.passed)..)
    }

    fn blot(&self, bytes: &mut [u8]) {
        for needle in &self.needles {
            let starts: Vec<_> = memmem::find_iter(bytes, needle).collect();
            starts.into_iter().for_each(|start| bytes[start..start + needle.len()].fill(BLOT));
        }
    }
}

/// The length of the longest end of `bytes` that begins the needle, and is not all of it.
fn overlap(bytes: &[u8], needle: &[u8]) -> usize {
    let end = &bytes[bytes.len().saturating_sub(needle.len() - 1)..];
    let start = memchr::memchr_iter(needle[0], end).find(|&at| needle.starts_with(&end[at..]));
    start.map_or(0, |at| end.len() - at)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn however_a_stream_is_split_it_keeps_its_length_and_at_most_a_secrets_start_shows() {
        const SECRET: &str = "sk-sk-0123456789";
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..2000 {
            let parts = ["s", "sk-", "sk-sk-01", "text", SECRET];
            let text: String = (0..8).map(|_| parts[random.usize(..parts.len())]).collect();
            let (mut mask, mut rest, mut seen) =
                (Mask::default(), Bytes::from(text.clone()), Vec::new());
            mask.add(SECRET);
            while !rest.is_empty() {
                seen.extend(mask.feed(rest.split_to(random.usize(..=rest.len().min(20)))));
            }
            seen.extend(mask.finish());

            let expected = text.replace(SECRET, "????************");
            assert_eq!(seen.len(), expected.len());
            let agrees = |(seen, expected): (&u8, u8)| *seen == expected || expected == b'?';
            assert!(seen.iter().zip(expected.bytes()).all(agrees), "{}", seen.escape_ascii());
        }
    }
}
