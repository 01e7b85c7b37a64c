//! Replaces injected secrets with asterisks in what an origin sends back, so that a sandbox cannot
//! read a secret from an origin that echoes it.
//!
//! Each byte is replaced by one byte, so no length or framing changes. `secret_search` knows the
//! forms that a secret can take.

use std::borrow::Cow;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use percent_encoding::percent_decode;

use super::body_decoder::DecoderBudget;
pub use super::grpc::MessageBoundaries;
use super::secret_search::{self, Found};

const MASK_BYTE: u8 = b'*';
/// If a chunk ends with the first bytes of a secret, they are held until the next chunk arrives. With
/// unknown framing, up to this many are released anyway, or a stream that happened to pause after
/// an `s` would stall.
const MAX_UNBUFFERED_PREFIX: usize = 4;

/// The secrets to mask in one response, and the state of its stream.
#[derive(Clone, Default)]
pub struct Mask {
    secrets: Vec<Vec<u8>>,
    /// The last bytes of the stream so far, unmasked, if they could be the start of a secret.
    tail: Vec<u8>,
    /// The masked form of the part of `tail` that has not been released.
    held: Bytes,
    framing: Framing,
    /// The memory that the sandbox's responses may use while they are decoded for masking.
    pub decoder_budget: Arc<DecoderBudget>,
}

/// What a body's reader waits for, which decides whether holding the start of a secret can stall it.
#[derive(Clone, Default)]
pub enum Framing {
    #[default]
    Unknown,
    /// The end of the body, or a delimiter that cannot be part of a secret, such as a line break.
    Delimited,
    /// The end of a gRPC message.
    Messages(MessageBoundaries),
}

impl Mask {
    pub fn new(decoder_budget: Arc<DecoderBudget>) -> Self {
        let (secrets, tail, held, framing) = Default::default();
        Self { secrets, tail, held, framing, decoder_budget }
    }

    pub fn add(&mut self, secret: impl Into<Vec<u8>>) {
        let secret = secret.into();
        if !secret.is_empty() && !self.secrets.contains(&secret) {
            self.secrets.push(secret);
        }
    }

