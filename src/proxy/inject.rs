//! Adds secrets to a request, and masks them in everything that comes back.
//!
//! An origin may echo a header, for example in an error message, and the sandbox must not learn the
//! secret that way. `wire::mask` does the searching.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, SEC_WEBSOCKET_EXTENSIONS};
use http::{HeaderMap, HeaderValue, response};
use hyper::ext::ReasonPhrase;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use tokio::io::{AsyncRead, ReadBuf};

use crate::model::Failure;
use crate::policy::{HeaderTemplate, Injection, Injections};
use crate::secrets::SecretStore;
use crate::wire::mask::Mask;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Returns the mask for the response. There is one whenever any rule sends this host a secret,
/// even if this request gets none.
pub async fn inject(
    headers: &mut HeaderMap,
    Injections { masked, added }: &Injections,
    secrets: &SecretStore,
    is_tls: bool,
) -> Result<Option<Box<Mask>>, Failure> {
    if masked.is_empty() {
        return Ok(None);
    }
    let mut mask = Box::<Mask>::default();
    for inject in masked {
        headers.remove(&inject.header);
    }
    for inject in masked {
        let source = inject.source.as_ref().ok_or(Failure::SecretUnavailable)?;
        let secret = secrets.get(source).await.ok_or(Failure::SecretUnavailable)?;
        if is_tls && added.contains(inject) {
            headers.insert(&inject.header, header_value(inject, &secret.value)?);
        }
        for value in secret.previous.iter().chain([&secret.value]) {
            encodings(inject, value).for_each(|encoded| mask.add(encoded));
        }
    }
    // A secret cannot be found in compressed data, so we ask the origin not to compress.
    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    headers.remove(SEC_WEBSOCKET_EXTENSIONS);
    headers.remove("grpc-accept-encoding");
    Ok(Some(mask))
}

pub fn mask_head(head: &mut response::Parts, has_body: bool, mask: &Mask) -> Result<(), Failure> {
    let is_plain = |coding: &HeaderValue| {
        coding.is_empty() || coding.as_bytes().eq_ignore_ascii_case(b"identity")
    };
    if has_body && !head.headers.get_all(CONTENT_ENCODING).iter().all(is_plain) {
        return Err(Failure::ContentCoding);
    }
    if head
        .extensions
        .get::<ReasonPhrase>()
        .is_some_and(|phrase| mask.contains_secret(phrase.as_bytes()))
    {
        head.extensions.remove::<ReasonPhrase>();
    }
    mask.apply_to_headers(&mut head.headers);
    Ok(())
}

fn header_value(inject: &Injection, secret: &[u8]) -> Result<HeaderValue, Failure> {
    let bytes = match &inject.form {
        HeaderTemplate::Wrapped(before, after) => {
            [before.as_bytes(), secret, after.as_bytes()].concat()
        }
        HeaderTemplate::Basic(user) => format!("Basic {}", basic(user, secret)).into(),
    };
    let mut value = HeaderValue::from_bytes(&bytes).map_err(|_| Failure::SecretUnavailable)?;
    value.set_sensitive(true);
    Ok(value)
}

fn basic(user: &str, secret: &[u8]) -> String {
    BASE64_STANDARD.encode([user.as_bytes(), b":", secret].concat())
}

/// Returns the secret as it is stored, as it was sent, and with JSON and URL escapes.
fn encodings(inject: &Injection, secret: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let mut plain = vec![secret.to_vec()];
    if let HeaderTemplate::Basic(user) = &inject.form {
        plain.push(basic(user, secret).trim_end_matches('=').into());
    }
    plain.into_iter().flat_map(|bytes| {
        let json = String::from_utf8_lossy(&bytes).replace('\\', r"\\").replace('"', r#"\""#);
        let quoted = [json.replace('/', r"\/"), json, percent_encode(&bytes, RESERVED).to_string()];
        quoted.map(String::into_bytes).into_iter().chain([bytes])
    })
}

/// Masks secrets in what an origin sends after a WebSocket upgrade. The frames need no decoding,
/// because only a client applies WebSocket's own XOR mask (RFC 6455 §5.1).
pub struct MaskedReader<R> {
    source: R,
    mask: Box<Mask>,
    ready: Bytes,
}

impl<R> MaskedReader<R> {
    pub fn new(source: R, early: Bytes, mut mask: Box<Mask>) -> Self {
        Self { source, ready: mask.mask_chunk(early), mask }
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for MaskedReader<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.ready.is_empty() {
            let mut chunk = ReadBuf::new(buffer.initialize_unfilled());
            ready!(Pin::new(&mut self.source).poll_read(cx, &mut chunk))?;
            if chunk.filled().is_empty() {
                self.ready = self.mask.finish();
                break;
            }
            self.ready = self.mask.mask_chunk(Bytes::copy_from_slice(chunk.filled()));
        }
        let count = self.ready.len().min(buffer.remaining());
        buffer.put_slice(&self.ready.split_to(count));
        Poll::Ready(Ok(()))
    }
}
