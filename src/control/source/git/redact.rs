//! Keeps the credentials in a URL out of messages.

use percent_encoding::percent_decode_str;

/// Anything shorter would blot out ordinary words, and is no secret.
const MIN_SECRET_LEN: usize = 4;

/// Without its user, password and query, any of which may be a token.
pub fn url(url: &str) -> String {
    split(url).map_or_else(|| url.into(), |(public, _)| public)
}

/// git hides a password in most of its messages, but not a token that is given as the user.
pub fn text(text: &str, url: &str) -> String {
    let secrets = split(url).map(|(_, secrets)| secrets).unwrap_or_default();
    // An unescaped delimiter has git take part of a password for a host, a port or a path.
    let parts = secrets.iter().flat_map(|secret| secret.split([':', '/', '@', '#', '?', '&', '=']));
    let forms = parts
        .flat_map(|part| [part.to_owned(), percent_decode_str(part).decode_utf8_lossy().into()]);
    forms
        .filter(|form| form.len() >= MIN_SECRET_LEN)
        .fold(text.into(), |text: String, form| text.replace(&form, "***"))
}

fn split(url: &str) -> Option<(String, [&str; 2])> {
    let (scheme, rest) = url.split_once("://")?;
    let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
    let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
    Some((format!("{scheme}://{place}"), [login, query]))
}
