//! Makes TLS clients in the sandbox trust the proxy's CA, in addition to their usual roots.
//!
//! Clients find their roots in three ways, and each is covered: the system's CA bundle, a bundle
//! that an environment variable names, and Java's trust store.

use std::ffi::OsString;
use std::path::Path;
use std::{env, fs, io};

use rustix::mount::mount_bind;

use super::mounts::mount_tmpfs;
use crate::netns::IoContext;
use crate::wire::trust_store::{java_store, pem};

/// The system CA bundles of common distributions, in order of preference. Some clients, such as
/// wget and apt, read no variable and use only these.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// The environment variables that give a client the path of its CA bundle.
const BUNDLE_VARIABLES: [&str; 9] = [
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

/// Writes bundles that include the DER certificate `ca` to a tmpfs on `folder`, and mounts them
/// over the system's. Returns the variables to set for the command.
pub fn install(ca: &[u8], folder: &Path) -> io::Result<Vec<(&'static str, OsString)>> {
    mount_tmpfs(folder)?;
    let mut roots: Vec<_> =
        rustls_native_certs::load_native_certs().certs.iter().map(|root| root.to_vec()).collect();
    roots.push(ca.to_vec());

    let mut default_bundle = folder.join("roots.pem");
    fs::write(&default_bundle, pem(&roots))?;
    for (index, bundle) in SYSTEM_BUNDLES.iter().map(Path::new).enumerate().rev() {
        let copy = folder.join(format!("system-{index}.pem"));
        if copy_with_ca(bundle, &copy, ca).is_ok() {
            mount_bind(copy, bundle)
                .context(format_args!("add the proxy's CA to {}", bundle.display()))?;
            // The system path is preferred, because it still works if the command mounts its own
            // temporary folder.
            default_bundle = bundle.into();
        }
    }

    let mut variables = Vec::new();
    for name in BUNDLE_VARIABLES {
        // If the user has set the variable, the roots in that bundle stay trusted.
        let copy = folder.join(name);
        if let Some(custom_bundle) = env::var_os(name)
            && custom_bundle != default_bundle
            && copy_with_ca(custom_bundle.as_ref(), &copy, ca).is_ok()
        {
            variables.push((name, copy.into()));
        } else {
            variables.push((name, default_bundle.clone().into()));
        }
    }

    let java_trust_store = folder.join("roots.jks");
    fs::write(&java_trust_store, java_store(&roots))?;
    let mut java_options = env::var_os("JAVA_TOOL_OPTIONS").unwrap_or_default();
    java_options.push(format!(" -Djavax.net.ssl.trustStore={}", java_trust_store.display()));
    variables.push(("JAVA_TOOL_OPTIONS", java_options));
    Ok(variables)
}

fn copy_with_ca(bundle: &Path, copy: &Path, ca: &[u8]) -> io::Result<()> {
    fs::write(copy, [fs::read(bundle)?, b"\n".into(), pem(&[ca]).into()].concat())
}