    /// Adds each secret in UTF-16, in both byte orders.
    pub fn add_utf16_forms(&mut self) {
        for secret in self.secrets.clone() {
            let text = String::from_utf8_lossy(&secret);
            for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
                self.add(text.encode_utf16().flat_map(to_bytes).collect::<Vec<_>>());
            }
        }
    }

    pub fn contains_secret(&self, bytes: &[u8]) -> bool {
        self.is_long_enough(bytes) && !self.find(bytes).matches.is_empty()
    }

    /// Masks a text that is complete in itself. The state of the stream is not affected.
    pub fn apply(&self, bytes: &mut [u8]) {
        for range in self.find(bytes).matches {
            bytes[range].fill(MASK_BYTE);
        }
    }

    /// Masks secrets in header values, and removes any header whose name contains one.
    pub fn apply_to_headers(&self, headers: &mut HeaderMap) {
        for (_, value) in headers.iter_mut().filter(|(name, _)| name.as_str().ends_with("-bin")) {
            let items = value.as_bytes().split(|&byte| byte == b',');
            let items: Vec<_> = items.map(|item| self.mask_base64(item)).collect();
            *value = HeaderValue::from_bytes(&items.join(&b','))
                .unwrap_or(HeaderValue::from_static("*"));
        }
        for value in headers.values_mut().filter(|value| self.contains_secret(value.as_bytes())) {
            let mut bytes = value.as_bytes().to_vec();
            self.apply(&mut bytes);
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static("*"));
        }
        // Names have been put in lower case, and they can hold URL escapes but no backslash.
        let has_plain = |name: &[u8]| {
            let has = |secret: &Vec<u8>| {
                name.windows(secret.len()).any(|part| part.eq_ignore_ascii_case(secret))
            };
            self.secrets.iter().any(has)
        };
        let has_secret = |name: &[u8]| {
            self.is_long_enough(name)
                && (has_plain(name) || has_plain(&Cow::from(percent_decode(name))))
        };
        let names: Vec<_> =
            headers.keys().filter(|name| has_secret(name.as_ref())).cloned().collect();
        for name in names {
            headers.remove(name);
        }
    }

    /// Takes the next chunk of the stream, and returns the masked bytes that can be released.
    pub fn mask_chunk(&mut self, chunk: Bytes) -> Bytes {
        let ends_message = match &mut self.framing {
            Framing::Unknown => return self.advance(chunk, MAX_UNBUFFERED_PREFIX),
            Framing::Delimited => false,
            Framing::Messages(boundaries) => boundaries.is_reached_after(&chunk),
        };
        let ready = self.mask_message_part(chunk);
        let held = if ends_message { self.finish() } else { Bytes::new() };
        if held.is_empty() { ready } else { [ready, held].concat().into() }
    }

    pub fn set_framing(&mut self, framing: Framing) {
        self.framing = framing;
    }

    /// Like `mask_chunk`, but holds even the first byte of a secret. This suits a message whose
    /// reader waits for its end anyway.
    pub fn mask_message_part(&mut self, chunk: Bytes) -> Bytes {
        self.advance(chunk, 0)
    }

    /// The number of bytes that have been taken and not yet released.
    pub fn held_len(&self) -> usize {
        self.held.len()
    }

    /// Returns the bytes that were still held when the stream ended.
    pub fn finish(&mut self) -> Bytes {
        self.tail.clear();
        std::mem::take(&mut self.held)
    }

    /// Masks one value of gRPC's binary metadata, such as the details of an error.
    fn mask_base64(&self, item: &[u8]) -> Vec<u8> {
        let text = item.trim_ascii();
        let engine = if text.ends_with(b"=") { BASE64_STANDARD } else { BASE64_STANDARD_NO_PAD };
        match engine.decode(text) {
            Ok(mut bytes) if self.contains_secret(&bytes) => {
                self.apply(&mut bytes);
                engine.encode(bytes).into()
            }
            _ => item.to_vec(),
        }
    }

    fn advance(&mut self, chunk: Bytes, max_unbuffered: usize) -> Bytes {
        let released = self.tail.len() - self.held.len();
        let data = if self.tail.is_empty() {
            chunk.clone()
        } else {
            [&self.tail, &*chunk].concat().into()
        };
        let Found { matches, partial_start } = self.find(&data);
        let mut ready = chunk;
        if !matches.is_empty() || !self.held.is_empty() {
            let mut bytes = [&*self.held, &*ready].concat();
            for range in matches {
                bytes[range.start.saturating_sub(released)..range.end.saturating_sub(released)]
                    .fill(MASK_BYTE);
            }
            ready = bytes.into();
        }
        self.tail = data[partial_start.unwrap_or(data.len())..].to_vec();
        let held_len = if self.tail.len() > max_unbuffered { self.tail.len() } else { 0 };
        self.held = Bytes::copy_from_slice(&ready.split_off(ready.len().saturating_sub(held_len)));
        ready
    }

    /// An escaped secret is never shorter than the secret, so shorter input cannot contain one.
    fn is_long_enough(&self, bytes: &[u8]) -> bool {
        self.secrets.iter().any(|secret| secret.len() <= bytes.len())
    }

    fn find(&self, data: &[u8]) -> Found {
        let mut found = Found::default();
        for secret in &self.secrets {
            secret_search::find(secret, data, &mut found);
        }
        found
    }
}

#[cfg(test)]
pub(super) mod tests {
    use fastrand::Rng;

    use super::*;

    pub fn mask_of(secret: &str) -> Mask {
        let mut mask = Mask::default();
        mask.add(secret);
        mask
    }

    pub fn random_secret(random: &mut Rng) -> String {
        let alphabet: Vec<_> = "abcsuxAZ0259-_/+= %\\\"\t&é€😀".chars().collect();
        (0..random.usize(8..24)).map(|_| alphabet[random.usize(..alphabet.len())]).collect()
    }

    /// Escapes a random choice of the characters, in a random way each.
    fn escape(text: &str, escapes_letters: bool, random: &mut Rng) -> String {
        let escape_one = |character: char| {
            let plain = character.to_string();
            let is_upper = random.bool();
            let hex = |value: u16, width: usize| match is_upper {
                true => format!("{value:0width$X}"),
                false => format!("{value:0width$x}"),
            };
            match (random.u8(..4), character) {
                _ if character.is_alphanumeric() && !escapes_letters => plain,
                (0, _) if character.is_ascii() || escapes_letters => {
                    plain.bytes().map(|byte| format!("%{}", hex(byte.into(), 2))).collect()
                }
                (1, _) => plain.encode_utf16().map(|unit| format!("\\u{}", hex(unit, 4))).collect(),
                (2, ' ') => "+".into(),
                (2, '\t') => r"\t".into(),
                (2, '/' | '"' | '\\') => format!("\\{character}"),
                _ => plain,
            }
        };
        text.chars().map(escape_one).collect()
    }

