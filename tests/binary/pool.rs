//! Tests one proxy that serves a pool of registered sandboxes.

mod addresses;
mod gateway;
mod namespaces;

use crate::support::*;

/// Returns a policy in which profile `red` allows `red.test` and profile `blue` allows `blue.test`.
fn two_profiles(port: u16, protocol: &str) -> String {
    let red = rule("red.test", port, protocol);
    let blue = rule("blue.test", port, protocol);
    format!("allow: []\nprofiles:\n  red: {{allow: [{red}]}}\n  blue: {{allow: [{blue}]}}\n")
}
