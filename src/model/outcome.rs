//! The closed sets of words that say how an attempt came and how it ended.

use super::words;

words! {
    /// The way in that a client used.
    Via {
        Connect = "connect",
        Http = "http",
 Socks5 = "socks5",
        Transparent = "transparent",
        Dns = "dns",
/// A request inside TLS that the proxy has ended.
Inspect = "inspect",
    }
}

words! {
    /// What became of an attempt.
    Decision {
        Allow = "allow",
        Deny = "deny",
        Observe = "observe",
        Error = "error",
    }
}

words! {
    /// Why an attempt was denied. Where several hold, the first here is the one given.
    Reason {
        DenyRule = "deny_rule",
        NotListed = "not_listed",
        PortNotAllowed = "port_not_allowed",
        Expired = "expired",
        PrivateAddress = "private_address",
        SniMismatch = "sni_mismatch",
        HostMismatch = "host_mismatch",
        ProtocolMismatch = "protocol_mismatch",
MethodNotAllowed = "method_not_allowed",
PathNotAllowed = "path_not_allowed",
        CredentialRequired = "credential_required",
        CredentialInvalid = "credential_invalid",
        LimitExceeded = "limit_exceeded",
        /// The sandbox's registration ended while it was asking.
        SandboxEnded = "sandbox_ended",
        /// The sandbox's profile is not in the policy.
        UnknownProfile = "unknown_profile",
        BadRequest = "bad_request",
        /// The audit log is required, and cannot be written.
AuditUnavailable = "audit_unavailable",
/// A forbidden probe got through, so no verdict can be trusted.
        SelftestFailed = "selftest_failed",
    }
}

words! {
    /// Why an allowed attempt failed: the error types of RFC 9209 §2.3.
    Failure {
        DnsError = "dns_error",
        DnsTimeout = "dns_timeout",
        Unroutable = "destination_ip_unroutable",
        ConnectionRefused = "connection_refused",
        ConnectionTimeout = "connection_timeout",
        ConnectionTerminated = "connection_terminated",
        TlsCertificate = "tls_certificate_error",
        TlsProtocol = "tls_protocol_error",
        HttpProtocol = "http_protocol_error",
        ResponseTimeout = "http_response_timeout",
        /// The upstream proxy is out of reach, or does not accept us.
        UpstreamProxy = "proxy_configuration_error",
        /// The upstream proxy would not, or could not, go there.
        UpstreamRefusal = "destination_unavailable",
        /// The response is compressed, and so could hold a secret that cannot be masked.
        ContentCoding = "http_response_content_coding",
        /// The next two are ours. The client has turned down the proxy's certificate, or the like.
        ClientTls = "client_tls_error",
        SecretUnavailable = "secret_unavailable",
        Internal = "proxy_internal_error",
    }
}

words! {
    /// Why an open connection ended.
    CloseReason {
        Done = "done",
        Reset = "reset",
        Idle = "idle",
        Revoked = "revoked",
        Shutdown = "shutdown",
        /// An open tunnel went on to carry something that was denied.
        Denied = "denied",
    }
}

words! {
    /// What there was too much of.
    Limit {
        Connections = "connections",
        Rate = "rate",
        Upload = "upload",
        /// The proxy's own, on one client's connections and on all.
        Client = "max_connections_per_client",
        Proxy = "max_connections",
    }
}
