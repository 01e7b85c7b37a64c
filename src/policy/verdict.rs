//! The input and output of the policy decision.
//!
//! `decide` and `reference` both use these types, so their results can be compared.

use std::fmt;

use super::rule::Rule;
use crate::model::{Address, Content, Host, Reason, RequestLine, Target};

/// A port that represents all the ports which no rule names.
pub const ANY_PORT: u16 = u16::MAX;

/// What is known about an attempt so far. The proxy decides again each time it learns more, and
/// more facts never turn a denial into an allow.
#[derive(Clone, Copy, Debug)]
pub struct Facts<'a> {
    pub target: &'a Target,
    /// The address that the name resolved to. It may be `None` if the target is itself an address.
    pub address: Option<Address>,
    pub content: Option<&'a Content>,
    pub request: Option<&'a RequestLine>,
}

/// The decision on an attempt, with the rule that caused it.
#[derive(Clone, Copy, Debug)]
pub enum Verdict<'p> {
    Allow(&'p Rule),
    /// The attempt passes only because the profile is in `observe` mode.
    Observe(Reason),
    /// The rule is the deny rule that matched, or the allow rule that came nearest.
    Deny(Reason, Option<&'p Rule>),
}

/// A verdict without its rule. The variants are ordered from the least access to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Deny(Reason),
    Observe(Reason),
    Allow,
}

impl<'a> Facts<'a> {
    pub fn of(target: &'a Target) -> Self {
        Self { target, address: None, content: None, request: None }
    }

    /// Returns the resolved address, or the target itself if that is an address.
    pub fn known_address(&self) -> Option<Address> {
        match self.target.host {
            Host::Ip(ip) => self.address.or(Some(Address::new(ip))),
            Host::Name(_) => self.address,
        }
    }
}

impl<'p> Verdict<'p> {
    pub fn passes(&self) -> bool {
        !matches!(self, Self::Deny(..))
    }

    pub fn outcome(&self) -> Outcome {
        match *self {
            Self::Allow(_) => Outcome::Allow,
            Self::Observe(reason) => Outcome::Observe(reason),
            Self::Deny(reason, _) => Outcome::Deny(reason),
        }
    }

    pub fn reason(&self) -> Option<Reason> {
        match *self {
            Self::Allow(_) => None,
            Self::Observe(reason) | Self::Deny(reason, _) => Some(reason),
        }
    }

    pub fn rule(&self) -> Option<&'p Rule> {
        match *self {
            Self::Allow(rule) => Some(rule),
            Self::Observe(_) => None,
            Self::Deny(_, rule) => rule,
        }
    }
}

impl Outcome {
    /// Ranks the outcome while ignoring its reason: 0 for denied, 1 for observed and 2 for allowed.
    pub fn access(self) -> u8 {
        match self {
            Self::Deny(_) => 0,
            Self::Observe(_) => 1,
            Self::Allow => 2,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Allow => f.write_str("allow"),
            Self::Observe(reason) => write!(f, "observe ({reason})"),
            Self::Deny(reason) => write!(f, "deny ({reason})"),
        }
    }
}
