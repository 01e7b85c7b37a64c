//! Removes the content codings and the message compression of a response, so that it can be masked.
//!
//! It reads the encodings from the head, and rewrites the head to describe the decoded body.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, ETAG};
use http::{HeaderMap, HeaderValue, StatusCode, response};

use super::decompress::{Coding, Decompressor, Undecodable};
use super::grpc::MessageDecoder;

/// Each coding has a window of its own, so their number bounds a response's memory.
const MAX_CONTENT_CODINGS: usize = 2;
/// The memory that all decoders of one sandbox may hold.
const MAX_SANDBOX_MEMORY: usize = 256 << 20;
/// These leave a body as it is. Some S3 servers return the `aws-chunked` of an object's upload, although
/// they have removed its chunks.
const NO_CODING: [&str; 3] = ["", "identity", "aws-chunked"];
const CONTENT_CODING_HEADER: &str = "content-encoding";
const MESSAGE_CODING_HEADERS: [&str; 2] = ["grpc-encoding", "connect-content-encoding"];
/// The headers whose names start with one of these hold a checksum of the encoded bytes.
const CHECKSUM_HEADERS: [&str; 7] = [
    "content-digest",
    "content-md5",
    "digest",
    "repr-digest",
    "x-amz-checksum-",
    "x-goog-hash",
    "x-ms-blob-content-md5",
];

pub struct BodyDecoder {
    /// The first stage reads the origin's bytes, and each later one the output of the one before.
    stages: Vec<Stage>,
    changes_length: bool,
    budget: Arc<DecoderBudget>,
    /// This decoder's part of what the budget counts.
    charged: usize,
}

/// Counts the bytes that one sandbox's decoders hold, and those of its requests that await signing.
#[derive(Default)]
pub struct DecoderBudget(AtomicUsize);

/// A part of a budget, which is given back when this is dropped.
pub struct Reservation {
    budget: Arc<DecoderBudget>,
    len: usize,
}

struct Stage {
    input: Bytes,
    decoder: Decoder,
}

enum Decoder {
    Content(Decompressor),
    Messages(MessageDecoder),
}

impl BodyDecoder {
    /// Returns a decoder if the body needs one, and rewrites the head to match. A head without a
    /// body, as for HEAD or 304, is rewritten too, because a cache merges it with the decoded one.
    pub fn for_response(
        head: &mut response::Parts,
        has_body: bool,
        budget: &Arc<DecoderBudget>,
    ) -> Result<Option<Self>, Undecodable> {
        match Self::for_head(head, budget) {
            Ok(decoder) => {
                if decoder.changes_length {
                    describe_decoded(head);
                }
                Ok((has_body && !decoder.stages.is_empty()).then_some(decoder))
            }
            Err(error) if has_body => Err(error),
            Err(_) => Ok(None),
        }
    }

    fn for_head(head: &response::Parts, budget: &Arc<DecoderBudget>) -> Result<Self, Undecodable> {
        let has_type = |prefix: &str| {
            let mut types = head.headers.get_all(CONTENT_TYPE).iter();
            let is_prefix = |start: &[u8]| start.eq_ignore_ascii_case(prefix.as_bytes());
            types.any(|value| value.as_bytes().get(..prefix.len()).is_some_and(is_prefix))
        };
        let content = codings(&head.headers, &[CONTENT_CODING_HEADER])?;
        let message = codings(&head.headers, &MESSAGE_CODING_HEADERS)?;
        let changes_length = !content.is_empty() || !message.is_empty();
        let is_fragment = head.status == StatusCode::PARTIAL_CONTENT && !is_whole(&head.headers);
        if content.len() > MAX_CONTENT_CODINGS
            || message.len() > 1
            || (changes_length && is_fragment)
            // Its messages are in base64.
            || has_type("application/grpc-web-text")
        {
            return Err(Undecodable);
        }
        let is_rpc = has_type("application/grpc") || has_type("application/connect+");
        let has_messages = !message.is_empty() || (is_rpc && head.status == StatusCode::OK);
        let messages = has_messages.then(|| MessageDecoder::new(message.first().copied()));
        let content = content.into_iter().rev().map(Decompressor::new).map(Decoder::Content);
        let decoders = content.chain(messages.map(Decoder::Messages));
        let stages = decoders.map(|decoder| Stage { input: Bytes::new(), decoder }).collect();
        Ok(Self { stages, changes_length, budget: budget.clone(), charged: 0 })
    }

