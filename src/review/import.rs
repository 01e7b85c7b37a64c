//! Other proxies' lists as policies. What cannot carry over is left out, with a warning.

mod carve;
mod smokescreen;
mod squid;

use super::draft::Draft;
use crate::model::Host;
use crate::policy::{
    Findings, NameScope, Names, Pattern, Problem, Severity, SharedSuffix, Source, locate,
    shared_suffix,
};

#[derive(Default)]
struct Report {
    errors: Vec<Problem>,
    warnings: Vec<Problem>,
}

/// The policy as YAML, unless the file is invalid, and all that was found.
pub type Imported = (Option<String>, Findings);

pub fn from_smokescreen(source: Source) -> Imported {
    run(source, smokescreen::convert)
}

pub fn from_squid(source: Source) -> Imported {
    run(source, squid::convert)
}

fn run(source: Source, convert: fn(&Source, &mut Report) -> Result<Draft, Problem>) -> Imported {
    let mut report = Report::default();
    let draft = convert(&source, &mut report).map_err(|problem| report.errors.push(problem));
    let findings = locate(report.errors, report.warnings, &[source]);
    let is_valid = findings.count(Severity::Error) == 0;
    (draft.ok().filter(|_| is_valid).map(|draft| draft.to_string()), findings)
}

/// Both proxies compare plain text, so nothing but a name or an address may be read into it.
fn pattern(host: &str, reach: NameScope) -> Result<Pattern, &'static str> {
    match (host.parse(), reach) {
        (Ok(Host::Name(name)), _) if host.is_ascii() => {
            Ok(Pattern::Names(Names { reach, labels: name.as_str().into() }))
        }
        (Ok(Host::Name(_)), _) => Err("matches no request there, as clients send punycode"),
        (Ok(Host::Ip(ip)), NameScope::Itself) => Ok(Pattern::Range(ip.into())),
        _ => Err("is no host name, and so matches no request there"),
    }
}

fn allowable(pattern: Pattern) -> Result<Pattern, &'static str> {
    match &pattern {
        Pattern::Names(names) if matches!(shared_suffix(names), Some(SharedSuffix::Registry)) => {
            Err("allows names that anyone can register, which no sandgate policy may")
        }
        _ => Ok(pattern),
    }
}

fn left_out(entry: &str, why: &str) -> String {
    format!("`{}` {why}: it is left out", entry.escape_debug())
}
