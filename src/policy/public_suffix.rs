//! Uses the Public Suffix List to detect wildcards that match names which anyone can obtain.
//!
//! An attacker could receive a sandbox's data at such a name, so the parser rejects these allow
//! rules or warns about them.

use super::pattern::NamePattern;

pub enum SharedSuffix {
    /// The suffix belongs to a registry, as in `*.com` or `*.co.uk`.
    Registry,
    /// The suffix belongs to a hosting service that gives subdomains to its customers.
    Tenants,
}

/// Returns the kind of shared suffix under which the pattern has a wildcard, if any.
pub fn shared_suffix(names: &NamePattern) -> Option<SharedSuffix> {
    if !names.is_wildcard() {
        return None;
    }
    let fixed = names.fixed_suffix();
    if fixed.is_empty() {
        return Some(SharedSuffix::Registry);
    }
    // Looking up a subdomain also finds the list's own wildcard entries, such as `*.ck`.
    let child = format!("any-name.{fixed}");
    let suffix = psl::suffix(child.as_bytes()).filter(|s| s.as_bytes().len() >= fixed.len())?;
    match suffix.typ()? {
        // RFC 8375 reserves this domain for home networks, so nobody can register a name in it.
        psl::Type::Icann if fixed == "home.arpa" => None,
        psl::Type::Icann => Some(SharedSuffix::Registry),
        psl::Type::Private => Some(SharedSuffix::Tenants),
    }
}

/// Returns whether the name has a public suffix such as `.com`, and not a private one such as
/// `.internal`.
pub fn has_public_suffix(name: &str) -> bool {
    psl::suffix(name.as_bytes()).is_some_and(|suffix| suffix.is_known())
}
