//! The part of a rule that applies to HTTP requests: `methods`, `paths`, `git` and `inject`.
//!
//! A rule with any of these makes the proxy inspect the host: it decrypts TLS and checks each
//! request.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use globset::{Candidate, Glob, GlobBuilder, GlobMatcher};
use http::Method;

use super::finding::Position;
use super::git::GitAccess;
use super::placement::Placement;
use crate::model::RequestLine;

const MAX_PATH_PATTERN_LEN: usize = 1024;
/// `globset` panics on a regex that is nested too deeply, so the number of braces is limited.
const MAX_BRACES: usize = 16;
const GLOB_CHARACTERS: [char; 7] = ['*', '?', '[', ']', '{', '}', '\\'];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inspection {
    /// The methods, sorted. An empty list matches every method.
    pub methods: Vec<Method>,
    /// The path patterns, sorted. An empty list matches every path.
    pub paths: Vec<PathPattern>,
    /// If this is set, the two lists above are empty, and only Git's requests match.
    pub git: Option<GitAccess>,
    pub inject: Option<Arc<Injection>>,
}

/// A glob over a URL path, in which `*` stays within one segment and `**` crosses segments.
#[derive(Clone, Debug)]
pub struct PathPattern(GlobMatcher);

/// Whether a rule is in an `allow` list or a `deny` list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Allow,
    Deny,
}

#[derive(Debug, thiserror::Error)]
#[error("this is not an HTTP method: write one method, such as GET")]
pub struct MethodError;

#[derive(Debug, thiserror::Error)]
pub enum PathPatternError {
    #[error("a path must begin with `/`")]
    Relative,
    #[error("a rule cannot match a query string: remove everything from the `?`")]
    HasQuery,
    #[error("a path cannot contain a space or `#`: write them as %20 and %23")]
    InvalidCharacter,
    #[error("the path is longer than {MAX_PATH_PATTERN_LEN} bytes: shorten it with a wildcard")]
    TooLong,
    #[error("the path has more than {MAX_BRACES} groups in braces: list the paths one by one")]
    TooManyBraces,
    #[error("the path is not a valid glob ({0}): correct it, or escape the character with `\\`")]
    InvalidGlob(globset::ErrorKind),
}

/// A rule's `inject`: a credential that the proxy adds to a request.
#[derive(Clone, Debug)]
pub struct Injection {
    pub placement: Placement,
    /// The secret's name under `secrets`.
    pub secret: Arc<str>,
    /// Where the secret is read from. `compile` fills this in, since another file may define it.
    pub source: Option<SecretSource>,
    pub position: Position,
}

/// Where a secret's value is read from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SecretSource {
    Variable(String),
    /// The path as it is written. `secrets` expands a leading `~`.
    File(PathBuf),
    /// The name of a provider in the operator's `--secret-providers`.
    Provider(Arc<str>),
}

impl SecretSource {
    /// In a file's path, this stands for the id of the sandbox that makes the request.
    pub const SANDBOX_PLACEHOLDER: &str = "{sandbox}";

    /// If each sandbox has its own file, returns the deepest folder that holds them all.
    pub fn per_sandbox_folder(&self) -> Option<&Path> {
        let Self::File(path) = self else { return None };
        let varies = |path: &Path| path.to_string_lossy().contains(Self::SANDBOX_PLACEHOLDER);
        let folder = path.ancestors().find(|it| !varies(it)).filter(|it| it != path)?;
        Some(if folder.as_os_str().is_empty() { Path::new(".") } else { folder })
    }
}

impl Inspection {
    pub fn allows_method(&self, method: &Method) -> bool {
        self.methods.is_empty() || self.methods.contains(method)
    }

    /// Returns whether the path is allowed however the origin interprets it.
    pub fn allows_path(&self, request: &RequestLine) -> bool {
        if let Some(git) = &self.git {
            return request.git().is_some_and(|request| git.lists(&request.repository));
        }
        self.paths.is_empty()
            || request
                .interpretations()
                .is_some_and(|mut all| all.all(|path| self.has_matching_pattern(path)))
    }

