//! Writes "every subdomain except these" as a list of patterns.
//!
//! In Smokescreen, a service's own entry overrides the global deny list. In a policy, deny always
//! wins, so the denied wildcard must be replaced by patterns that leave the exceptions out. For
//! example, `*.example.com` without `b.example.com` becomes `.a*.example.com`, `.ba*.example.com`,
//! `.bb*.example.com`, `*.b.example.com`, `.c*.example.com` and so on.

use std::collections::BTreeSet;

use crate::policy::{NamePattern, NameScope, Pattern};

const LABEL_CHARACTERS: &str = "abcdefghijklmnopqrstuvwxyz0123456789-_";

/// Returns patterns for every subdomain of `parent` that none of the exceptions matches.
pub fn subdomains_except(parent: &str, exceptions: &[&NamePattern]) -> Vec<String> {
    let is_exception = |labels: &str, scope| {
        exceptions.iter().any(|names| *names.labels == *labels && names.scope == scope)
    };
    if is_exception(parent, NameScope::Subdomains) {
        return Vec::new();
    }
    // These are the labels directly below `parent` that lead to an exception.
    let suffix = format!(".{parent}");
    let child_labels: BTreeSet<_> = exceptions
        .iter()
        .filter_map(|names| names.labels.strip_suffix(&suffix)?.rsplit('.').next())
        .collect();
    if child_labels.is_empty() {
        return vec![format!("*{suffix}")];
    }

    let mut patterns = Vec::new();
    for glob in labels_except("", &child_labels) {
        patterns.push(format!(".{glob}{suffix}"));
    }
    for label in child_labels {
        let child = format!("{label}{suffix}");
        patterns.extend(subdomains_except(&child, exceptions));
        if !is_exception(&child, NameScope::Exact) {
            patterns.push(child);
        }
    }
    // A pattern that does not parse, such as one that is too long, matches no valid name.
    patterns.retain(|pattern| Pattern::parse(pattern).is_ok());
    patterns
}

/// Returns globs for every label that begins with `prefix`, is longer than it, and is not excluded.
fn labels_except(prefix: &str, excluded: &BTreeSet<&str>) -> Vec<String> {
    let mut globs = Vec::new();
    for next in LABEL_CHARACTERS.chars() {
        let longer = format!("{prefix}{next}");
        if !excluded.iter().any(|label| label.starts_with(&longer)) {
            globs.push(longer + "*");
            continue;
        }
        globs.extend(labels_except(&longer, excluded));
        if !excluded.contains(&*longer) {
            globs.push(longer);
        }
    }
    globs
}
