//! Encodes CA certificates as a PEM bundle or a Java key store, so that programs in a sandbox can
//! be told to trust the proxy's certificate authority.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use pem::{EncodeConfig, LineEnding, Pem};

/// The password of every JDK's default trust store.
const JAVA_PASSWORD: &str = "changeit";

/// Encodes DER certificates as one PEM bundle.
pub fn pem(certificates: &[impl AsRef<[u8]>]) -> String {
    let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
    let blocks = certificates.iter().map(|der| Pem::new("CERTIFICATE", der.as_ref()));
    blocks.map(|block| pem::encode_config(&block, config)).collect()
}

/// Encodes DER certificates as a JKS key store, the format that Java can read without a password.
pub fn java_store(certificates: &[impl AsRef<[u8]>]) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
    const TRUSTED_ENTRY: [u8; 4] = [0, 0, 0, 2];
    const NO_DATE: [u8; 8] = [0; 8];
    let java_string = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [&MAGIC_AND_VERSION[..], &(certificates.len() as u32).to_be_bytes()].concat();
    for (index, der) in certificates.iter().map(AsRef::as_ref).enumerate() {
        let alias = java_string(&format!("root{index}"));
        let length = (der.len() as u32).to_be_bytes();
        store.extend(
            [&TRUSTED_ENTRY[..], &alias, &NO_DATE, &java_string("X.509"), &length, der].concat(),
        );
    }
    let password: Vec<_> = JAVA_PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    // The JKS format requires this exact phrase in its checksum.
    let checksum =
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password[..], b"Mighty Aphrodite", &store].concat());
    store.extend(checksum.as_ref());
    store
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pem_bundle_has_64_column_lines_and_nothing_between_blocks() {
        let expected = format!(
            "-----BEGIN CERTIFICATE-----\n{}\nAA==\n-----END CERTIFICATE-----\n\
             -----BEGIN CERTIFICATE-----\nAQ==\n-----END CERTIFICATE-----\n",
            "A".repeat(64)
        );
        assert_eq!(super::pem(&[vec![0; 49], vec![1]]), expected);
    }
}