    /// Returns whether the request matches this as part of an allow rule.
    pub fn allows(&self, request: &RequestLine) -> bool {
        match &self.git {
            Some(git) => request.git().is_some_and(|request| git.allows(&request)),
            None => self.allows_method(&request.method) && self.allows_path(request),
        }
    }

    /// Returns whether the request matches this as part of a deny rule. Many servers ignore case and
    /// a trailing slash, so this ignores them too, and one matching interpretation is enough.
    pub fn denies(&self, request: &RequestLine) -> bool {
        let method_matches =
            |method: &Method| method.as_str().eq_ignore_ascii_case(request.method.as_str());
        let path_matches = |path: &[u8]| {
            let without_slash = path.strip_suffix(b"/").unwrap_or(path);
            self.has_matching_pattern(without_slash)
                || self.has_matching_pattern(&[without_slash, b"/"].concat())
        };
        (self.methods.is_empty() || self.methods.iter().any(method_matches))
            && (self.paths.is_empty()
                || request.interpretations().is_none_or(|mut all| all.any(path_matches)))
    }

    fn has_matching_pattern(&self, path: &[u8]) -> bool {
        self.paths.iter().any(|pattern| pattern.matches(path))
    }

    /// Returns whether this has every method and path pattern that `other` has. Patterns are
    /// compared as text, so `/**` does not include `/a`.
    pub fn includes(&self, other: &Self) -> bool {
        fn includes<T: PartialEq>(wide: &[T], narrow: &[T]) -> bool {
            wide.is_empty() || (!narrow.is_empty() && narrow.iter().all(|item| wide.contains(item)))
        }
        if let Some(git) = &self.git {
            return other.git.as_ref().is_some_and(|other| git.includes(other));
        }
        includes(&self.methods, &other.methods) && includes(&self.paths, &other.paths)
    }

    /// Returns whether some request may match both. It is exact enough for a warning, but not for a
    /// decision.
    pub fn may_overlap(&self, other: &Self) -> bool {
        if self.git.is_some() || other.git.is_some() {
            return [(self, other), (other, self)].into_iter().any(|(one, other)| {
                one.git.iter().flat_map(GitAccess::example_requests).any(|it| other.allows(&it))
            });
        }
        let is_shared = |path: &PathPattern| other.paths.iter().any(|it| path.may_overlap(it));
        (self.methods.is_empty() || self.methods.iter().any(|method| other.allows_method(method)))
            && (self.paths.is_empty() || other.paths.is_empty() || self.paths.iter().any(is_shared))
    }
}

/// Parses a method name in any case.
pub fn parse_method(text: &str) -> Result<Method, MethodError> {
    if !text.bytes().all(|byte| byte.is_ascii_alphabetic() || b"-_".contains(&byte)) {
        return Err(MethodError);
    }
    text.to_ascii_uppercase().parse().map_err(|_| MethodError)
}

impl PathPattern {
    /// Parses a pattern. That of a deny rule ignores case, as many servers do.
    pub fn parse(text: &str, effect: Effect) -> Result<Self, PathPatternError> {
        if !text.starts_with('/') {
            return Err(PathPatternError::Relative);
        } else if text.split_once('?').is_some_and(|(_, rest)| rest.contains('=')) {
            return Err(PathPatternError::HasQuery);
        } else if text.contains(['#', ' ']) {
            return Err(PathPatternError::InvalidCharacter);
        } else if text.len() > MAX_PATH_PATTERN_LEN {
            return Err(PathPatternError::TooLong);
        }
        let glob = GlobBuilder::new(text)
            .literal_separator(true)
            .backslash_escape(true)
            .empty_alternates(true)
            .case_insensitive(effect == Effect::Deny)
            .build()
            .map_err(|error| PathPatternError::InvalidGlob(error.kind().clone()))?;
        if text.matches('{').count() > MAX_BRACES {
            return Err(PathPatternError::TooManyBraces);
        }
        Ok(Self(glob.compile_matcher()))
    }

