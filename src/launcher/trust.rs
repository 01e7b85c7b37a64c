//! Has the command's clients trust the proxy's CA, beside the roots that they had.

use std::ffi::OsString;
use std::path::Path;
use std::{env, fs, io};

use rustix::mount::mount_bind;

use super::mounts::cover;
use crate::netns::IoContext;
use crate::wire::trust_store::{java_store, pem};

/// Where wget, apt and others that take no variable look, on one distribution or another.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const VARIABLES: [&str; 9] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

/// Writes the lists in an empty folder, and returns the variables that name them.
pub fn install(ca: &[u8], folder: &Path) -> io::Result<Vec<(&'static str, OsString)>> {
    cover(folder)?;
    let mut roots: Vec<_> =
        rustls_native_certs::load_native_certs().certs.iter().map(|root| root.to_vec()).collect();
    roots.push(ca.to_vec());
    let extended = |list: &Path, name: &str| {
        let copy = folder.join(name);
        fs::write(&copy, [fs::read(list)?, b"\n".into(), pem(&[ca]).into()].concat()).map(|()| copy)
    };

    let mut usual = folder.join("roots.pem");
    fs::write(&usual, pem(&roots))?;
    for (place, bundle) in SYSTEM_BUNDLES.iter().map(Path::new).enumerate().rev() {
        let Ok(copy) = extended(bundle, &format!("system-{place}.pem")) else { continue };
        mount_bind(copy, bundle).context(format_args!("extend {}", bundle.display()))?;
        // This path also holds for a command that covers the temporary folder with its own.
        usual = bundle.into();
    }
    let own = |name| {
        env::var_os(name)
            .filter(|list| *list != usual)
            .and_then(|list| extended(list.as_ref(), name).ok())
    };
    let mut variables =
        VARIABLES.map(|name| (name, own(name).unwrap_or(usual.clone()).into())).to_vec();

    let store = folder.join("roots.jks");
    fs::write(&store, java_store(&roots))?;
    let mut options = env::var_os("JAVA_TOOL_OPTIONS").unwrap_or_default();
    options.push(format!(" -Djavax.net.ssl.trustStore={}", store.display()));
    variables.push(("JAVA_TOOL_OPTIONS", options));
    Ok(variables)
}
