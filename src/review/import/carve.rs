//! Spells out a wildcard less some of its names, since here no allow rule beats a deny.

use std::collections::BTreeSet;

use crate::policy::{NameScope, Names, Pattern};

const ALPHABET: &str = "abcdefghijklmnopqrstuvwxyz0123456789-_";

/// Patterns for every name below `parent` that none of `spared` matches.
pub fn below_except(parent: &str, spared: &[&Names]) -> Vec<String> {
    let has = |labels: &str, reach| {
        spared.iter().any(|names| *names.labels == *labels && names.reach == reach)
    };
    let suffix = format!(".{parent}");
    let fronts = spared.iter().filter_map(|names| names.labels.strip_suffix(&suffix));
    let children: BTreeSet<_> = fronts.filter_map(|front| front.rsplit('.').next()).collect();
    if has(parent, NameScope::Below) {
        return Vec::new();
    } else if children.is_empty() {
        return vec![format!("*{suffix}")];
    }
    let mut patterns: Vec<_> =
        other_labels("", &children).iter().map(|label| format!(".{label}{suffix}")).collect();
    for child in children.iter().map(|label| format!("{label}{suffix}")) {
        patterns.extend(below_except(&child, spared));
        patterns.extend((!has(&child, NameScope::Itself)).then_some(child));
    }
    patterns.retain(|pattern| Pattern::parse(pattern).is_ok());
    patterns
}

/// Globs for the labels that are longer than `start`, begin with it, and are not in `labels`.
fn other_labels(start: &str, labels: &BTreeSet<&str>) -> Vec<String> {
    let mut globs = Vec::new();
    for longer in ALPHABET.chars().map(|next| format!("{start}{next}")) {
        if labels.iter().any(|label| label.starts_with(&longer)) {
            globs.extend(other_labels(&longer, labels));
            globs.extend((!labels.contains(&*longer)).then_some(longer));
        } else {
            globs.push(longer + "*");
        }
    }
    globs
}
