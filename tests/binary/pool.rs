//! One proxy for many sandboxes.

mod addresses;
mod gateway;
mod namespaces;

use crate::support::*;

/// Profiles `red` and `blue`, each with a host of its own name on one port.
fn two_profiles(port: u16, protocol: &str) -> String {
    let (red, blue) = (rule("red.test", port, protocol), rule("blue.test", port, protocol));
    format!("allow: []\nprofiles:\n  red: {{allow: [{red}]}}\n  blue: {{allow: [{blue}]}}\n")
}
