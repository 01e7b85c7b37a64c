//! The cryptography provider and the client settings that all of the proxy's TLS shares, and the
//! wording of a failed handshake.

use std::io;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

// These are the ALPN protocol identifiers.
pub const HTTP_2: &[u8] = b"h2";
pub const HTTP_11: &[u8] = b"http/1.1";

pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> =
        LazyLock::new(|| rustls::crypto::aws_lc_rs::default_provider().into());
    PROVIDER.clone()
}

#[expect(clippy::expect_used, reason = "the provider supports the default versions")]
pub fn client_config(roots: Arc<RootCertStore>, alpn_protocols: &[&[u8]]) -> Arc<ClientConfig> {
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let mut config =
        builder.expect("usable versions").with_root_certificates(roots).with_no_client_auth();
    // These settings are shared, so they keep no sessions. Each sandbox has its own store.
    config.resumption = rustls::client::Resumption::disabled();
    config.alpn_protocols = alpn_protocols.iter().map(|name| name.to_vec()).collect();
    config.into()
}

/// Returns settings that accept any certificate. They are only for probes, which send no secret.
pub fn unverified_client_config() -> Arc<ClientConfig> {
    let mut config = ClientConfig::clone(&client_config(RootCertStore::empty().into(), &[]));
    config.dangerous().set_certificate_verifier(Arc::new(AnyCertificate));
    config.into()
}

/// Returns the TLS error inside an error from a handshake, unless the connection itself failed.
pub fn rustls_error(error: &io::Error) -> Option<&Error> {
    error.get_ref()?.downcast_ref()
}

/// Says why a handshake failed. `peer` names the other side, as in "the server".
pub fn describe_handshake_error(error: &io::Error, peer: &str) -> String {
    match rustls_error(error) {
        Some(Error::AlertReceived(alert)) => {
            format!("{peer} sent the TLS alert {alert:?} ({})", u8::from(*alert))
        }
        Some(Error::InvalidMessage(_)) => {
            format!("{peer} sent bytes that are not valid TLS")
        }
        Some(Error::PeerIncompatible(why)) => {
            format!("{peer} shares no TLS version or algorithm with the proxy ({why:?})")
        }
        Some(Error::NoApplicationProtocol) => {
            format!("{peer} offered no HTTP version in ALPN, and only HTTP can be inspected")
        }
        Some(other) => other.to_string(),
        None => format!("{peer} closed the connection during the handshake"),
    }
}

/// Returns the cause of a certificate error for which rustls has no variant of its own.
pub fn webpki_error(error: &rustls::CertificateError) -> Option<&webpki::Error> {
    let rustls::CertificateError::Other(other) = error else { return None };
    other.0.downcast_ref()
}

#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
