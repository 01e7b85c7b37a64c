//! The certificate authority (CA) that signs a leaf certificate for each inspected host.
//!
//! `serve` loads its CA from a folder that holds `ca.pem` and `ca.key`, which `sandgate ca init` can
//! create, and loads it again on SIGHUP. `run` generates a CA that exists only in memory.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use lru::LruCache;
use parking_lot::{Mutex, RwLock};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, SerialNumber,
};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::error::X509Error;
use x509_parser::extensions::ParsedExtension;
use x509_parser::parse_x509_certificate;

use crate::model::Host;
use crate::telemetry::console;
use crate::wire::tls::{HTTP_2, HTTP_11, provider};
use crate::wire::trust_store;

const CERTIFICATE_FILE: &str = "ca.pem";
const KEY_FILE: &str = "ca.key";
/// The permission bits that the key file must not have. Its group may read it, because Kubernetes
/// mounts a secret that way.
const FORBIDDEN_KEY_MODE: u32 = 0o027;

const DAY: Duration = Duration::from_secs(24 * 3600);
const CA_VALIDITY: Duration = DAY.saturating_mul(3650);
const LEAF_VALIDITY: Duration = DAY.saturating_mul(7);
/// The age at which a cached leaf is replaced, long before it expires.
const MAX_LEAF_AGE: Duration = DAY;
const MAX_CACHED_LEAVES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// The limit is RFC 5280's `ub-common-name`.
const MAX_COMMON_NAME_LEN: usize = 64;

pub struct CertificateAuthority {
    /// The folder that the CA was loaded from, or `None` if it was generated.
    folder: Option<PathBuf>,
    signer: RwLock<Arc<Signer>>,
}

/// One CA certificate and its key, with the leaves that it has signed.
struct Signer {
    issuer: Issuer<'static, KeyPair>,
    /// The CA's own certificate, followed by those of its issuers. It is never empty.
    chain: Vec<CertificateDer<'static>>,
    /// The earliest expiry of a certificate in `chain`, as a Unix time.
    expires_at: i64,
    /// The key that all leaves share. It never leaves this process.
    leaf_key: KeyPair,
    leaves: Mutex<LruCache<Host, CachedLeaf>>,
}

struct CachedLeaf {
    config: Arc<ServerConfig>,
    /// Clients check validity by the wall clock, so the age is measured by it too. The monotonic
    /// clock stops while the machine is suspended.
    signed_at: SystemTime,
}

