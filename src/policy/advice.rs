//! A denial in words that a person or an agent can act on.

use super::rule::Rule;
use crate::model::{Host, Reason, Target};

/// A denial to put into words. They are shown to the sandbox, so they give away no address that
/// a name resolved to, and no rule but the one that stood in the way.
#[derive(Clone, Copy)]
pub struct Advice<'a> {
    pub reason: Reason,
    pub target: &'a Target,
    /// A DNS query has no port, so the one in `target` must not be shown.
    pub has_port: bool,
    pub profile: &'a str,
    pub rule: Option<&'a Rule>,
}

impl Advice<'_> {
    /// One line, fit for a reason phrase, which is all that most clients show.
    pub fn summary(&self) -> String {
        let (target, profile) = (self.destination(), self.profile);
        let Target { host, port } = self.target;
        match self.reason {
            Reason::NotListed => format!("{target} is not on the allowlist of profile {profile}"),
            Reason::PortNotAllowed => {
                format!("profile {profile} allows {host}, but not on port {port}")
            }
            Reason::DenyRule if self.rule.is_some_and(|rule| rule.inspection.is_some()) => {
                format!("this request to {target} is on the deny list of profile {profile}")
            }
            Reason::MethodNotAllowed => {
                format!("profile {profile} does not allow this method on {target}")
            }
            Reason::PathNotAllowed => {
                format!("profile {profile} does not allow this path on {target}")
            }
            Reason::DenyRule => format!("{target} is on the deny list of profile {profile}"),
            Reason::Expired => format!("the rule for {target} in profile {profile} has expired"),
            Reason::PrivateAddress => {
                format!("{target} is at a non-public address that profile {profile} does not open")
            }
            Reason::SniMismatch => format!("the TLS server name sent to {target} is not {host}"),
            Reason::HostMismatch => format!("the Host field sent to {target} is not {host}"),
            Reason::ProtocolMismatch => match self.rule {
                Some(rule) => {
                    format!("profile {profile} allows only {} to {target}", rule.protocol_on(*port))
                }
                None => format!("what was sent to {target} is not that port's protocol"),
            },
            other => about_caller(other, profile),
        }
    }

    /// What would let the attempt through.
    pub fn remedy(&self) -> Option<String> {
        let (target, profile) = (self.destination(), self.profile);
        let add = |entry: String| {
            format!(
                "To allow it, add this to the `allow` list of profile {profile}:\n\n  - {entry}"
            )
        };
        Some(match (self.reason, &self.target.host) {
            (Reason::NotListed | Reason::PortNotAllowed, _) if !self.has_port => {
                add(target) + "\n\nThat allows ports 80 and 443. For another port, append :PORT."
            }
            (Reason::NotListed | Reason::PortNotAllowed, _) => add(as_yaml(target)),
            (Reason::PrivateAddress, Host::Ip(_)) if self.rule.is_none() => add(as_yaml(target)),
            (Reason::PrivateAddress, _) => {
                add(format!("{{host: \"{target}\", networks: [ITS_ADDRESS]}}"))
            }
            (Reason::ProtocolMismatch, _)
                if self.rule.is_none_or(|rule| rule.inspection.is_none()) =>
            {
                add(format!("{{host: \"{target}\", protocol: tcp}}"))
            }
            (Reason::MethodNotAllowed | Reason::PathNotAllowed, _) => {
                let rule = self.rule?;
                format!(
                    "The rule `{rule}` allows {}. To allow more, add to its `methods` or `paths`.",
                    rule.inspection.as_ref()?
                )
            }
            (Reason::DenyRule, _) => {
                "Deny wins over allow: to allow it, narrow the deny rule.".into()
            }
            (Reason::Expired, _) => {
                format!("To allow it again, give the rule `{}` a later `expires`.", self.rule?)
            }
            (Reason::SniMismatch | Reason::HostMismatch, _) => {
                "Ask the proxy for the same host that the connection then names.".into()
            }
            (Reason::CredentialRequired | Reason::CredentialInvalid, _) => {
                "Send a current token as the password: http://sandbox:TOKEN@PROXY".into()
            }
            _ => return None,
        })
    }

    fn destination(&self) -> String {
        if self.has_port { self.target.to_string() } else { self.target.host.to_string() }
    }
}

/// Words for the reasons that hold wherever the caller asks to go.
pub fn about_caller(reason: Reason, profile: &str) -> String {
    match reason {
        Reason::UnknownProfile => format!("profile {profile} is not in the policy"),
        Reason::CredentialRequired => "this proxy needs a token, as the password in its URL".into(),
        Reason::CredentialInvalid => "the token in the proxy's URL is wrong or has expired".into(),
        Reason::SandboxEnded => "the sandbox's registration has ended".into(),
        Reason::AuditUnavailable => "the proxy cannot write its audit log, and refuses all".into(),
        Reason::SelftestFailed => "the proxy failed its self-test, and refuses all".into(),
        other => format!("the request is refused ({other})"),
    }
}

/// The narrowest rule for a target, quoted where YAML needs it.
fn as_yaml(target: String) -> String {
    if target.starts_with('[') { format!("\"{target}\"") } else { target }
}
