//! Reasons about all the names that a pattern matches, by way of one or two of them.
//!
//! A typical name has, for each wildcard, a character that no rule can spell. So only another
//! wildcard matches it, and a pattern that matches the typical names matches all the rest too.

use crate::model::{Host, Name};
use crate::policy::{NameScope, Names, Pattern};

const ANYTHING: &str = "#";
/// Two labels full of wildcards overlap in exponentially many ways.
const MAX_STEPS: usize = 100_000;

impl Names {
    pub(super) fn typical(&self) -> impl Iterator<Item = Name> + use<> {
        let itself = self.labels.replace('*', ANYTHING);
        let below = (self.reach != NameScope::Itself).then(|| format!("{ANYTHING}.{itself}"));
        let itself = (self.reach != NameScope::Below).then_some(itself);
        itself.into_iter().chain(below).map(|text| Name::symbolic(&text))
    }

    pub(super) fn includes(&self, other: &Self) -> bool {
        other.typical().all(|name| self.matches(&name))
    }

    /// Patterns for the names that both match, or `None` if they are too many to list.
    pub(super) fn overlap(&self, other: &Self) -> Option<Vec<Self>> {
        let (ours, theirs) = (self.fixed_suffix(), other.fixed_suffix());
        if !ours.ends_with(theirs) && !theirs.ends_with(ours) {
            return Some(Vec::new());
        }
        let depth = |names: &Self| names.labels.split('.').count();
        let (short, long) = if depth(self) <= depth(other) { (self, other) } else { (other, self) };
        let reach = match (short.reach, long.reach) {
            (NameScope::Itself, _) if depth(short) < depth(long) => return Some(Vec::new()),
            (_, reach) if depth(short) < depth(long) => reach,
            (NameScope::ItselfAndBelow, reach) | (reach, NameScope::ItselfAndBelow) => reach,
            (one, another) if one == another => one,
            _ => return Some(Vec::new()),
        };
        let (mut spellings, mut steps) = (vec![String::new()], MAX_STEPS);
        let shorter = short.labels.rsplit('.').chain(std::iter::repeat("*"));
        for (one, another) in long.labels.rsplit('.').zip(shorter) {
            let mut labels = common(one.as_bytes(), another.as_bytes(), &mut steps)?;
            labels.sort();
            labels.dedup();
            steps = steps.checked_sub(labels.len() * spellings.len())?;
            let joined = labels
                .iter()
                .flat_map(|label| spellings.iter().map(move |rest| format!(".{label}{rest}")));
            spellings = joined.collect();
        }
        Some(spellings.iter().map(|labels| Self { reach, labels: labels[1..].into() }).collect())
    }
}

impl Pattern {
    pub(super) fn includes(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, _) => true,
            (Self::Names(ours), Self::Names(theirs)) => ours.includes(theirs),
            (Self::Range(ours), Self::Range(theirs)) => ours.contains(theirs),
            _ => false,
        }
    }

    /// A host that every pattern which includes this one matches.
    pub(super) fn typical_host(&self) -> Host {
        match self {
            Self::Any => any_name(),
            Self::Names(names) => names.typical().next().map_or_else(any_name, Host::Name),
            Self::Range(range) => Host::Ip(range.addr()),
        }
    }
}

/// Stands for the names that no rule speaks of.
pub(super) fn any_name() -> Host {
    Host::Name(Name::symbolic(ANYTHING))
}

/// Text about a typical name, with its wildcards put back.
pub(super) fn readable(text: impl ToString) -> String {
    text.to_string().replace(ANYTHING, "*")
}

/// Globs for the labels that both globs match.
fn common(one: &[u8], another: &[u8], steps: &mut usize) -> Option<Vec<String>> {
    *steps = steps.checked_sub(1)?;
    let mut after = |symbol: Option<u8>, one, another| -> Option<Vec<_>> {
        let rests = common(one, another, steps)?.into_iter();
        Some(
            rests
                .map(|rest| match symbol {
                    Some(b'*') if rest.starts_with('*') => rest,
                    Some(symbol) => format!("{}{rest}", char::from(symbol)),
                    None => rest,
                })
                .collect(),
        )
    };
    Some(match (one, another) {
        ([], []) => vec![String::new()],
        ([b'*', a @ ..], [b'*', b @ ..]) => {
            [after(Some(b'*'), a, another)?, after(Some(b'*'), one, b)?].concat()
        }
        (star @ [b'*', past @ ..], text) | (text, star @ [b'*', past @ ..]) => match text {
            [] => after(None, past, text)?,
            [first, rest @ ..] => {
                [after(None, past, text)?, after(Some(*first), star, rest)?].concat()
            }
        },
        ([x, a @ ..], [y, b @ ..]) if x == y => after(Some(*x), a, b)?,
        _ => Vec::new(),
    })
}
