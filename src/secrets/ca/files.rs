//! An authority in a folder, as `ca.pem` and `ca.key`.

use std::fs::{
    DirBuilder, OpenOptions, {self},
};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use rcgen::KeyPair;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::extensions::ParsedExtension;
use x509_parser::parse_x509_certificate;

use super::{CertificateAuthority, Fallible};
use crate::telemetry::console;
use crate::wire::trust_store::pem;

const CERTIFICATE: &str = "ca.pem";
const KEY: &str = "ca.key";
/// Kubernetes lets a pod's group read a mounted secret. Nobody else may do anything.
const FORBIDDEN_MODES: u32 = 0o027;

impl CertificateAuthority {
    /// Makes a new one, and never over an old one.
    pub fn create_in(folder: &Path) -> Fallible<()> {
        if let Some(name) =
            [KEY, CERTIFICATE].into_iter().find(|name| folder.join(name).symlink_metadata().is_ok())
        {
            return Err(format!(
                "it has a {name} already: choose another folder, or move that away"
            )
            .into());
        }
        let ca = Self::generate()?;
        DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        let files =
            [(KEY, 0o600, ca.issuer.key().serialize_pem()), (CERTIFICATE, 0o644, pem(&ca.chain))];
        for (name, mode, text) in files {
            let mut file = OpenOptions::new()
                .write(true)
                .create_new(true)
                .mode(mode)
                .open(folder.join(name))?;
            file.write_all(text.as_bytes()).and_then(|()| file.sync_all())?;
        }
        Ok(())
    }

    pub fn load(folder: &Path) -> Fallible<Self> {
        let (certificate, key) = (folder.join(CERTIFICATE), folder.join(KEY));
        let make = "make one with `sandgate ca init`";
        let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
        let chain =
            chain.map_err(|error| format!("cannot read {CERTIFICATE} ({error}): {make}"))?;
        if fs::metadata(&key).is_ok_and(|file| file.mode() & FORBIDDEN_MODES != 0) {
            return Err(format!("{KEY} is open to other users: `chmod 600` it").into());
        }
        // The parser's own message could quote the key.
        let key =
            PrivateKeyDer::from_pem_file(key).ok().and_then(|key| KeyPair::try_from(&key).ok());
        let key = key.ok_or(format!(
            "{KEY} cannot be read, or holds no RSA, ECDSA or Ed25519 key in plain PEM"
        ))?;
        let ca = Self::new(chain, key)?;
        ca.check()?;
        Ok(ca)
    }

    /// Signs a leaf, to find now what every client would find later.
    fn check(&self) -> Fallible<()> {
        let trial = self.sign("example.com")?;
        let [(_, own), (_, leaf)] =
            [parse_x509_certificate(self.certificate())?, parse_x509_certificate(&trial)?];
        let usage = own.key_usage()?;
        let fault = if !own.is_ca()
            || usage.as_ref().is_some_and(|usage| !usage.value.key_cert_sign())
        {
            "is not allowed to sign certificates: give a CA's"
        } else if !own.validity().is_valid() {
            "has expired, or is not valid yet: renew it"
        } else if own.public_key().subject_public_key.as_ref() != self.issuer.key().public_key_raw()
        {
            "does not belong to the key: put the key's own certificate first"
        } else if leaf.issuer().as_raw() != own.subject().as_raw() {
            "has a subject that cannot be reproduced: use one with no repeated attribute"
        } else {
            let has_id = own
                .extensions()
                .iter()
                .any(|e| matches!(e.parsed_extension(), ParsedExtension::SubjectKeyIdentifier(_)));
            if usage.is_none() || !has_id {
                console::warn(
                    "the CA lacks a key usage or a key identifier, so strict clients will refuse it",
                );
            }
            return Ok(());
        };
        Err(format!("{CERTIFICATE} {fault}").into())
    }
}
