//! Converts the allowlists of other proxies into policies.
//!
//! Each format has a module that builds a `Draft`. An entry that cannot be converted is left out
//! with a warning. `conversion` has what the formats share, `typed_yaml` reads YAML into structs,
//! and `subtract` writes a wildcard with exceptions as plain rules.

mod conversion;
mod smokescreen;
mod squid;
mod subtract;
mod typed_yaml;

pub use smokescreen::from_smokescreen;
pub use squid::from_squid;
