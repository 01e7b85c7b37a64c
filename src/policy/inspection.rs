//! The part of a rule that is about requests: methods, paths, and a credential to add.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use globset::{Candidate, GlobBuilder, GlobMatcher};
use http::{HeaderName, Method};

use super::finding::Position;
use crate::model::RequestLine;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inspection {
    /// Sorted. Empty means all, as it does for the paths.
    pub methods: Vec<Method>,
    pub paths: Vec<PathPattern>,
    pub inject: Option<Injection>,
}

#[derive(Clone, Debug)]
pub struct PathPattern(GlobMatcher);

#[derive(Clone, Debug)]
pub struct Injection {
    pub header: HeaderName,
    pub form: Form,
    pub secret: Arc<str>,
    /// Known once all the policy's files have been read.
    pub source: Option<SecretSource>,
    pub position: Position,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    /// What goes before the secret, and what after.
    Between(String, String),
    /// Basic authentication as this user, with the secret for a password.
    Basic(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SecretSource {
    Variable(String),
    File(PathBuf),
}

impl Inspection {
    pub fn allows_method(&self, method: &Method) -> bool {
        self.methods.is_empty() || self.methods.contains(method)
    }

    pub fn allows_path(&self, path: &[u8]) -> bool {
        self.paths.is_empty() || self.paths.iter().any(|pattern| pattern.matches(path))
    }

    /// As a deny rule. Many servers mind neither case nor a final slash, so neither does this.
    pub fn denies(&self, request: &RequestLine) -> bool {
        let is_named =
            |method: &Method| method.as_str().eq_ignore_ascii_case(request.method.as_str());
        let holds = |path: &[u8]| {
            let bare = path.strip_suffix(b"/").unwrap_or(path);
            self.allows_path(bare) || self.allows_path(&[bare, b"/"].concat())
        };
        (self.methods.is_empty() || self.methods.iter().any(is_named))
            && (self.paths.is_empty()
                || request.interpretations().is_none_or(|mut all| all.any(holds)))
    }

    /// Whether its lists have all that the other's have, word for word.
    pub fn includes(&self, other: &Self) -> bool {
        fn includes<T: PartialEq>(wide: &[T], narrow: &[T]) -> bool {
            wide.is_empty() || (!narrow.is_empty() && narrow.iter().all(|item| wide.contains(item)))
        }
        includes(&self.methods, &other.methods) && includes(&self.paths, &other.paths)
    }
}

impl PathPattern {
    pub fn parse(text: &str, ignores_case: bool) -> Result<Self, String> {
        if !text.starts_with('/') {
            return Err("a path begins with `/`".into());
        } else if text.split_once('?').is_some_and(|(_, rest)| rest.contains('=')) {
            return Err("a rule cannot match a query: remove it".into());
        } else if text.contains(['#', ' ']) || text.len() > 1024 {
            return Err("write a path of up to 1,024 bytes, with no space or `#`".into());
        }
        let mut glob = GlobBuilder::new(text);
        glob.literal_separator(true)
            .backslash_escape(true)
            .empty_alternates(true)
            .case_insensitive(ignores_case);
        let glob = glob.build().map_err(|error| error.kind().to_string())?;
        // The library panics on a regex that is nested too deep.
        if text.matches('{').count() > 16 {
            return Err("it has too many braces: list the paths one by one".into());
        }
        Ok(Self(glob.compile_matcher()))
    }

    pub fn as_str(&self) -> &str {
        self.0.glob().glob()
    }

    /// Paths that it matches, with `filler` for each wildcard. None if it has classes or choices.
    pub fn examples(&self, filler: &str) -> Option<[String; 3]> {
        let text = self.as_str();
        let deep = [filler; 12].join("/");
        (!text.contains(['?', '[', '{', '\\'])).then(|| {
            [filler, &deep, ""].map(|folders| {
                let text = if folders.is_empty() { text.replace("/**/", "/") } else { text.into() };
                let segment = |part: &str| match part {
                    "**" => folders.to_owned(),
                    _ => part.replace('*', if folders.is_empty() { "" } else { filler }),
                };
                text.split('/').map(segment).collect::<Vec<_>>().join("/")
            })
        })
    }

    pub fn matches(&self, path: &[u8]) -> bool {
        self.0.is_match_candidate(&Candidate::from_bytes(path))
    }
}

impl PartialEq for PathPattern {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for PathPattern {}

/// By what is sent, and not by the name that the policy gives it.
impl PartialEq for Injection {
    fn eq(&self, other: &Self) -> bool {
        (&self.header, &self.form, &self.source) == (&other.header, &other.form, &other.source)
    }
}

impl Eq for Injection {}

/// `GET,POST /v1/**`
impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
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
            Self::File(path) => write!(f, "file:{}", path.to_string_lossy().escape_debug()),
        }
    }
}
