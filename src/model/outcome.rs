//! The closed sets of words that say how an attempt came and how it ended.

/// The way in that a client used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Via {
    Connect,
    Http,
    Socks5,
    Transparent,
    Dns,
    /// A request inside TLS that the proxy has ended.
    Inspect,
}

/// What became of an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[derive(strum::Display, strum::IntoStaticStr, strum::EnumString, strum::VariantArray)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Decision {
    Allow,
    Deny,
    Observe,
    Error,
}

/// Why an allowed attempt failed: the error types of RFC 9209 §2.3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[derive(strum::Display, strum::IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Failure {
    DnsError,
    DnsTimeout,
    #[strum(serialize = "destination_ip_unroutable")]
    Unroutable,
    ConnectionRefused,
    ConnectionTimeout,
    ConnectionTerminated,
    #[strum(serialize = "tls_certificate_error")]
    TlsCertificate,
    #[strum(serialize = "tls_protocol_error")]
    TlsProtocol,
    #[strum(serialize = "http_protocol_error")]
    HttpProtocol,
    #[strum(serialize = "http_response_timeout")]
    ResponseTimeout,
    /// The upstream proxy is out of reach, or does not accept us.
    #[strum(serialize = "proxy_configuration_error")]
    UpstreamProxy,
    /// The upstream proxy would not, or could not, go there.
    #[strum(serialize = "destination_unavailable")]
    UpstreamRefusal,
    /// The response is compressed, and so could hold a secret that cannot be masked.
    #[strum(serialize = "http_response_content_coding")]
    ContentCoding,
    /// The next two are ours. The client has turned down the proxy's certificate, or the like.
    #[strum(serialize = "client_tls_error")]
    ClientTls,
    SecretUnavailable,
    #[strum(serialize = "proxy_internal_error")]
    Internal,
}

/// Why an open connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[derive(strum::Display, strum::IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum CloseReason {
    Done,
    Reset,
    Idle,
    Revoked,
    Shutdown,
    /// An open tunnel went on to carry something that was denied.
    Denied,
}

/// What there was too much of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Limit {
    Connections,
    Rate,
    Upload,
    /// The proxy's own, on one client's connections and on all.
    #[strum(serialize = "max_connections_per_client")]
    Client,
    #[strum(serialize = "max_connections")]
    Proxy,
}
