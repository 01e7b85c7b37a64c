//! Secrets and the certificate authority.

mod ca;
mod file;
mod store;

pub use ca::Authority;
pub use file::read_secret;
pub use store::Vault;
