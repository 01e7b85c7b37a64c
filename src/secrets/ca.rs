//! The certificate authority that signs for inspected hosts.

mod files;

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, SerialNumber,
};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::model::Host;
use crate::wire::tls::{HTTP_2, HTTP_11, provider};

const MAX_LEAVES: usize = 1024;
const DAY: Duration = Duration::from_secs(24 * 3600);
const AUTHORITY_LIFE: Duration = DAY.saturating_mul(3650);
const LEAF_LIFE: Duration = DAY.saturating_mul(7);
/// RFC 5280's `ub-common-name`.
const MAX_COMMON_NAME_LEN: usize = 64;

type Fallible<T> = Result<T, Box<dyn Error + Send + Sync>>;

pub struct CertificateAuthority {
    issuer: Issuer<'static, KeyPair>,
    /// Its own certificate, and any above it.
    chain: Vec<CertificateDer<'static>>,
    /// One for all leaves. It never leaves this process.
    leaf_key: KeyPair,
    /// With when each was made.
    leaves: Mutex<HashMap<Host, (Arc<ServerConfig>, SystemTime)>>,
}

impl CertificateAuthority {
    /// One that exists only in memory.
    pub fn generate() -> Fallible<Self> {
        let mut params =
            certificate(&format!("sandgate inspection {:08x}", fastrand::u32(..)), AUTHORITY_LIFE);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate()?;
        let root = params.self_signed(&key)?.der().clone();
        Self::new(vec![root], key)
    }

    fn new(chain: Vec<CertificateDer<'static>>, key: KeyPair) -> Fallible<Self> {
        let issuer =
            Issuer::from_ca_cert_der(chain.first().ok_or("it holds no certificate")?, key)?;
        Ok(Self { issuer, chain, leaf_key: KeyPair::generate()?, leaves: Mutex::default() })
    }

    pub fn certificate(&self) -> &CertificateDer<'static> {
        &self.chain[0]
    }

    /// What to end a client's TLS with, as this host.
    pub fn server_config_for(&self, host: &Host) -> Fallible<Arc<ServerConfig>> {
        let is_fresh = |(_, made): &&(_, SystemTime)| made.elapsed().is_ok_and(|age| age < DAY);
        if let Some((config, _)) = self.leaves.lock().get(host).filter(is_fresh) {
            return Ok(config.clone());
        }
        let chain = [&[self.sign(&host.to_string())?], &self.chain[..]].concat();
        let key = PrivateKeyDer::Pkcs8(self.leaf_key.serialize_der().into());
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        let mut config = builder.with_no_client_auth().with_single_cert(chain, key)?;
        config.alpn_protocols = vec![HTTP_2.into(), HTTP_11.into(), b"http/1.0".into()];
        // A sandbox could fill a store of sessions for each host.
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        config.send_tls13_tickets = 0;

        let (config, mut leaves) = (Arc::new(config), self.leaves.lock());
        if leaves.len() >= MAX_LEAVES {
            let mut kept = 0..MAX_LEAVES / 2;
            leaves.retain(|_, _| kept.next().is_some());
        }
        leaves.insert(host.clone(), (config.clone(), SystemTime::now()));
        Ok(config)
    }

    fn sign(&self, host: &str) -> Fallible<CertificateDer<'static>> {
        let mut params = certificate(
            if host.len() <= MAX_COMMON_NAME_LEN { host } else { "sandgate" },
            LEAF_LIFE,
        );
        params.subject_alt_names = CertificateParams::new([host.to_owned()])?.subject_alt_names;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(&self.leaf_key, &self.issuer)?.der().clone())
    }
}

fn certificate(name: &str, life: Duration) -> CertificateParams {
    let (mut params, now) = (CertificateParams::default(), SystemTime::now());
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    // By default it comes from the key, which all leaves share.
    params.serial_number =
        Some(SerialNumber::from_slice(&(fastrand::u128(..) >> 2 | 1 << 126).to_be_bytes()));
    // A sandbox's clock may be behind.
    (params.not_before, params.not_after) = ((now - DAY).into(), (now + life).into());
    params
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leaves_are_cached_within_a_bound() {
        let ca = CertificateAuthority::generate().unwrap();
        let leaf = |number: usize| {
            ca.server_config_for(&format!("h{number}.test").parse().unwrap()).unwrap()
        };
        assert!(Arc::ptr_eq(&leaf(0), &leaf(0)));
        (0..MAX_LEAVES + 10).for_each(|number| drop(leaf(number)));
        assert!(ca.leaves.lock().len() <= MAX_LEAVES);
    }
}