/// The caller adds the folder to the message.
#[derive(Debug, thiserror::Error)]
pub enum CaError {
    #[error("{0} already exists. Choose another folder, or move that file away")]
    FileExists(&'static str),
    #[error("cannot read {CERTIFICATE_FILE}: {0}. Create a CA with `sandgate ca init`")]
    UnreadableCertificate(rustls::pki_types::pem::Error),
    #[error("{CERTIFICATE_FILE} contains no certificate. Create a CA with `sandgate ca init`")]
    NoCertificate,
    #[error("other users have access to {KEY_FILE}. Run `chmod 600` on it")]
    KeyPermissions,
    #[error("{KEY_FILE} cannot be read, or has no unencrypted RSA, ECDSA or Ed25519 key in PEM")]
    UnreadableKey,
    #[error("{CERTIFICATE_FILE} is not allowed to sign certificates. Use a CA certificate")]
    NotACa,
    #[error("{CERTIFICATE_FILE} has expired, or is not valid yet. Renew it")]
    Expired,
    #[error(
        "the first certificate in {CERTIFICATE_FILE} does not belong to the key in {KEY_FILE}. \
         Put the key's own certificate first"
    )]
    KeyMismatch,
    #[error(
        "the subject of {CERTIFICATE_FILE} cannot be copied exactly into the certificates that it \
         signs. Use a subject with no repeated attribute"
    )]
    UnsupportedSubject,
    #[error("cannot parse {CERTIFICATE_FILE}: {0}")]
    Malformed(#[from] X509Error),
    #[error(transparent)]
    Signing(#[from] rcgen::Error),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl CertificateAuthority {
    /// Generates a CA that exists only in memory.
    pub fn generate() -> Result<Self, CaError> {
        Ok(Self { folder: None, signer: RwLock::new(Arc::new(Signer::generate()?)) })
    }

    /// Generates a CA and writes it to a folder. An existing file is never overwritten.
    pub fn create_in(folder: &Path) -> Result<(), CaError> {
        for name in [KEY_FILE, CERTIFICATE_FILE] {
            if folder.join(name).symlink_metadata().is_ok() {
                return Err(CaError::FileExists(name));
            }
        }
        let ca = Signer::generate()?;
        DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        write_new_file(&folder.join(KEY_FILE), 0o600, &ca.issuer.key().serialize_pem())?;
        write_new_file(&folder.join(CERTIFICATE_FILE), 0o644, &trust_store::pem(&ca.chain))?;
        Ok(())
    }

    /// Loads the CA in a folder, and checks that clients can accept what it signs.
    pub fn load(folder: &Path) -> Result<Self, CaError> {
        let signer = RwLock::new(Arc::new(Signer::load(folder)?));
        Ok(Self { folder: Some(folder.into()), signer })
    }

    /// Takes over the certificate and key of `new`, and drops the leaves that the old key signed.
    /// Returns false, and changes nothing, if the certificates are the same.
    pub fn replace_with(&self, new: &Self) -> bool {
        let new = new.signer();
        let mut signer = self.signer.write();
        let is_different = signer.chain != new.chain;
        if is_different {
            *signer = new;
        }
        is_different
    }

    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// Returns the certificate that sandboxes must trust.
    pub fn certificate(&self) -> CertificateDer<'static> {
        self.signer().certificate().clone()
    }

    /// Returns the Unix time at which the CA's certificate, or that of an issuer, expires.
    pub fn expires_at(&self) -> i64 {
        self.signer().expires_at
    }

    /// Returns the TLS configuration with which the proxy accepts a client's handshake as `host`.
    pub fn server_config_for(&self, host: &Host) -> Result<Arc<ServerConfig>, CaError> {
        self.signer().server_config_for(host)
    }

    fn signer(&self) -> Arc<Signer> {
        self.signer.read().clone()
    }
}

impl Signer {
    fn generate() -> Result<Self, CaError> {
        let name = format!("sandgate inspection {:08x}", fastrand::u32(..));
        let mut params = certificate_params(&name, CA_VALIDITY);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate()?;
        let root = params.self_signed(&key)?.der().clone();
        Self::new(vec![root], key)
    }

    fn load(folder: &Path) -> Result<Self, CaError> {
        let chain = CertificateDer::pem_file_iter(folder.join(CERTIFICATE_FILE))
            .and_then(Iterator::collect)
            .map_err(CaError::UnreadableCertificate)?;
        let key_path = folder.join(KEY_FILE);
        if fs::metadata(&key_path).is_ok_and(|file| file.mode() & FORBIDDEN_KEY_MODE != 0) {
            return Err(CaError::KeyPermissions);
        }
        // The parsers' errors are discarded, because their messages could quote the key.
        let key = PrivateKeyDer::from_pem_file(key_path).map_err(|_| CaError::UnreadableKey)?;
        let key = KeyPair::try_from(&key).map_err(|_| CaError::UnreadableKey)?;
        let ca = Self::new(chain, key)?;
        ca.validate()?;
        Ok(ca)
    }

    fn new(chain: Vec<CertificateDer<'static>>, key: KeyPair) -> Result<Self, CaError> {
        let issuer = Issuer::from_ca_cert_der(chain.first().ok_or(CaError::NoCertificate)?, key)?;
        let leaves = Mutex::new(LruCache::sparse(MAX_CACHED_LEAVES));
        let mut expires_at = i64::MAX;
        for certificate in &chain {
            let (_, parsed) = parse_x509_certificate(certificate).map_err(X509Error::from)?;
            expires_at = expires_at.min(parsed.validity().not_after.timestamp());
        }
        Ok(Self { issuer, chain, expires_at, leaf_key: KeyPair::generate()?, leaves })
    }