    pub fn as_str(&self) -> &str {
        self.0.glob().glob()
    }

    /// Returns three paths that the pattern matches: with `filler` for each wildcard, with many
    /// segments for each `**`, and with every wildcard empty. It returns `None` if the pattern has
    /// special characters other than `*`.
    pub fn examples(&self, filler: &str) -> Option<[String; 3]> {
        let text = self.as_str();
        if text.contains(['?', '[', '{', '\\']) {
            return None;
        }
        let expand = |pattern: &str, star: &str, double_star: &str| {
            let segments = pattern.split('/').map(|segment| match segment {
                "**" => double_star.to_owned(),
                _ => segment.replace('*', star),
            });
            segments.collect::<Vec<_>>().join("/")
        };
        Some([
            expand(text, filler, filler),
            expand(text, filler, &[filler; 12].join("/")),
            expand(&text.replace("/**/", "/"), "", ""),
        ])
    }

    pub fn matches(&self, path: &[u8]) -> bool {
        self.0.is_match_candidate(&Candidate::from_bytes(path))
    }

    /// Compares the segments from each end, as far as the first `**`.
    fn may_overlap(&self, other: &Self) -> bool {
        for (literal, pattern) in [(self, other), (other, self)] {
            if !literal.as_str().contains(GLOB_CHARACTERS) {
                return pattern.matches(literal.as_str().as_bytes());
            }
        }
        let [one, other]: [Vec<_>; 2] = [self, other].map(|it| it.as_str().split('/').collect());
        let is_too_short = |short: &[&str], long: &[&str]| {
            !short.contains(&"**") && short.len() < long.iter().filter(|it| **it != "**").count()
        };
        let is_fixed = |(a, b): &(&&str, &&str)| **a != "**" && **b != "**";
        let from_start = one.iter().zip(&other).take_while(is_fixed);
        let from_end = one.iter().rev().zip(other.iter().rev()).take_while(is_fixed);
        !is_too_short(&one, &other)
            && !is_too_short(&other, &one)
            && from_start.chain(from_end).all(|(a, b)| segments_may_overlap(a, b))
    }
}

fn segments_may_overlap(one: &str, other: &str) -> bool {
    for (literal, glob) in [(one, other), (other, one)] {
        if !literal.contains(GLOB_CHARACTERS) {
            return literal == glob
                || (glob.contains(GLOB_CHARACTERS)
                    && Glob::new(glob).map_or(true, |it| it.compile_matcher().is_match(literal)));
        }
    }
    let [start, other_start] =
        [one, other].map(|it| it.split(GLOB_CHARACTERS).next().unwrap_or(it));
    let [end, other_end] = [one, other].map(|it| it.rsplit(GLOB_CHARACTERS).next().unwrap_or(it));
    (start.starts_with(other_start) || other_start.starts_with(start))
        && (end.ends_with(other_end) || other_end.ends_with(end))
}

impl PartialEq for PathPattern {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for PathPattern {}

/// Two injections are equal if they send the same credential, even if the secret's name differs.
impl PartialEq for Injection {
    fn eq(&self, other: &Self) -> bool {
        // Every field is named, so that a new key does not compile until it is compared here.
        let Self { placement, source, secret: _, position: _ } = self;
        *placement == other.placement && *source == other.source
    }
}

impl Eq for Injection {}

/// Formats the methods and paths, as in `GET,POST /v1/**`.
impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(git) = &self.git {
            return git.fmt(f);
        }
        let methods: Vec<_> = self.methods.iter().map(Method::as_str).collect();
        let methods = if methods.is_empty() { "any method".into() } else { methods.join(",") };
        f.write_str(&methods)?;
        self.paths.iter().try_for_each(|path| write!(f, " {}", path.as_str().escape_debug()))
    }
}

impl fmt::Display for SecretSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Variable(name) => write!(f, "env:{name}"),
            Self::Provider(name) => write!(f, "provider:{name}"),
            Self::File(path) => write!(f, "file:{}", path.to_string_lossy().escape_debug()),
        }
    }
}
