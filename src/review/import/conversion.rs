//! What the importers share: collecting errors and warnings, and turning an entry into a pattern.

use crate::model::Host;
use crate::policy::{
    Findings, NamePattern, NameScope, Pattern, Position, Problem, SharedSuffix, Source, locate,
    shared_suffix,
};
use crate::review::draft::Draft;

/// The policy as YAML, or `None` if the file is invalid, with all errors and warnings.
pub type Imported = (Option<String>, Findings);

#[derive(Default)]
pub struct Diagnostics {
    pub errors: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

/// Why a part of the file is left out of the policy.
#[derive(Debug, thiserror::Error)]
pub enum SkipReason {
    #[error("it is not a host name, so the other proxy never matched it")]
    NotAHost,
    #[error("clients send such names as punycode, so the other proxy never matched it")]
    NotAscii,
    #[error("it covers names that anyone can register, and sandgate does not allow such a rule")]
    PublicSuffix,
    #[error("it is not a public address, and Smokescreen refuses those even if its ACL lists them")]
    NonPublicAddress,
    #[error("Squid does not treat `*` as a wildcard (it uses a leading dot)")]
    SquidAsterisk,
    #[error("Squid uses it for addresses that have no reverse DNS name, and sandgate does not")]
    SquidNone,
    #[error("sandgate does not import this key")]
    UnknownKey,
}

impl Diagnostics {
    pub fn warn_skipped(&mut self, position: Position, entry: &str, reason: &SkipReason) {
        let message = format!("`{}` is left out: {reason}", entry.escape_debug());
        self.warnings.push(position.problem(message));
    }

    /// Returns the result of the import. Any error means that there is no policy.
    pub fn finish(mut self, draft: Result<Draft, Problem>, source: Source) -> Imported {
        let policy = match draft {
            Ok(draft) if self.errors.is_empty() => Some(draft.to_yaml()),
            Ok(_) => None,
            Err(error) => {
                self.errors.push(error);
                None
            }
        };
        (policy, locate(self.errors, self.warnings, &[source]))
    }
}

/// Parses a host name or an address. Smokescreen and Squid compare entries as plain text, so the
/// rest of sandgate's syntax, such as ports and ranges, must not be read into an entry.
pub fn parse_pattern(host: &str, scope: NameScope) -> Result<Pattern, SkipReason> {
    match host.parse() {
        Ok(Host::Name(_)) if !host.is_ascii() => Err(SkipReason::NotAscii),
        Ok(Host::Name(name)) => {
            Ok(Pattern::NamePattern(NamePattern { scope, labels: name.as_str().into() }))
        }
        Ok(Host::Ip(ip)) if scope == NameScope::Exact => Ok(Pattern::Range(ip.into())),
        Ok(Host::Ip(_)) | Err(_) => Err(SkipReason::NotAHost),
    }
}

/// Rejects a pattern such as `*.com`, which would be an error in an `allow` list.
pub fn check_allowable(pattern: Pattern) -> Result<Pattern, SkipReason> {
    if let Pattern::NamePattern(names) = &pattern
        && matches!(shared_suffix(names), Some(SharedSuffix::Registry))
    {
        return Err(SkipReason::PublicSuffix);
    }
    Ok(pattern)
}
