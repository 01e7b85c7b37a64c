//! Puts a denial into words: what happened, and what would allow it.
//!
//! The reason's row in `model::reason` chooses the message and the kind of remedy. This file words
//! the remedy, either as an edit to the policy file or as a flag of `sandgate run`.

use std::net::IpAddr;

use super::rule::Rule;
use crate::model::{Host, MessageArgs, Reason, Remedy, Target};

/// A denial to describe.
#[derive(Clone, Copy)]
pub struct Advice<'a> {
    pub reason: Reason,
    pub target: &'a Target,
    /// Whether to show the port in `target`. A DNS query has none.
    pub has_port: bool,
    pub profile: &'a str,
    /// The deny rule that matched, or the allow rule that came nearest to matching.
    pub rule: Option<&'a Rule>,
}

impl Advice<'_> {
    /// Returns one line that fits in an HTTP reason phrase, which is all that most clients show.
    pub fn summary(&self) -> String {
        (self.reason.info().message)(&MessageArgs {
            destination: &self.destination(),
            host: Some(&self.target.host),
            port: self.target.port,
            profile: self.profile,
            protocol: self.rule.map(|rule| rule.protocol_on(self.target.port)),
            is_request_rule: self.is_request_rule(),
        })
    }

    /// Returns the policy edit that would allow the attempt. The sandbox reads this, so it reveals
    /// no resolved address, and no rule other than the one that caused the denial.
    pub fn remedy(&self) -> Option<String> {
        let target = self.destination();
        let profile = self.profile;
        let add = |entry: String| {
            format!(
                "To allow it, add this to the `allow` list of profile {profile}:\n\n  - {entry}"
            )
        };
        Some(match self.reason.info().remedy {
            Remedy::AddRule if !self.has_port => {
                add(target) + "\n\nThat allows ports 80 and 443. For another port, append :PORT."
            }
            Remedy::AddRule => add(quote_ipv6(target, '"')),
            Remedy::AddNetwork if self.is_address() && self.rule.is_none() => {
                add(quote_ipv6(target, '"'))
            }
            Remedy::AddNetwork => add(format!("{{host: \"{target}\", networks: [ITS_ADDRESS]}}")),
            Remedy::AllowTcp if self.is_request_rule() => return None,
            Remedy::AllowTcp => add(format!("{{host: \"{target}\", protocol: tcp}}")),
            Remedy::AddMethodOrPath => {
                let rule = self.rule?;
                format!(
                    "The rule `{rule}` allows {}. To allow more, add to its `methods` or `paths`.",
                    rule.inspection.as_ref()?
                )
            }
            Remedy::ExtendExpiry => {
                format!("To allow it again, give the rule `{}` a later `expires`.", self.rule?)
            }
            Remedy::NarrowDenyRule => {
                "Deny wins over allow: to allow it, narrow the deny rule.".into()
            }
            Remedy::UseSameHost => {
                "Use the same host name in the request to the proxy and inside the connection."
                    .into()
            }
            Remedy::SendToken => {
                "Send a current token as the password: http://sandbox:TOKEN@PROXY".into()
            }
            Remedy::None => return None,
        })
    }

    /// Returns the fix as a flag of `sandgate run`. Its user is trusted, and may see the resolved
    /// `address` and the `request`.
    pub fn flag_remedy(&self, address: Option<IpAddr>, request: &str) -> String {
        let target = self.destination();
        let allow_with =
            |keys: &str| format!("to permit it: --allow '{{host: \"{target}\", {keys}}}'");
        match (self.reason.info().remedy, address) {
            (Remedy::AddNetwork, Some(address)) if !self.is_address() => {
                allow_with(&format!("networks: \"{address}\""))
            }
            (Remedy::AddRule | Remedy::AddNetwork | Remedy::ExtendExpiry, _) => {
                let ports = if self.has_port { "" } else { " (add :PORT unless it is 80 or 443)" };
                format!("to permit it: --allow {}{ports}", quote_ipv6(target, '\''))
            }
            (Remedy::AllowTcp, _) => allow_with("protocol: tcp"),
            (Remedy::AddMethodOrPath, _) => {
                format!(
                    "{request} is not allowed: add it to the `methods` and `paths` of the host's rule"
                )
            }
            (Remedy::NarrowDenyRule, _) => "a deny rule in the policy wins over any --allow".into(),
            (Remedy::UseSameHost | Remedy::SendToken | Remedy::None, _) => self.summary(),
        }
    }

    fn destination(&self) -> String {
        if self.has_port { self.target.to_string() } else { self.target.host.to_string() }
    }

    fn is_address(&self) -> bool {
        matches!(self.target.host, Host::Ip(_))
    }

    fn is_request_rule(&self) -> bool {
        self.rule.is_some_and(|rule| rule.inspection.is_some())
    }
}

/// Quotes an IPv6 address, because its brackets have a meaning in both YAML and shells.
fn quote_ipv6(target: String, quote: char) -> String {
    if target.starts_with('[') { format!("{quote}{target}{quote}") } else { target }
}
