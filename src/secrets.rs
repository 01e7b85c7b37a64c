//! Secrets and the certificate authority.

mod ca;
mod file;
mod store;

pub use ca::CertificateAuthority;
pub use file::read_secret;
pub use store::SecretStore;
