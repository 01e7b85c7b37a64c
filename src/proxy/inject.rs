//! Adds secrets to a request, and masks them in everything that comes back.
//!
//! An origin may echo a header, for example in an error message, and the sandbox must not learn the
//! secret that way. `wire::mask` does the searching.

use std::borrow::Cow;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use aws_credential_types::Credentials;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{
    ACCEPT_ENCODING, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, SEC_WEBSOCKET_EXTENSIONS,
};
use http::{HeaderMap, HeaderValue, StatusCode, request, response};
use hyper::ext::ReasonPhrase;
use tokio::io::{AsyncRead, ReadBuf};

use super::signed_body::{self, BodySigning};
use crate::authz::Lease;
use crate::model::{DetailedFailure, Failure, RequestError, SigningError};
use crate::policy::{HeaderTemplate, Injections, Placement};
use crate::secrets::{Secret, SecretStore};
use crate::wire::body_decoder::BodyDecoder;
use crate::wire::mask::{Framing, Mask, MessageBoundaries};
use crate::wire::query;
use crate::wire::sigv4::{self, Signer};
use crate::wire::websocket::FrameMask;

/// The headers that offer to take compressed messages in gRPC and in the Connect protocol.
const MESSAGE_CODING_OFFERS: [&str; 2] = ["grpc-accept-encoding", "connect-accept-encoding"];
/// A reader of a media type with one of these words waits for the end of a line or of a document.
const DELIMITED_TYPES: [&str; 4] = ["event-stream", "json", "html", "xml"];

/// What the rest of an exchange has to do because of the host's secrets.
#[derive(Default)]
pub struct Injected {
    /// There is a mask whenever any rule sends this host a secret, even if this request gets none.
    pub mask: Option<Box<Mask>>,
    pub body: BodySigning,
}

pub enum InjectError {
    Failed(DetailedFailure),
    /// The request cannot carry the credential.
    Refused(RequestError),
}

impl From<DetailedFailure> for InjectError {
    fn from(failure: DetailedFailure) -> Self {
        Self::Failed(failure)
    }
}

impl From<Failure> for InjectError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure.into())
    }
}

impl From<RequestError> for InjectError {
    fn from(error: RequestError) -> Self {
        Self::Refused(error)
    }
}

impl From<SigningError> for InjectError {
    fn from(error: SigningError) -> Self {
        Self::Refused(error.into())
    }
}

/// Replaces the client's credentials with the secrets. The head must not be changed afterwards,
/// because a signature may cover it.
pub async fn inject(
    head: &mut request::Parts,
    has_body: bool,
    injections: &Injections,
    lease: &Lease,
    secrets: &SecretStore,
    is_tls: bool,
) -> Result<Injected, InjectError> {
    let Injections { masked, added, sandbox, .. } = injections;
    if masked.is_empty() {
        return Ok(Injected::default());
    }
    let state = secrets.state_of(sandbox.as_ref().ok_or(Failure::Internal)?);
    let mut mask = Box::new(Mask::new(state.decoder_budget.clone()));
    let authorization = head.headers.get(AUTHORIZATION).cloned();
    for inject in masked {
        inject.placement.headers().for_each(|name| drop(head.headers.remove(name)));
        // A parameter that is set below keeps its place in the query.
        if let Placement::Query(name) = &inject.placement
            && !(is_tls && added.iter().any(|it| it.placement.conflicts_with(&inject.placement)))
        {
            query::set_parameter(&mut head.uri, name, None)?;
        }
    }
    let mut signer = None;
    for inject in masked {
        let source = inject.source.as_ref().ok_or(Failure::SecretUnavailable)?;
        let is_sent = is_tls && added.contains(inject);
        let secret = match is_sent {
            true => secrets.get(source, injections, &state).await.map(Some),
            false => secrets.get_for_masking(source, injections, &state).await,
        };
        let secret = secret
            .map_err(|cause| Failure::SecretUnavailable.because(cause.describe(&inject.secret)))?;
        let Some(secret) = secret else { continue };
        match &inject.placement {
            _ if !is_sent => {}
            Placement::Header(name, template) => {
                head.headers.insert(name, header_value(template, &secret.value)?);
            }
            Placement::Query(name) => {
                query::set_parameter(&mut head.uri, name, Some(&secret.value))?;
            }
            Placement::SigV4(scope) => {
                if sigv4::copy_source(head)?.is_some_and(|get| !lease.would_inject(&get, inject)) {
                    return Err(SigningError::CopySource.into());
                }
                let credentials = aws_credentials(&secret)?;
                signer = Some(Signer::new(scope.clone(), credentials, authorization.as_ref()));
            }
        }
        for value in secret.masked_values() {
            add_forms(&mut mask, &inject.placement, value);
        }
    }
    ask_for_no_compression(&mut head.headers);
    let sign = |signer| signed_body::sign(head, has_body, signer, &state.decoder_budget);
    Ok(Injected { body: signer.map(sign).transpose()?.unwrap_or_default(), mask: Some(mask) })
}

