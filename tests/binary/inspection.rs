//! Tests inspection, in which the proxy decrypts a tunnel to authorize each request in it.
//!
//! This file has the setup that the modules below share.

mod ca;
mod confined;
mod encodings;
mod grpcio;
mod http2;
mod per_sandbox;
mod query;
mod requests;
mod reuse;
mod s3;
mod secrets;
mod sigv4;

use std::fs;
use std::io::BufReader;

use crate::support::origin::mirror;
use crate::support::tls::{self, ClientStream, TestCa};
use crate::support::*;

const SECRET: &str = "sk-live/0123456789abcdef";
const INJECT: &str = "inject: {header: Authorization, value: 'Bearer {secret}', secret: key}";

/// A TLS origin, and a proxy that has its own CA and a secret named `key`.
struct Fixture {
    /// The CA that signed the origin's certificate, which is not the proxy's CA.
    ca: TestCa,
    origin: Origin,
    proxy: Proxy,
}

/// Returns a policy that allows `good.test`, with `keys` added to its rule.
fn policy(port: u16, keys: &str) -> String {
    let rule = rule("good.test", port, "tls").replace('}', &format!(", {keys}}}"));
    format!("secrets: {{key: {{file: key}}}}\nallow:\n  - {rule}\n")
}

impl Fixture {
    /// Uses an origin that sends each request back as the response body.
    fn mirroring(keys: &str) -> Self {
        Self::new(keys, |ca| ca.origin(&["good.test"], |stream| mirror(stream)))
    }

    fn new(keys: &str, origin: impl FnOnce(&TestCa) -> Origin) -> Self {
        let ca = TestCa::new();
        let origin = origin(&ca);
        let proxy = Proxy::inspecting(&ca, |_, folder| {
            fs::write(folder.join("key"), format!("{SECRET}\n")).unwrap();
            policy(origin.port, keys)
        });
        Self { ca, origin, proxy }
    }

    /// Opens a TLS connection to the origin through the proxy, trusting only the proxy's CA.
    fn client(&self) -> Client<ClientStream> {
        let tunnel = self.proxy.tunnel(&self.origin.target());
        Client(BufReader::new(tls::client(&self.proxy.path("ca/ca.pem"), tunnel, "good.test")))
    }

    fn request(&self, line: &str, headers: &str) -> Response {
        self.client().send(request(line, headers)).response()
    }

    fn apply(&self, keys: &str) {
        self.proxy.apply(&policy(self.origin.port, keys));
    }
}

fn request(line: &str, headers: &str) -> String {
    format!("{line} HTTP/1.1\r\nHost: good.test\r\n{headers}\r\n")
}
