//! Uses the Public Suffix List to detect wildcards that match names which anyone can obtain.
//!
//! An attacker could receive a sandbox's data at such a name, so the parser rejects these allow
//! rules or warns about them.

use std::cell::Cell;

use psl::Psl;

use super::pattern::{NamePattern, NameScope};

pub enum SharedSuffix {
    /// The suffix belongs to a registry, as in `*.com` or `*.co.uk`.
    Registry,
    /// The suffix belongs to a hosting service that gives subdomains to its customers.
    Tenants,
    /// The suffix has one owner, but there are shared suffixes below it. For example,
    /// `amazonaws.com` has `s3.amazonaws.com`.
    FurtherDown,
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
    let suffix = find_suffix(&mut labels(fixed).chain([&b"any-name"[..]]));
    let Some(kind) = suffix.typ.filter(|_| suffix.len >= fixed.len()) else {
        // A customer's name is at least two labels below, which `logs-*.example.com` cannot match.
        let labels_below = names.labels.split('.').count() - fixed.split('.').count();
        let is_deep = names.scope != NameScope::Exact || labels_below >= 2;
        return (is_deep && has_suffix_below(fixed)).then_some(SharedSuffix::FurtherDown);
    };
    match kind {
        // RFC 8375 reserves this domain for home networks, so nobody can register a name in it.
        psl::Type::Icann if fixed == "home.arpa" => None,
        psl::Type::Icann => Some(SharedSuffix::Registry),
        psl::Type::Private => Some(SharedSuffix::Tenants),
    }
}

/// Returns whether the list has an entry that is a subdomain of `domain`.
///
/// `psl` cannot list its entries. It walks a tree from the last label, and asks for another label
/// only at a node that has children, so this watches whether it asks for one past `domain`.
fn has_suffix_below(domain: &str) -> bool {
    let has_asked = Cell::new(false);
    let past_the_end = std::iter::from_fn(|| {
        has_asked.set(true);
        None
    });
    find_suffix(&mut labels(domain).chain(past_the_end));
    has_asked.get()
}

/// Returns whether the name has a public suffix such as `.com`, and not a private one such as
/// `.internal`.
pub fn has_public_suffix(name: &str) -> bool {
    find_suffix(&mut labels(name.strip_suffix('.').unwrap_or(name))).typ.is_some()
}

/// `psl` holds the list as generic code. Every lookup comes here, so that it is compiled only once.
fn find_suffix(labels: &mut dyn Iterator<Item = &[u8]>) -> psl::Info {
    psl::List.find(labels)
}

/// Returns the labels in the order that `psl` reads them, from the last to the first.
fn labels(name: &str) -> impl Iterator<Item = &[u8]> {
    name.rsplit('.').map(str::as_bytes)
}