    /// Whether the output is a stream of gRPC messages.
    pub fn has_messages(&self) -> bool {
        self.stages.iter().any(|stage| matches!(stage.decoder, Decoder::Messages(_)))
    }

    /// Updates the budget. Only a decoder that grows past it fails, so those under way can finish.
    fn charge(&mut self) -> Result<(), Undecodable> {
        let memory = self.stages.iter().map(|stage| match &stage.decoder {
            Decoder::Content(decoder) => decoder.memory(),
            Decoder::Messages(decoder) => decoder.memory(),
        });
        let (old, new): (usize, usize) = (self.charged, memory.sum());
        let change = |total: usize| Some(total - old + new).filter(|&it| it <= MAX_SANDBOX_MEMORY);
        self.budget.0.fetch_update(Relaxed, Relaxed, change).map_err(|_| Undecodable)?;
        self.charged = new;
        Ok(())
    }

    /// Takes the origin's next bytes. Call it only after `step` has returned `None`.
    pub fn push(&mut self, chunk: Bytes) {
        if let Some(first) = self.stages.first_mut() {
            first.input = chunk;
        }
    }

    /// Does a bounded amount of work, and returns its output, which may be empty. `None` means that
    /// everything pushed so far has been decoded.
    pub fn step(&mut self) -> Result<Option<Bytes>, Undecodable> {
        // A stage runs only when all later ones have used up their input, so nothing piles up.
        for index in (0..self.stages.len()).rev() {
            let Some(output) = self.stages[index].step()? else { continue };
            self.charge()?;
            let Some(next) = self.stages.get_mut(index + 1) else { return Ok(Some(output)) };
            next.input = output;
            return Ok(Some(Bytes::new()));
        }
        Ok(None)
    }

    /// Whether the body may end here.
    pub fn is_complete(&self) -> bool {
        self.stages.iter().all(|stage| match &stage.decoder {
            Decoder::Content(decoder) => decoder.is_complete(),
            Decoder::Messages(decoder) => decoder.is_complete(),
        })
    }
}

impl Drop for BodyDecoder {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.charged, Relaxed);
    }
}

impl DecoderBudget {
    pub fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation { budget: self.clone(), len: 0 }
    }
}

impl Reservation {
    /// Returns false if the budget has no room for `len` more bytes.
    pub fn try_grow(&mut self, len: usize) -> bool {
        let grow = |total: usize| Some(total + len).filter(|&it| it <= MAX_SANDBOX_MEMORY);
        let has_room = self.budget.0.fetch_update(Relaxed, Relaxed, grow).is_ok();
        self.len += if has_room { len } else { 0 };
        has_room
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.len, Relaxed);
    }
}

impl Stage {
    fn step(&mut self) -> Result<Option<Bytes>, Undecodable> {
        match &mut self.decoder {
            Decoder::Messages(decoder) => decoder.step(&mut self.input),
            Decoder::Content(decoder) => {
                let had_input = !self.input.is_empty();
                let output = decoder.step(&mut self.input)?;
                Ok((had_input || !output.is_empty()).then_some(output))
            }
        }
    }
}

/// Returns the codings that these headers list, in the order in which they were applied.
fn codings(headers: &HeaderMap, names: &[&str]) -> Result<Vec<Coding>, Undecodable> {
    let values = headers.iter().filter(|(name, _)| names.contains(&name.as_str()));
    let items = values.flat_map(|(_, value)| value.as_bytes().split(|&byte| byte == b','));
    let is_coding =
        |item: &&[u8]| !NO_CODING.iter().any(|it| item.eq_ignore_ascii_case(it.as_bytes()));
    items.map(<[u8]>::trim_ascii).filter(is_coding).map(Coding::parse).collect()
}

