//! Writes a policy for a person to read and edit.

use std::fmt::{
    Write, {self},
};

use crate::policy::DEFAULT_PROFILE;

/// One entry of a list. Neither part may hold a line break.
pub enum DraftLine {
    /// A rule, already in YAML, and a comment if that is not empty.
    Rule(String, String),
    Comment(String),
}

#[derive(Default)]
pub struct Draft {
    pub heading: Vec<String>,
    pub deny: Vec<DraftLine>,
    pub profiles: Vec<DraftProfile>,
}

#[derive(Default)]
pub struct DraftProfile {
    pub name: String,
    pub extends: Option<String>,
    pub is_observing: bool,
    pub allow: Vec<DraftLine>,
    pub deny: Vec<DraftLine>,
}

impl DraftLine {
    pub fn host(host: impl ToString) -> Self {
        Self::Rule(quoted(host), String::new())
    }
}

/// YAML reads a JSON string as just that text.
pub fn quoted(text: impl ToString) -> String {
    serde_json::Value::from(text.to_string()).to_string()
}

impl fmt::Display for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.heading.iter().try_for_each(|line| writeln!(f, "# {line}"))?;
        let is_plain = |p: &&DraftProfile| {
            p.name == DEFAULT_PROFILE && p.extends.is_none() && !p.is_observing && p.deny.is_empty()
        };
        let (plain, others): (Vec<_>, Vec<_>) = self.profiles.iter().partition(is_plain);
        if !plain.is_empty() || others.is_empty() {
            list(f, "", "allow", plain.first().map_or(&[], |default| &default.allow))?;
        }
        if !self.deny.is_empty() {
            list(f, "", "deny", &self.deny)?;
        }
        if !others.is_empty() {
            writeln!(f, "profiles:")?;
        }
        for profile in others {
            writeln!(f, "  {}:", name(&profile.name))?;
            if let Some(parent) = &profile.extends {
                writeln!(f, "    extends: [{}]", name(parent))?;
            }
            if profile.is_observing {
                writeln!(f, "    mode: observe")?;
            }
            list(f, "    ", "allow", &profile.allow)?;
            if !profile.deny.is_empty() {
                list(f, "    ", "deny", &profile.deny)?;
            }
        }
        Ok(())
    }
}

fn list(out: &mut impl Write, indent: &str, key: &str, lines: &[DraftLine]) -> fmt::Result {
    let has_rule = lines.iter().any(|line| matches!(line, DraftLine::Rule(..)));
    writeln!(out, "{indent}{key}:{}", if has_rule { "" } else { " []" })?;
    lines.iter().try_for_each(|line| match line {
        DraftLine::Rule(rule, note) if note.is_empty() => writeln!(out, "{indent}  - {rule}"),
        DraftLine::Rule(rule, note) => writeln!(out, "{indent}  - {rule:36}  # {note}"),
        DraftLine::Comment(text) => writeln!(out, "{indent}  # {text}"),
    })
}

fn name(profile: &str) -> String {
    let is_word = profile.starts_with(char::is_alphabetic) && !profile.eq_ignore_ascii_case("null");
    if is_word { profile.into() } else { quoted(profile) }
}
