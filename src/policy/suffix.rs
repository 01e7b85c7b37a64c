//! Wildcards that reach into names which strangers can own.

use super::pattern::Names;

pub enum SharedSuffix {
    /// `*.com`, `*.co.uk`: a whole registry.
    Registry,
    /// A hosting service's domain, below which anyone can get a name.
    Tenants,
}

/// Who else can own a name that the pattern matches, by the Public Suffix List.
pub fn shared_suffix(names: &Names) -> Option<SharedSuffix> {
    if !names.is_wildcard() {
        return None;
    }
    let fixed = names.fixed_suffix();
    if fixed.is_empty() {
        return Some(SharedSuffix::Registry);
    }
    // Asking about a child also finds the list's own wildcard entries, such as `*.ck`.
    let child = format!("any-name.{fixed}");
    let suffix = psl::suffix(child.as_bytes()).filter(|s| s.as_bytes().len() >= fixed.len())?;
    match suffix.typ()? {
        // Reserved for home networks by RFC 8375, so no registry is behind it.
        psl::Type::Icann if fixed == "home.arpa" => None,
        psl::Type::Icann => Some(SharedSuffix::Registry),
        psl::Type::Private => Some(SharedSuffix::Tenants),
    }
}

/// Whether a name ends as names on the internet do, and not in a private ending.
pub fn has_public_suffix(name: &str) -> bool {
    psl::suffix(name.as_bytes()).is_some_and(|suffix| suffix.is_known())
}