/// Compressed data would have to be decoded before it is masked.
fn ask_for_no_compression(headers: &mut HeaderMap) {
    let identity = HeaderValue::from_static("identity");
    let offers = headers.keys().filter(|name| MESSAGE_CODING_OFFERS.contains(&name.as_str()));
    for offer in offers.cloned().collect::<Vec<_>>() {
        headers.insert(offer, identity.clone());
    }
    headers.insert(ACCEPT_ENCODING, identity);
    headers.remove(SEC_WEBSOCKET_EXTENSIONS);
}

/// Masks the head, and returns the decoder that the body must pass through before it is masked.
pub fn mask_head(
    head: &mut response::Parts,
    has_body: bool,
    mask: &mut Mask,
) -> Result<Option<Box<BodyDecoder>>, Failure> {
    let has_extension = head.status == StatusCode::SWITCHING_PROTOCOLS
        && head.headers.get_all(SEC_WEBSOCKET_EXTENSIONS).iter().any(|value| !value.is_empty());
    if has_extension {
        return Err(Failure::ContentCoding);
    }
    let has_length = head.headers.contains_key(CONTENT_LENGTH);
    let decoder = BodyDecoder::for_response(head, has_body, &mask.decoder_budget)
        .map_err(|_| Failure::ContentCoding)?;
    let types = head.headers.get_all(CONTENT_TYPE);
    let type_has = |word: &str| {
        let mut parts = types.iter().flat_map(|value| value.as_bytes().windows(word.len()));
        parts.any(|part| part.eq_ignore_ascii_case(word.as_bytes()))
    };
    // An interim response says nothing about the body, and there can be many of them.
    if has_body {
        if ["utf-16", "utf16", "ucs-2"].into_iter().any(type_has) {
            mask.add_utf16_forms();
        }
        if decoder.as_ref().is_some_and(BodyDecoder::has_messages) {
            mask.set_framing(Framing::Messages(MessageBoundaries::default()));
        } else if has_length || DELIMITED_TYPES.into_iter().any(type_has) {
            mask.set_framing(Framing::Delimited);
        }
    }
    if head
        .extensions
        .get::<ReasonPhrase>()
        .is_some_and(|phrase| mask.contains_secret(phrase.as_bytes()))
    {
        head.extensions.remove::<ReasonPhrase>();
    }
    mask.apply_to_headers(&mut head.headers);
    Ok(decoder.map(Box::new))
}

fn aws_credentials(secret: &Secret) -> Result<Credentials, Failure> {
    let keys = secret.aws.as_deref().ok_or(Failure::SecretUnavailable)?;
    let token = keys.session_token.clone();
    Ok(Credentials::new(&keys.access_key_id, &keys.secret_access_key, token, None, "sandgate"))
}

fn header_value(template: &HeaderTemplate, secret: &[u8]) -> Result<HeaderValue, Failure> {
    let bytes = match template {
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

/// Adds the secret as it is stored and as it was sent. The mask knows their escaped forms.
fn add_forms(mask: &mut Mask, placement: &Placement, secret: &[u8]) {
    mask.add(secret);
    if let Cow::Owned(as_text) = String::from_utf8_lossy(secret) {
        mask.add(as_text);
    }
    match placement {
        Placement::Header(_, HeaderTemplate::Wrapped(..)) => {}
        Placement::Header(_, HeaderTemplate::Basic(user)) => {
            mask.add(basic(user, secret).trim_end_matches('='));
        }
        Placement::Query(_) => mask.add(query::encode(secret)),
        Placement::SigV4(_) => mask.add(sigv4::as_in_error_bytes(secret)),
    }
}

/// Masks secrets in what an origin sends after a WebSocket upgrade.
pub struct MaskedReader<R> {
    source: R,
    frames: FrameMask,
    ready: Bytes,
}

impl<R> MaskedReader<R> {
    pub fn new(source: R, early: Bytes, mask: Mask) -> Self {
        let mut frames = FrameMask::new(mask);
        Self { source, ready: frames.mask_chunk(early), frames }
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for MaskedReader<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.ready.is_empty() && !self.frames.has_failed() {
            let mut chunk = ReadBuf::new(buffer.initialize_unfilled());
            ready!(Pin::new(&mut self.source).poll_read(cx, &mut chunk))?;
            if chunk.filled().is_empty() {
                break;
            }
            self.ready = self.frames.mask_chunk(Bytes::copy_from_slice(chunk.filled()));
        }
        let count = self.ready.len().min(buffer.remaining());
        buffer.put_slice(&self.ready.split_to(count));
        Poll::Ready(Ok(()))
    }
}
