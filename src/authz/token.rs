//! Signed credentials: JWTs that any replica with the key can check.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use serde::Deserialize;
use serde_json::json;

use crate::policy::is_profile_name;

const AUDIENCE: &str = "sandgate";
/// As long as the hash's output (RFC 7518 §3.2).
const MIN_KEY_LEN: usize = 32;
const MAX_SUBJECT_LEN: usize = 256;

#[derive(Clone, PartialEq, Eq)]
pub struct TokenKey(Arc<[u8]>);

/// What a good token says.
pub struct Token {
    pub sandbox: Arc<str>,
    pub profile: Arc<str>,
    pub expires: SystemTime,
}

#[derive(Deserialize)]
struct Claims {
    sub: Arc<str>,
    profile: Arc<str>,
    /// RFC 7519 §2 allows a fraction, and Python's `time.time()` has one.
    exp: f64,
}

impl TokenKey {
    pub fn new(secret: &[u8]) -> Result<Self, String> {
        if secret.len() < MIN_KEY_LEN {
            return Err(format!(
                "a key has {MIN_KEY_LEN} bytes or more: make one with `openssl rand -hex 32`"
            ));
        }
        Ok(Self(secret.into()))
    }

    pub fn sign(&self, token: &Token) -> jsonwebtoken::errors::Result<String> {
        let expires = token.expires.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let claims = json!({
            "sub": token.sandbox,
            "profile": token.profile,
            "exp": expires.as_secs_f64().round() as u64,
            "aud": AUDIENCE,
        });
        let key = EncodingKey::from_secret(&self.0)?;
        jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims, &key)
    }

    pub(super) fn verify(&self, credential: &[u8], now: SystemTime) -> Option<Token> {
        let mut rules = Validation::new(Algorithm::HS256);
        rules.set_audience(&[AUDIENCE]);
        rules.set_required_spec_claims(&["aud"]);
        // Expiry is checked below, where it has no leeway and is not rounded.
        (rules.validate_exp, rules.validate_nbf) = (false, true);
        let key = DecodingKey::from_secret(&self.0).ok()?;
        let Claims { sub, profile, exp } =
            jsonwebtoken::decode(credential, &key, &rules).ok()?.claims;
        let expires = SystemTime::UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(exp).ok()?)?;
        let is_sound = (1..=MAX_SUBJECT_LEN).contains(&sub.len()) && is_profile_name(&profile);
        (is_sound && now < expires).then_some(Token { sandbox: sub, profile, expires })
    }
}