/// Returns whether a 206 response holds the object from its first byte to its last.
fn is_whole(headers: &HeaderMap) -> bool {
    let compare = || {
        let range = headers.get(CONTENT_RANGE)?.to_str().ok()?;
        let (last, len) = range.strip_prefix("bytes 0-")?.split_once('/')?;
        Some(last.parse::<u64>().ok()?.checked_add(1)? == len.parse::<u64>().ok()?)
    };
    compare().unwrap_or(false)
}

/// Removes the headers that are true only of the encoded bytes.
fn describe_decoded(head: &mut response::Parts) {
    let headers = &mut head.headers;
    if head.status == StatusCode::PARTIAL_CONTENT {
        head.status = StatusCode::OK;
        head.extensions.remove::<hyper::ext::ReasonPhrase>();
        headers.remove(CONTENT_RANGE);
    }
    for name in MESSAGE_CODING_HEADERS.into_iter().chain([CONTENT_CODING_HEADER]) {
        headers.remove(name);
    }
    headers.remove(CONTENT_LENGTH);
    headers.remove(ACCEPT_RANGES);
    remove_checksums(headers);
    // A weak tag still revalidates a cached copy, but cannot be used to resume a download.
    if let Some(tag) = headers.get_mut(ETAG).filter(|tag| tag.as_bytes().starts_with(b"\""))
        && let Ok(weak) = HeaderValue::from_bytes(&[b"W/", tag.as_bytes()].concat())
    {
        *tag = weak;
    }
}