    fn certificate(&self) -> &CertificateDer<'static> {
        &self.chain[0]
    }

    fn server_config_for(&self, host: &Host) -> Result<Arc<ServerConfig>, CaError> {
        if let Some(leaf) = self.leaves.lock().get(host)
            && leaf.signed_at.elapsed().is_ok_and(|age| age < MAX_LEAF_AGE)
        {
            return Ok(leaf.config.clone());
        }
        let config = Arc::new(self.new_server_config(host)?);
        let leaf = CachedLeaf { config: config.clone(), signed_at: SystemTime::now() };
        self.leaves.lock().put(host.clone(), leaf);
        Ok(config)
    }

    fn new_server_config(&self, host: &Host) -> Result<ServerConfig, CaError> {
        let mut chain = vec![self.sign_leaf(&host.to_string())?];
        chain.extend_from_slice(&self.chain);
        let key = PrivateKeyDer::Pkcs8(self.leaf_key.serialize_der().into());
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![HTTP_2.into(), HTTP_11.into(), b"http/1.0".into()];
        // Session resumption is off, because a sandbox could fill a session cache for each host.
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }

    fn sign_leaf(&self, host: &str) -> Result<CertificateDer<'static>, CaError> {
        let common_name = if host.len() <= MAX_COMMON_NAME_LEN { host } else { "sandgate" };
        let mut params = certificate_params(common_name, LEAF_VALIDITY);
        params.subject_alt_names = CertificateParams::new([host.to_owned()])?.subject_alt_names;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(&self.leaf_key, &self.issuer)?.der().clone())
    }

    /// Signs a test leaf, to report now the problems that would fail every handshake later.
    fn validate(&self) -> Result<(), CaError> {
        let leaf = self.sign_leaf("example.com")?;
        let (_, ca) = parse_x509_certificate(self.certificate()).map_err(X509Error::from)?;
        let (_, leaf) = parse_x509_certificate(&leaf).map_err(X509Error::from)?;
        let key_usage = ca.key_usage()?;
        if !ca.is_ca() || key_usage.as_ref().is_some_and(|usage| !usage.value.key_cert_sign()) {
            return Err(CaError::NotACa);
        }
        if !ca.validity().is_valid() {
            return Err(CaError::Expired);
        }
        if ca.public_key().subject_public_key.as_ref() != self.issuer.key().public_key_raw() {
            return Err(CaError::KeyMismatch);
        }
        if leaf.issuer().as_raw() != ca.subject().as_raw() {
            return Err(CaError::UnsupportedSubject);
        }
        let has_key_identifier = ca.extensions().iter().any(|extension| {
            matches!(extension.parsed_extension(), ParsedExtension::SubjectKeyIdentifier(_))
        });
        if key_usage.is_none() || !has_key_identifier {
            console::warn(format_args!(
                "{CERTIFICATE_FILE} lacks the keyUsage or subjectKeyIdentifier extension, so \
                 strict clients will refuse it. Issue it again with both"
            ));
        }
        Ok(())
    }
}

/// Returns the parameters that the CA's certificate and the leaves have in common.
fn certificate_params(common_name: &str, validity: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // rcgen would derive the serial number from the key, which all leaves share. The top bits are
    // 01, so that the number is positive and always 16 bytes long.
    let serial = fastrand::u128(..) >> 2 | 1 << 126;
    params.serial_number = Some(SerialNumber::from_slice(&serial.to_be_bytes()));
    // The certificate is backdated, because a sandbox's clock may be behind.
    let now = SystemTime::now();
    params.not_before = (now - DAY).into();
    params.not_after = (now + validity).into();
    params
}

fn write_new_file(path: &Path, mode: u32, text: &str) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leaves_are_cached_within_a_bound() {
        let ca = Signer::generate().unwrap();
        let leaf = |number: usize| {
            ca.server_config_for(&format!("h{number}.test").parse().unwrap()).unwrap()
        };
        for number in 0..MAX_CACHED_LEAVES.get() + 10 {
            assert!(Arc::ptr_eq(&leaf(number), &leaf(number)), "{number}");
        }
        assert_eq!(ca.leaves.lock().len(), MAX_CACHED_LEAVES.get());
    }

    #[test]
    fn a_leaf_is_replaced_when_it_is_old_or_the_clock_has_gone_back() {
        let ca = Signer::generate().unwrap();
        let host: Host = "a.test".parse().unwrap();
        for signed_at in [SystemTime::now() - MAX_LEAF_AGE, SystemTime::now() + DAY] {
            let config = ca.server_config_for(&host).unwrap();
            ca.leaves.lock().put(host.clone(), CachedLeaf { config: config.clone(), signed_at });
            assert!(!Arc::ptr_eq(&config, &ca.server_config_for(&host).unwrap()));
        }
    }
}
