//! The settings for following a repository, and the redaction that keeps the credentials in its URL
//! out of messages.

use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::percent_decode_str;

/// A shorter string is not a secret, and redacting it would damage ordinary words.
const MIN_SECRET_LEN: usize = 4;

/// The values of `--policy-git` and the `--git-*` flags.
#[derive(Clone)]
pub struct Remote {
    /// The URL as it was given. It may contain a password, so messages use `redacted_url`.
    pub url: String,
    pub reference: String,
    /// The policy's file or folder in the repository.
    pub path: PathBuf,
    pub interval: Duration,
    pub timeout: Duration,
    /// The file of public keys, if commits must be signed.
    pub signers: Option<PathBuf>,
    /// Whether to accept a commit that does not descend from the last good one.
    pub allows_rewrites: bool,
}

/// The parts of a URL. The user name, the password and the query may each be a token.
struct UrlParts<'a> {
    scheme: &'a str,
    userinfo: &'a str,
    host_and_path: &'a str,
    query: &'a str,
}

impl Remote {
    /// Returns the URL without its user name, password and query.
    pub(super) fn redacted_url(&self) -> String {
        match UrlParts::split(&self.url) {
            Some(url) => format!("{}://{}", url.scheme, url.host_and_path),
            None => self.url.clone(),
        }
    }

    /// Replaces the URL's credentials with `***` wherever they appear in a message. git hides a
    /// password in most of its messages, but not a token that is given as the user name.
    pub(super) fn redact(&self, mut message: String) -> String {
        let Some(url) = UrlParts::split(&self.url) else { return message };
        for credentials in [url.userinfo, url.query] {
            // After an unescaped delimiter, git takes part of a password for a host, a port or a
            // path, and may print that part alone.
            for part in credentials.split([':', '/', '@', '#', '?', '&', '=']) {
                for secret in [part, &percent_decode_str(part).decode_utf8_lossy()] {
                    if secret.len() >= MIN_SECRET_LEN {
                        message = message.replace(secret, "***");
                    }
                }
            }
        }
        message
    }
}

impl<'a> UrlParts<'a> {
    /// Returns `None` for a local path or an scp-style address. This is not a URL parser, because a
    /// malformed URL must be redacted too.
    fn split(url: &'a str) -> Option<Self> {
        let (scheme, rest) = url.split_once("://")?;
        let (userinfo, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (host_and_path, query) = rest.split_once('?').unwrap_or((rest, ""));
        Some(Self { scheme, userinfo, host_and_path, query })
    }
}
