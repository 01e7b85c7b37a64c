//! TLS to origins, always verified.

use std::path::Path;
use std::sync::Arc;

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::sync::OnceCell;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::dial::CONNECT_TIMEOUT;
use super::metered::MeteredStream;
use crate::model::{Failure, Host};
use crate::wire::tls::{HTTP_2, HTTP_11, client_config};

pub struct TlsClient {
    extra_roots: RootCertStore,
    /// Made at first use: most proxies only tunnel, and never need the system's roots.
    connectors: OnceCell<[TlsConnector; 2]>,
}

impl TlsClient {
    /// Trusts the system's roots, and those in a PEM file.
    pub fn new(extra_roots: Option<&Path>) -> Result<Self, String> {
        let extra_roots = extra_roots.map_or(Ok(RootCertStore::empty()), |path| {
            read_roots(path).map_err(|why| {
                format!("cannot use {}: {why}: give a file of PEM certificates", path.display())
            })
        })?;
        Ok(Self { extra_roots, connectors: OnceCell::new() })
    }

    pub(super) async fn connect(
        &self,
        host: &Host,
        stream: MeteredStream,
        is_serial: bool,
    ) -> Result<TlsStream<MeteredStream>, Failure> {
        let name = ServerName::try_from(host.to_string()).map_err(|_| Failure::TlsProtocol)?;
        let [any, serial] = self.connectors.get_or_init(|| self.make_connectors()).await;
        let connector = if is_serial { serial } else { any };
        let handshake = timeout(CONNECT_TIMEOUT, connector.connect(name, stream)).await;
        handshake.map_err(|_| Failure::ConnectionTimeout)?.map_err(|error| {
            match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => Failure::TlsCertificate,
                _ => Failure::TlsProtocol,
            }
        })
    }

    async fn make_connectors(&self) -> [TlsConnector; 2] {
        let mut roots = self.extra_roots.clone();
        if let Ok(system) =
            tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await
        {
            roots.add_parsable_certificates(system.certs);
        }
        let roots = Arc::new(roots);
        [&[HTTP_2, HTTP_11][..], &[HTTP_11]]
            .map(|protocols| client_config(roots.clone(), protocols).into())
    }
}

fn read_roots(path: &Path) -> Result<RootCertStore, Box<dyn std::error::Error>> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_file_iter(path)? {
        roots.add(certificate?)?;
    }
    if roots.is_empty() { Err("it holds no certificate".into()) } else { Ok(roots) }
}