    /// Returns the secret under one or two layers of escaping.
    pub fn random_echo(secret: &str, random: &mut Rng) -> String {
        let once = escape(secret, true, random);
        if random.bool() { escape(&once, false, random) } else { once }
    }

    pub fn random_split(bytes: &[u8], random: &mut Rng) -> Vec<Bytes> {
        let mut rest = Bytes::copy_from_slice(bytes);
        let max_len = [1, 7, 500][random.usize(..3)];
        let next =
            || (!rest.is_empty()).then(|| rest.split_to(random.usize(..=rest.len().min(max_len))));
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn any_mix_of_escapes_and_splits_reveals_at_most_four_bytes_and_changes_nothing_else() {
        let mut random = Rng::with_seed(7);
        for _ in 0..600 {
            let secret = random_secret(&mut random);
            let (mut text, mut expected) = (String::new(), String::new());
            for _ in 0..3 {
                let echo = random_echo(&secret, &mut random);
                let start: String = secret.chars().take(random.usize(..5)).collect();
                let other = format!("<{}>", random_echo(&start, &mut random));
                text += &format!("{other}{echo}");
                expected += &format!("{other}????{}", "*".repeat(echo.len() - 4));
            }
            let mut mask = mask_of(&secret);
            let mut seen = Vec::new();
            for chunk in random_split(text.as_bytes(), &mut random) {
                seen.extend(mask.mask_chunk(chunk));
            }
            seen.extend(mask.finish());

            assert_eq!(seen.len(), expected.len());
            let agrees = |(seen, expected): (&u8, u8)| *seen == expected || expected == b'?';
            let is_right = seen.iter().zip(expected.bytes()).all(agrees);
            assert!(is_right, "{secret}\n{text}\n{}", String::from_utf8_lossy(&seen));
        }
    }

    #[test]
    fn with_known_framing_no_split_reveals_a_byte_and_nothing_is_held_at_a_boundary() {
        let mut random = Rng::with_seed(5);
        for (framing, end) in
            [(Framing::Delimited, "\n\n"), (Framing::Messages(Default::default()), " sk-live")]
        {
            let mut mask = mask_of("sk-live/0123");
            mask.set_framing(framing);
            for _ in 0..200 {
                let echo = random_echo("sk-live/0123", &mut random);
                let prefix = [&[0][..], &((echo.len() + end.len()) as u32).to_be_bytes()].concat();
                let message = |text: &str| [&prefix, text.as_bytes(), end.as_bytes()].concat();
                let chunks = random_split(&message(&echo), &mut random).into_iter();
                let seen: Vec<u8> = chunks.flat_map(|chunk| mask.mask_chunk(chunk)).collect();
                assert_eq!(seen[5..], message(&"*".repeat(echo.len()))[5..]);
            }
        }
    }

    #[test]
    fn the_forms_that_common_encoders_write_are_masked_whole() {
        for (secret, echo) in [
            ("made-up/0123+abc", "made-up/0123%2Babc"),
            ("made-up/0123+abc", r"made-up\/0123\u002Babc"),
            ("made-up/0123+abc", "made-up%252f0123%252babc"),
            ("clé-0123", r"cl\u00c3\u00a9-0123"),
            ("clé-0123", r"cl\xc3\xa9-0123"),
            ("clé-0123", "clÃ©-0123"),
            ("abab", "ababab"),
            (&"\\".repeat(30), &"\\".repeat(60)),
        ] {
            let mut bytes = echo.as_bytes().to_vec();
            mask_of(secret).apply(&mut bytes);
            assert_eq!(bytes, "*".repeat(echo.len()).as_bytes(), "{echo}");
        }
    }

    #[test]
    fn a_chunk_that_cannot_end_in_the_start_of_a_secret_is_released_whole() {
        let mut mask = mask_of("sk-live/0123");
        for event in ["data: sk-live\n\n", "100%", r"caf\u00e", "sk-live%3", r"sk-live\n", "keys"] {
            assert_eq!(mask.mask_chunk(event.into()), event);
        }
        assert_eq!(mask.mask_chunk("a sk-live%2".into()), "a ");
    }

    #[test]
    fn a_header_whose_name_holds_a_secret_is_removed() {
        let mut headers = HeaderMap::new();
        for name in ["x-key%2f%41bc", "x-other"] {
            headers.insert(name, 1.into());
        }
        mask_of("Key/Abc").apply_to_headers(&mut headers);
        assert_eq!(headers.keys().collect::<Vec<_>>(), ["x-other"]);
    }
}
