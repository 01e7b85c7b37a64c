//! A certificate authority, TLS origins under it, and ClientHellos made to measure.

use std::io::Write;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};
use tempfile::TempDir;

use super::{Client, Origin};

pub struct TestCa {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

pub type ServerStream = StreamOwned<ServerConnection, TcpStream>;

impl TestCa {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params.distinguished_name.push(DnType::CommonName, "test authority");
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let authority = Self { issuer, folder: TempDir::new().unwrap() };
        std::fs::write(authority.file(), authority.issuer.pem()).unwrap();
        authority
    }

    pub fn file(&self) -> PathBuf {
        self.folder.path().join("ca.pem")
    }

    /// An origin with a certificate for these names.
    pub fn origin(
        &self,
        names: &[&str],
        serve: impl Fn(&mut ServerStream) + Send + Sync + 'static,
    ) -> Origin {
        let config = self.server(names, &[]);
        Origin::start(move |client| {
            let connection = ServerConnection::new(config.clone()).unwrap();
            let mut stream = StreamOwned::new(connection, client.0.into_inner());
            serve(&mut stream);
            stream.conn.send_close_notify();
            let _ = stream.flush();
        })
    }

    pub fn server(&self, names: &[&str], protocols: &[&str]) -> Arc<ServerConfig> {
        let key = KeyPair::generate().unwrap();
        let names: Vec<_> = names.iter().map(|&name| name.into()).collect();
        let mut params = CertificateParams::new(names).unwrap();
        params.use_authority_key_identifier_extension = true;
        let chain = vec![params.signed_by(&key, &self.issuer).unwrap().der().clone()];
        let builder = ServerConfig::builder_with_provider(default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let mut config = builder.with_single_cert(chain, key.into()).unwrap();
        config.alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
        config.into()
    }

    /// Speaks TLS to `name` over an open tunnel.
    pub fn client(&self, tunnel: Client, name: &'static str) -> ClientStream {
        client(&self.file(), tunnel, name)
    }
}

pub type ClientStream = StreamOwned<ClientConnection, TcpStream>;

pub fn client(roots: &Path, tunnel: Client, name: &'static str) -> ClientStream {
    let connection = ClientConnection::new(trusting(roots, &[]), name.try_into().unwrap()).unwrap();
    StreamOwned::new(connection, tunnel.0.into_inner())
}

pub fn trusting(file: &Path, protocols: &[&str]) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(file).unwrap()).unwrap();
    let builder = ClientConfig::builder_with_provider(default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
    config.into()
}

pub const ACCESS_DENIED: &[u8] = &[21, 3, 3, 0, 2, 2, 49];

/// A ClientHello in one record.
pub fn hello(name: Option<&str>) -> Vec<u8> {
    client_hello_in_records(name, &[], usize::MAX)
}

/// A ClientHello whose name comes after the other extensions, in records of at most some length.
pub fn client_hello_in_records(
    name: Option<&str>,
    others: &[(u16, &[u8])],
    record_len: usize,
) -> Vec<u8> {
    let sized = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
    let extension = |kind: u16, body: &[u8]| [&kind.to_be_bytes(), &sized(body)[..]].concat();
    let mut extensions = extension(13, &sized(&[4, 3]));
    extensions.extend(others.iter().flat_map(|(kind, body)| extension(*kind, body)));
    if let Some(name) = name {
        extensions.extend(extension(0, &sized(&[&[0], &sized(name.as_bytes())[..]].concat())));
    }
    let body =
        [&[3, 3][..], &[7; 32], &[0], &sized(&[0x13, 1]), &[1, 0], &sized(&extensions)].concat();
    let message = [&[1, 0], &sized(&body)[..]].concat();
    message.chunks(record_len).flat_map(|part| [&[22, 3, 1], &sized(part)[..]].concat()).collect()
}
