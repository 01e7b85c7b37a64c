//! What rules can ask of an HTTP request: its method, and every way of reading its path.

use std::sync::OnceLock;

use http::Method;
use http::uri::PathAndQuery;
use percent_encoding::percent_decode;

/// A path with more readings than this is an attack on the reader.
const MAX_INTERPRETATIONS: usize = 64;
const MAX_AMBIGUOUS_LEN: usize = 8192;

#[derive(Clone, Debug)]
pub struct RequestLine {
    pub method: Method,
    target: PathAndQuery,
    other_interpretations: OnceLock<Option<Vec<Vec<u8>>>>,
}

impl RequestLine {
    pub fn new(method: Method, target: PathAndQuery) -> Self {
        Self { method, target, other_interpretations: OnceLock::new() }
    }

    pub fn of<B>(request: &http::Request<B>) -> Self {
        let target = request.uri().path_and_query().cloned();
        Self::new(request.method().clone(), target.unwrap_or(PathAndQuery::from_static("/")))
    }

    pub fn parse(method: &str, path: &str) -> Option<Self> {
        Some(Self::new(method.parse().ok()?, path.parse().ok()?))
    }

    /// Never with its query.
    pub fn path(&self) -> &str {
        self.target.path()
    }

    /// The path, and all that one origin or another might make of it. `None` if that is too many.
    pub fn interpretations(&self) -> Option<impl Iterator<Item = &[u8]> + Clone> {
        let others = self
            .other_interpretations
            .get_or_init(|| other_interpretations(self.path()))
            .as_ref()?;
        Some([self.path().as_bytes()].into_iter().chain(others.iter().map(Vec::as_slice)))
    }
}

/// Servers and the proxies in front of them take these steps in any order, and some twice.
fn other_interpretations(path: &str) -> Option<Vec<Vec<u8>>> {
    if !path.contains(['%', '\\', ';']) && !path.contains("//") && !path.contains("/.") {
        return Some(Vec::new());
    }
    let steps = [
        decode,
        decode_within_segments,
        flip_backslashes,
        drop_parameters,
        merge_slashes,
        resolve_dots,
        cut_short,
    ];
    let (mut interpretations, mut next) = (vec![path.as_bytes().to_vec()], 0);
    while let Some(reading) = interpretations.get(next) {
        for found in steps.map(|step| step(reading)) {
            if !interpretations.contains(&found) {
                interpretations.push(found);
            }
        }
        if interpretations.len()
            > if path.len() > MAX_AMBIGUOUS_LEN { 2 } else { MAX_INTERPRETATIONS }
        {
            return None;
        }
        next += 1;
    }
    Some(interpretations.split_off(1))
}

fn decode(path: &[u8]) -> Vec<u8> {
    percent_decode(path).collect()
}

/// All but the slashes, as do those who split a path before they decode it.
fn decode_within_segments(path: &[u8]) -> Vec<u8> {
    let kept = String::from_utf8_lossy(path).replace("%2f", "%252f").replace("%2F", "%252F");
    decode(kept.as_bytes())
}

fn flip_backslashes(path: &[u8]) -> Vec<u8> {
    path.iter().map(|&byte| if byte == b'\\' { b'/' } else { byte }).collect()
}

/// To a servlet container, `/a/..;x/b` is `/b`.
fn drop_parameters(path: &[u8]) -> Vec<u8> {
    let segments = segments(path).filter_map(|segment| segment.split(|&byte| byte == b';').next());
    segments.collect::<Vec<_>>().join(&b'/')
}

fn merge_slashes(path: &[u8]) -> Vec<u8> {
    let mut merged = path.to_vec();
    merged.dedup_by(|a, b| [*a, *b] == *b"//");
    merged
}

/// RFC 3986 §5.2.4.
fn resolve_dots(path: &[u8]) -> Vec<u8> {
    let mut kept: Vec<&[u8]> = Vec::new();
    for segment in segments(path) {
        match segment {
            b".." => kept.truncate(kept.len().saturating_sub(1).max(1)),
            b"." => {}
            _ => kept.push(segment),
        }
    }
    kept.extend((path.ends_with(b"/.") || path.ends_with(b"/..")).then_some(&b""[..]));
    kept.join(&b'/')
}

/// Where a decoded path would end if it were parsed again, or handed to C.
fn cut_short(path: &[u8]) -> Vec<u8> {
    path.iter().copied().take_while(|byte| !b"?#\0".contains(byte)).collect()
}

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}
