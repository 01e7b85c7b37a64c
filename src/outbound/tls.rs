//! The TLS client for inspected requests and token requests. The origin's certificate is always verified.

mod verifier;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustls::client::{ClientSessionStore, Resumption};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{AlertDescription, ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use self::verifier::Verifier;
use super::dial::CONNECT_TIMEOUT;
use crate::model::{DetailedFailure, Failure, Host};
use crate::secrets::BackgroundReader;
use crate::wire::tls::{HTTP_2, HTTP_11, client_config, describe_handshake_error, rustls_error};

/// What generating a handshake's keys counts for, of the 128 units in a task's time slice. One task
/// runs all the requests of an HTTP/2 connection, and must not start a hundred handshakes at once.
const HANDSHAKE_COST: usize = 64;

/// The longest that a request waits for the system's roots to be read.
const ROOTS_TIMEOUT: Duration = Duration::from_secs(5);

/// Clones share the system's roots.
#[derive(Clone)]
pub struct TlsClient {
    /// These are built on first use, because a proxy that only tunnels never needs the system's roots.
    configs: Arc<OnceLock<Configs>>,
    /// This reads the system's roots and sets `configs`.
    reader: Arc<BackgroundReader<()>>,
    /// These trust only the extra roots, and are used while the system's cannot be read.
    fallback: Configs,
}

#[derive(Clone)]
struct Configs {
    any_version: Arc<ClientConfig>,
    http1_only: Arc<ClientConfig>,
}

/// The contents of `--upstream-ca`.
#[derive(Clone)]
struct ExtraRoots {
    roots: RootCertStore,
    certificates: Vec<CertificateDer<'static>>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use {} as --upstream-ca: {cause}. Give a file of PEM certificates", .path.display())]
pub struct RootsError {
    path: PathBuf,
    cause: Box<dyn std::error::Error>,
}

impl TlsClient {
    /// Trusts the system's roots, and also those in the PEM file `extra_roots`.
    pub fn new(extra_roots: Option<&Path>) -> Result<Self, RootsError> {
        let extra_roots = match extra_roots {
            Some(path) => {
                ExtraRoots::read(path).map_err(|cause| RootsError { path: path.into(), cause })?
            }
            None => ExtraRoots { roots: RootCertStore::empty(), certificates: Vec::new() },
        };
        let fallback = Configs::new(extra_roots.clone(), Vec::new());
        let configs = Arc::new(OnceLock::new());
        let built = configs.clone();
        let reader = BackgroundReader::new(move || {
            let system = rustls_native_certs::load_native_certs();
            // A failure may be temporary, such as a lack of descriptors, so it is not cached.
            if system.errors.is_empty() || !system.certs.is_empty() {
                built.get_or_init(|| Configs::new(extra_roots.clone(), system.certs));
            }
        });
        Ok(Self { configs, reader: Arc::new(reader), fallback })
    }

    /// The handshake resumes a session from `sessions` if it can, and stores new ones there.
    pub(super) async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &Host,
        stream: S,
        is_http1_only: bool,
        sessions: Option<Arc<dyn ClientSessionStore>>,
    ) -> Result<TlsStream<S>, DetailedFailure> {
        let name = ServerName::try_from(host.to_string())
            .map_err(|_| Failure::TlsProtocol.because("its name is not a valid TLS server name"))?;
        let configs = self.configs().await;
        let mut config =
            if is_http1_only { &configs.http1_only } else { &configs.any_version }.clone();
        if let Some(sessions) = sessions {
            Arc::make_mut(&mut config).resumption = Resumption::store(sessions);
        }
        let connector = TlsConnector::from(config);
        for _ in 0..HANDSHAKE_COST {
            tokio::task::coop::consume_budget().await;
        }
        let handshake = timeout(CONNECT_TIMEOUT, connector.connect(name, stream)).await;
        let handshake = handshake.map_err(|_| {
            let seconds = CONNECT_TIMEOUT.as_secs();
            Failure::ConnectionTimeout
                .because(format_args!("the TLS handshake took more than {seconds} seconds"))
        })?;
        handshake.map_err(|error| match rustls_error(&error) {
            Some(rustls::Error::InvalidCertificate(problem)) => {
                Failure::TlsCertificate.because(verifier::describe(problem))
            }
            Some(rustls::Error::AlertReceived(AlertDescription::HandshakeFailure)) => {
                Failure::TlsProtocol.because(format_args!(
                    "{}. It may want a client certificate, or have only old ciphers or a type of \
                     key that the proxy does not support, such as RSA-PSS or Ed448",
                    describe_handshake_error(&error, "the server")
                ))
            }
            _ => Failure::TlsProtocol.because(describe_handshake_error(&error, "the server")),
        })
    }

    async fn configs(&self) -> &Configs {
        if self.configs.get().is_none() {
            let _ = Box::pin(self.reader.read(ROOTS_TIMEOUT)).await;
        }
        self.configs.get().unwrap_or(&self.fallback)
    }
}

impl Configs {
    fn new(extra: ExtraRoots, system: Vec<CertificateDer<'static>>) -> Self {
        let ExtraRoots { mut roots, certificates } = extra;
        roots.add_parsable_certificates(system);
        let verifier = Arc::new(Verifier::new(roots, certificates));
        let config = |protocols: &[&[u8]]| {
            let mut config = client_config(RootCertStore::empty().into(), protocols);
            Arc::make_mut(&mut config).dangerous().set_certificate_verifier(verifier.clone());
            config
        };
        Self { any_version: config(&[HTTP_2, HTTP_11]), http1_only: config(&[HTTP_11]) }
    }
}

impl ExtraRoots {
    fn read(path: &Path) -> Result<Self, Box<dyn std::error::Error>> {
        let certificates: Vec<_> =
            CertificateDer::pem_file_iter(path)?.collect::<Result<_, _>>()?;
        if certificates.is_empty() {
            return Err("it contains no certificate".into());
        }
        let mut roots = RootCertStore::empty();
        for certificate in &certificates {
            roots.add(certificate.clone())?;
        }
        Ok(Self { roots, certificates })
    }
}