pub fn remove_checksums(headers: &mut HeaderMap) {
    let is_checksum = |name: &str| CHECKSUM_HEADERS.iter().any(|start| name.starts_with(start));
    let names: Vec<_> = headers.keys().filter(|name| is_checksum(name.as_str())).cloned().collect();
    for name in names {
        headers.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use flate2::Compression;
    use flate2::read::{DeflateEncoder, GzEncoder, ZlibEncoder};

    use super::*;
    use crate::wire::decompress::STEP_LEN;
    use crate::wire::mask::tests::{mask_of, random_echo, random_secret, random_split};

    const CODINGS: [&str; 5] = ["gzip", "deflate", "DEFLATE", "br", "zstd"];

    /// `DEFLATE` in capitals stands for the form without a zlib header.
    fn encode(coding: &str, plain: &[u8]) -> Vec<u8> {
        let (mut encoded, level) = (Vec::new(), Compression::fast());
        match coding {
            "gzip" => GzEncoder::new(plain, level).read_to_end(&mut encoded).unwrap(),
            "deflate" => ZlibEncoder::new(plain, level).read_to_end(&mut encoded).unwrap(),
            "DEFLATE" => DeflateEncoder::new(plain, level).read_to_end(&mut encoded).unwrap(),
            "zstd" => return zstd::encode_all(plain, 1).unwrap(),
            // One stored block and an empty last one (RFC 7932 §9.2).
            _ => {
                let header = (((plain.len() as u32 - 1) << 4) | (1 << 20)).to_le_bytes();
                return [&header[..3], plain, &[3]].concat();
            }
        };
        encoded
    }

    fn message(flags: u8, bytes: &[u8]) -> Vec<u8> {
        [&[flags][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
    }

    fn decode(headers: &[(&str, &str)], chunks: Vec<Bytes>) -> Result<Vec<Bytes>, Undecodable> {
        let add = |builder: response::Builder, &(name, value)| builder.header(name, value);
        let response = headers.iter().fold(response::Builder::new(), add).body(()).unwrap();
        let mut decoder =
            BodyDecoder::for_response(&mut response.into_parts().0, true, &Arc::default())?
                .unwrap();
        let mut outputs = Vec::new();
        for chunk in chunks {
            decoder.push(chunk);
            while let Some(output) = decoder.step()? {
                outputs.push(output);
            }
        }
        if decoder.is_complete() { Ok(outputs) } else { Err(Undecodable) }
    }

    fn decode_content(coding: &str, bytes: &[u8]) -> Result<Vec<Bytes>, Undecodable> {
        decode(&[("content-encoding", coding)], vec![Bytes::copy_from_slice(bytes)])
    }

    #[test]
    fn a_secret_is_masked_under_any_mix_of_codings_escapes_and_splits() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let secret = random_secret(&mut random);
            let echo = random_echo(&secret, &mut random);
            let mut body = format!("<{echo}>").into_bytes();
            let mut expected = format!("<{}>", "*".repeat(echo.len())).into_bytes();
            let mut headers = Vec::new();
            if random.bool() {
                let coding = CODINGS[random.usize(..5)];
                headers.push(("grpc-encoding", coding));
                let compressed = encode(coding, &body);
                body = [message(1, &compressed), message(0, &body), message(0x81, &compressed)]
                    .concat();
                expected = [0, 0, 0x80].map(|flags| message(flags, &expected)).concat();
            }
            for _ in 0..random.usize(usize::from(headers.is_empty())..=2) {
                let coding = CODINGS[random.usize(..5)];
                headers.push(("content-encoding", coding));
                body = encode(coding, &body);
            }
            let mut mask = mask_of(&secret);
            let outputs = decode(&headers, random_split(&body, &mut random)).unwrap().into_iter();
            let mut seen: Vec<u8> = outputs.flat_map(|part| mask.mask_message_part(part)).collect();
            seen.extend(mask.finish());
            assert_eq!(seen, expected, "{headers:?} {secret}");
        }
    }

    #[test]
    fn a_body_that_expands_a_lot_comes_out_in_small_steps() {
        let plain = vec![0; 8 << 20];
        let outputs = decode_content("zstd, gzip", &encode("gzip", &encode("zstd", &plain)));
        let lengths: Vec<_> = outputs.unwrap().iter().map(Bytes::len).collect();
        assert_eq!(lengths.iter().sum::<usize>(), plain.len());
        assert_eq!(lengths.iter().max(), Some(&STEP_LEN));
    }

    #[test]
    fn a_sandboxs_decoders_share_a_budget_and_return_it() {
        let start = |budget: &Arc<DecoderBudget>| {
            let response = response::Builder::new().header("content-encoding", "br").body(());
            let mut head = response.unwrap().into_parts().0;
            let mut decoder = BodyDecoder::for_response(&mut head, true, budget)?.unwrap();
            decoder.push(encode("br", b"text")[..5].to_vec().into());
            decoder.step().map(|_| decoder)
        };
        let budget = Arc::default();
        let open: Vec<_> = (0..100).map_while(|_| start(&budget).ok()).collect();
        assert_eq!(open.len(), 13);
        assert!(start(&Arc::default()).is_ok());
        drop(open);
        assert_eq!(budget.0.load(Relaxed), 0);
    }

    #[test]
    fn members_are_joined_and_a_cut_or_extended_stream_is_an_error() {
        for coding in CODINGS {
            let encoded = encode(coding, b"text");
            assert!(decode_content(coding, &encoded[..encoded.len() - 1]).is_err(), "{coding}");
            assert!(decode_content(coding, &[&encoded[..], b"more"].concat()).is_err(), "{coding}");
        }
        for coding in ["gzip", "zstd"] {
            let outputs = decode_content(coding, &encode(coding, b"text").repeat(2));
            assert_eq!(outputs.unwrap().concat(), b"texttext");
        }
    }

    #[test]
    fn what_is_past_a_bound_or_undeclared_is_an_error() {
        let zstd_with_window = |log: u8| [0x28, 0xb5, 0x2f, 0xfd, 0, (log - 10) << 3, 1, 0, 0];
        assert!(decode_content("zstd", &zstd_with_window(23)).is_ok());
        assert!(decode_content("zstd", &zstd_with_window(24)).is_err());
        assert!(decode_content("gzip, gzip, gzip", b"").is_err());
        let of_len = |len| vec![message(1, &encode("zstd", &vec![0; len])).into()];
        assert!(decode(&[("grpc-encoding", "zstd")], of_len(4 << 20)).is_ok());
        assert!(decode(&[("grpc-encoding", "zstd")], of_len((4 << 20) + 1)).is_err());
        assert!(decode(&[("content-type", "application/grpc")], of_len(1)).is_err());
    }
}
