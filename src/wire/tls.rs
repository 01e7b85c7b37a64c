//! The one choice of cryptography for all of the proxy's TLS.

use std::sync::Arc;

use rustls::{ClientConfig, RootCertStore};

#[expect(clippy::expect_used, reason = "the provider supports the default versions")]
pub fn client_config(roots: RootCertStore) -> Arc<ClientConfig> {
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let mut config =
        builder.expect("usable versions").with_root_certificates(roots).with_no_client_auth();
    // A session ticket would tie one sandbox's connections to another's.
    config.resumption = rustls::client::Resumption::disabled();
    config.into()
}
