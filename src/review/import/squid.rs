//! The file of a Squid `dstdomain` ACL.

use std::collections::HashSet;

use super::{Report, allowable, left_out, pattern};
use crate::policy::{DEFAULT_PROFILE, NameScope, Position, Problem, Source};
use crate::review::draft::{Draft, DraftLine, DraftProfile};

pub fn convert(source: &Source, report: &mut Report) -> Result<Draft, Problem> {
    let (mut allow, mut seen) = (Vec::new(), HashSet::new());
    for (number, line) in source.text.lines().enumerate() {
        let place = Position::new(
            0,
            number + 1,
            line.chars().take_while(|c| c.is_whitespace()).count() + 1,
        );
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        let Some(entry) = words.next() else { continue };
        if words.next().is_some() || entry.contains(char::is_control) {
            report.errors.push(
                place.problem(
                    "a `dstdomain` list has one name on each line: is this the right file?",
                ),
            );
            continue;
        }
        let read = match entry.strip_prefix('.') {
            _ if entry.contains('*') => Err("is no wildcard to Squid, where a leading dot is"),
            _ if entry == "none" => Err("stands for addresses with no reverse name"),
            Some(parent) => pattern(parent, NameScope::ItselfAndBelow),
            None => pattern(entry, NameScope::Itself),
        };
        match read.and_then(allowable) {
            Ok(pattern) => {
                allow.extend(seen.insert(pattern.to_string()).then(|| DraftLine::host(pattern)))
            }
            Err(why) => report.warnings.push(place.problem(left_out(entry, why))),
        }
    }
    if allow.is_empty() {
        report.warnings.push(
            Position::new(0, 1, 1).problem("no name carries over, so the policy denies everything"),
        );
    }
    Ok(Draft {
        heading: vec![
            "Imported from a Squid dstdomain list. Each rule opens ports 80 and 443.".into(),
        ],
        profiles: vec![DraftProfile {
            name: DEFAULT_PROFILE.into(),
            allow,
            ..DraftProfile::default()
        }],
        ..Draft::default()
    })
}
