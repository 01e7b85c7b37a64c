//! Lists of roots, in the forms that clients read.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::prelude::{BASE64_STANDARD, Engine};

/// The one that every JDK's own store has.
const JAVA_PASSWORD: &str = "changeit";

pub fn pem(certificates: &[impl AsRef<[u8]>]) -> String {
    let blocks = certificates.iter().map(|der| {
        let lines: String =
            der.as_ref().chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    });
    blocks.collect()
}

/// A Java key store, in the format that needs no password to be read.
pub fn java_store(certificates: &[impl AsRef<[u8]>]) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
    const TRUSTED_ENTRY: [u8; 4] = [0, 0, 0, 2];
    const NO_DATE: [u8; 8] = [0; 8];
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [&MAGIC_AND_VERSION[..], &(certificates.len() as u32).to_be_bytes()].concat();
    for (place, der) in certificates.iter().map(AsRef::as_ref).enumerate() {
        let (alias, length) = (text(&format!("root{place}")), (der.len() as u32).to_be_bytes());
        store.extend([&TRUSTED_ENTRY[..], &alias, &NO_DATE, &text("X.509"), &length, der].concat());
    }
    let password: Vec<_> = JAVA_PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    // The format's checksum mixes in these very words.
    let checksum =
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password[..], b"Mighty Aphrodite", &store].concat());
    store.extend(checksum.as_ref());
    store
}
