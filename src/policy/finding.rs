//! What is wrong with a policy, where, and how to mend it.

use std::fmt;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

/// One policy file, already read.
#[derive(Clone, Debug)]
pub struct Source {
    /// The path to show in messages.
    pub name: Arc<str>,
    pub text: Arc<str>,
}

/// A place in one of a policy's sources.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    file: u32,
    line: u32,
    column: u32,
}

/// A problem at a position, before it is joined with its source.
#[derive(Debug)]
pub struct Problem {
    pub position: Position,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[derive(strum::Display, strum::IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub file: String,
    pub line: u32,
    pub column: u32,
    pub message: String,
    #[serde(skip)]
    excerpt: String,
}

/// All that was found in one pass over a policy.
#[derive(Clone, Debug, Default)]
pub struct Findings(pub Vec<Finding>);

impl Source {
    pub fn new(name: &str, text: &str) -> Self {
        Self { name: name.into(), text: text.trim_start_matches('\u{feff}').into() }
    }

    /// Reads UTF-8, or the UTF-16 with a byte-order mark that PowerShell writes.
    pub fn decode(name: &str, bytes: &[u8]) -> Result<Self, String> {
        let unit: fn([u8; 2]) -> u16 = match bytes {
            [0xff, 0xfe, ..] => u16::from_le_bytes,
            [0xfe, 0xff, ..] => u16::from_be_bytes,
            _ => {
                return str::from_utf8(bytes).map(|text| Self::new(name, text)).map_err(|error| {
                    let start = String::from_utf8_lossy(&bytes[..error.valid_up_to()]);
                    let line = start.matches('\n').count() + 1;
                    let column = start.chars().rev().take_while(|&c| c != '\n').count() + 1;
                    format!("{name}:{line}:{column}: this is not UTF-8: save the file as UTF-8")
                });
            }
        };
        let (pairs, rest) = bytes.as_chunks();
        match String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()) {
            Ok(text) if rest.is_empty() => Ok(Self::new(name, &text)),
            _ => Err(format!("{name}: this is broken UTF-16: save the file as UTF-8")),
        }
    }

    pub fn line(&self, position: Position) -> &str {
        self.text.lines().nth((position.line as usize).saturating_sub(1)).unwrap_or_default()
    }
}

impl Position {
    /// Lines and columns count from one.
    pub fn new(file: usize, line: usize, column: usize) -> Self {
        let narrow = |number| u32::try_from(number).unwrap_or(u32::MAX);
        Self { file: narrow(file), line: narrow(line), column: narrow(column) }
    }

    pub fn file(self) -> usize {
        self.file as usize
    }

    pub fn line(self) -> u32 {
        self.line
    }

    pub fn problem(self, message: impl Into<String>) -> Problem {
        Problem { position: self, message: message.into() }
    }
}

impl Problem {
    pub fn into_finding(self, severity: Severity, sources: &[Source]) -> Finding {
        let Position { line, column, .. } = self.position;
        let source = &sources[self.position.file()];
        Finding {
            severity,
            file: source.name.to_string(),
            line,
            column,
            message: self.message,
            excerpt: source.line(self.position).to_owned(),
        }
    }
}

impl Finding {
    /// The finding over an excerpt of its source, with terminal colours.
    pub fn render(&self) -> String {
        let level = match self.severity {
            Severity::Error => Level::ERROR,
            Severity::Warning => Level::WARNING,
        };
        let text = &self.excerpt;
        let skipped = (self.column as usize).saturating_sub(1);
        let start = text.char_indices().nth(skipped).map_or(text.len(), |(offset, _)| offset);
        let word = text[start..].split([' ', ',']).next().unwrap_or_default();
        let snippet = Snippet::source(text)
            .path(&self.file)
            .line_start(self.line as usize)
            .annotation(AnnotationKind::Primary.span(start..start + word.len()));
        let report = Group::with_title(level.primary_title(&self.message)).element(snippet);
        Renderer::styled().render(&[report])
    }
}

impl Findings {
    pub fn of(&self, severity: Severity) -> impl Iterator<Item = &Finding> {
        self.0.iter().filter(move |finding| finding.severity == severity)
    }

    pub fn count(&self, severity: Severity) -> usize {
        self.of(severity).count()
    }

    /// The warnings, if there is no error.
    pub fn into_warnings(self) -> Result<Vec<Finding>, Self> {
        if self.count(Severity::Error) == 0 { Ok(self.0) } else { Err(self) }
    }

    /// The first error, and how many follow it, on one line.
    pub fn summary(&self) -> Option<String> {
        let first = self.of(Severity::Error).next()?;
        Some(match self.count(Severity::Error) - 1 {
            0 => first.to_string(),
            more => format!("{first} (and {more} more)"),
        })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}: {}", self.file, self.line, self.column, self.message)
    }
}
